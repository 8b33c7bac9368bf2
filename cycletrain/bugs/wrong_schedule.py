"""A schedule that is sized in epochs is stepped after every batch.

The rate should fall tenfold after each epoch. It does so after each batch, and is next to nothing before the
first epoch ends. The loss levels off as if the network had converged.

Kind: wrong-schedule
Fix: Step a scheduler in the unit that it was sized in.
Numbers: The network's weights (2) after the last step.
Report: https://github.com/Lornatang/SRGAN-PyTorch/issues/1
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES, RATE = 6, 0.1


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(per_epoch: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    for step in range(1, 2 * BATCHES + 1):
        optimizer.zero_grad()
        mse_loss(network(source), target).backward()
        optimizer.step()
        if step % BATCHES == 0 or not per_epoch:
            scheduler.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(per_epoch=False)


def fixed() -> list[float]:
    return train(per_epoch=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    for step in range(2 * BATCHES):
        network.weight.sub_(
            RATE * 0.1 ** (step // BATCHES) * 2 * ((network(source) - target) * source).mean(0)
        )
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
