"""A loss is built, and then overwritten by another before the backward.

In the report, a relativistic loss is computed and the next line assigns the ordinary one to the same name.
Nothing raises, and the run looks healthy. Here a second term is meant to be added to the first.

Kind: unused-loss
Fix: Add every term to the loss that goes backward, or compute it under torch.no_grad().
Numbers: The network's weights (2) after the last step.
Report: https://github.com/eriklindernoren/PyTorch-GAN/issues/52
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(add: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = network.weight.square().sum()
        loss = mse_loss(network(source), target) + (loss if add else 0)
        loss.backward()
        optimizer.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(add=False)


def fixed() -> list[float]:
    return train(add=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    for _ in range(STEPS):
        network.weight.sub_(RATE * (2 * network.weight + 2 * ((network(source) - target) * source).mean(0)))
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
