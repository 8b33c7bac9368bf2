"""Outputs of shape (N,) meet targets of shape (N, 1), and each is set against all N.

The difference is broadcast to N x N, and its mean is an ordinary scalar. The best answer to that loss is the
mean of all the targets, whatever the input.

Kind: broadcast-loss
Fix: Give the output and the target the same shape.
Numbers: The network's weights (2) after the last step.
Report: https://github.com/RLinf/RLinf/issues/1568
"""

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(same_shape: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        output = network(source) if same_shape else network(source).squeeze(1)
        (output - target).square().mean().backward()
        optimizer.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(same_shape=False)


def fixed() -> list[float]:
    return train(same_shape=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    for _ in range(STEPS):
        network.weight.sub_(RATE * 2 * ((network(source) - target) * source).mean(0))
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
