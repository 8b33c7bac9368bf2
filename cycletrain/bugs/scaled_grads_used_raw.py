"""Gradients are clipped while they still carry the loss scale.

After a scaled backward, .grad is 65,536 times the gradient. Clipping cuts that down to the limit, and the
scaler's step then divides it by 65,536. A limit of 0.5 becomes one of 7.6e-6, and the network hardly moves.

Kind: scaled-grads-used-raw
Fix: Call scaler.unscale_(optimizer) before anything reads or changes the gradients.
Numbers: The gradient that the last step applies.
Report: https://github.com/Lightning-AI/pytorch-lightning/issues/9599
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, MAX_NORM = 5, 0.1, 0.5


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(3, 1, bias=False).to(DEVICE, torch.float32)
    source = torch.randn(8, 3).to(DEVICE, torch.float32)
    return network, source, 2 * source.sum(1, keepdim=True)


def train(unscale_first: bool) -> list[float]:
    network, source, target = setup()
    optimizer, scaler = torch.optim.SGD(network.parameters(), RATE), torch.amp.GradScaler(DEVICE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(mse_loss(network(source), target)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(network.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
    assert network.weight.grad is not None
    return network.weight.grad.flatten().tolist()


def broken() -> list[float]:
    return train(unscale_first=False)


def fixed() -> list[float]:
    return train(unscale_first=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand, in float64."""
    network, source, target = setup()
    network, source, target = network.double(), source.double(), target.double()
    for _ in range(STEPS):
        gradient = (2 * (network(source) - target) * source).mean(0)
        gradient *= min(1, MAX_NORM / gradient.norm())
        network.weight.sub_(RATE * gradient)
    return gradient.tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
