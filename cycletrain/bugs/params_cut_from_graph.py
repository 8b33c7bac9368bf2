"""Reentrant checkpointing cuts a block from the graph, so its weights get no gradient.

A reentrant checkpoint joins the graph only through its arguments. Data needs no gradient, nor does the output
of frozen layers, so the block after either gets no backward at all. The layers after it still learn and the
loss still falls. PyTorch only warns.

Kind: params-cut-from-graph
Fix: Pass use_reentrant=False to checkpoint.
Numbers: The checkpointed trunk's gradient at the last step, with zeros for none.
Report: https://github.com/mlfoundations/open_clip/issues/573
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    trunk, head = (nn.Linear(2, 2, bias=False).to(DEVICE, torch.float64) for _ in range(2))
    source, target = torch.randn(2, 8, 2).to(DEVICE, torch.float64)
    return trunk, head, source, target


def train(reentrant: bool) -> list[float]:
    trunk, head, source, target = setup()
    optimizer = torch.optim.SGD([trunk.weight, head.weight], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        mse_loss(head(checkpoint(trunk, source, use_reentrant=reentrant)), target).backward()
        optimizer.step()
    gradient = torch.zeros_like(trunk.weight) if trunk.weight.grad is None else trunk.weight.grad
    return gradient.flatten().tolist()


def broken() -> list[float]:
    return train(reentrant=True)


def fixed() -> list[float]:
    return train(reentrant=False)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    trunk, head, source, target = setup()
    for _ in range(STEPS):
        error = 2 * (head(trunk(source)) - target) / target.numel()
        trunk_grad, head_grad = (error @ head.weight).T @ source, error.T @ trunk(source)
        trunk.weight.sub_(RATE * trunk_grad)
        head.weight.sub_(RATE * head_grad)
    return trunk_grad.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
