"""A second optimiser is mistaken for a scheduler, so a gradient is applied twice.

Both have a step(). The function that should make the scheduler makes another optimiser, whose step applies
the last gradient again. The rate never falls.

Kind: duplicate-optimizer
Fix: Make schedulers with torch.optim.lr_scheduler, and give each weight one optimiser.
Numbers: The network's weights (2) after the last step.
Report: https://github.com/Lornatang/SRGAN-PyTorch/issues/53
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import StepLR

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(real_scheduler: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    scheduler = StepLR(optimizer, 1, 0.5) if real_scheduler else torch.optim.SGD(network.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        mse_loss(network(source), target).backward()
        optimizer.step()
        scheduler.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(real_scheduler=False)


def fixed() -> list[float]:
    return train(real_scheduler=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    for step in range(STEPS):
        network.weight.sub_(RATE * 0.5**step * 2 * ((network(source) - target) * source).mean(0))
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
