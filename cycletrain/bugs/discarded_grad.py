"""Gradients are cleared inside an accumulation, so only the last part counts.

A batch is split into parts whose gradients should add up. zero_grad() runs before each part, and so each step
uses one part, at a fraction of its weight. The loss still falls.

Kind: discarded-grad
Fix: Call zero_grad() once per step, before the first of its backwards.
Numbers: The network's weights (2) after the last step.
Report: https://github.com/bytetriper/RAE/issues/67
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, PARTS = 5, 0.1, 4


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(clear_once: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(STEPS):
        for part in range(PARTS):
            if part == 0 or not clear_once:
                optimizer.zero_grad()
            (mse_loss(network(source[part::PARTS]), target[part::PARTS]) / PARTS).backward()
        optimizer.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(clear_once=False)


def fixed() -> list[float]:
    return train(clear_once=True)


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
