"""A compiled backward refuses retain_graph=True once it has run without it.

torch.compile builds the backward at its first use. If that call does not retain the graph, the backward is
allowed to reuse the memory of the saved activations, which it calls donated buffers. A later step that adds a
second loss needs them twice, and raises. The same loop is right without torch.compile.

Kind: compiled-retained-graph
Fix: Set torch._functorch.config.donated_buffer = False before compiling. The setting has no public name.
Numbers: The first layer's gradient at the last step.
Report: https://github.com/locuslab/torchdeq/issues/11
"""

import torch
import torch._functorch.config
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, WARM_UP = 5, 0.1, 1


def setup() -> tuple[nn.Linear, nn.Linear, Tensor]:
    torch.manual_seed(0)
    first, last = (nn.Linear(2, 2, bias=False).to(DEVICE, torch.float64) for _ in range(2))
    return first, last, torch.randn(8, 2).to(DEVICE, torch.float64)


def train() -> list[float]:
    first, last, batch = setup()
    torch.compiler.reset()  # Or this would reuse the backward that the other version compiled.
    network = torch.compile(nn.Sequential(first, nn.Tanh(), last), backend="aot_eager")
    optimizer = torch.optim.SGD([first.weight, last.weight], RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        output = network(batch)
        (output - batch).square().mean().backward(retain_graph=step >= WARM_UP)
        if step >= WARM_UP:
            output.square().mean().backward()
        optimizer.step()
    assert first.weight.grad is not None
    return first.weight.grad.flatten().tolist()


def broken() -> list[float]:
    with torch._functorch.config.patch(donated_buffer=True):  # PyTorch's default.
        return train()


def fixed() -> list[float]:
    with torch._functorch.config.patch(donated_buffer=False):
        return train()


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    first, last, batch = setup()
    for step in range(STEPS):
        hidden = first(batch).tanh()
        output = last(hidden)
        error = 2 * (output - batch + (step >= WARM_UP) * output) / batch.numel()
        first_grad = (error @ last.weight * (1 - hidden**2)).T @ batch
        first.weight.sub_(RATE * first_grad)
        last.weight.sub_(RATE * error.T @ hidden)
    return first_grad.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        try:
            print(f"{version.__name__}:", version())
        except RuntimeError as error:
            print(f"{version.__name__}:", repr(error))
