"""One of two critics is in no optimiser, so it never learns.

Two critics share one optimiser, and a slip in its list of parameters leaves the second out. That critic is
still part of the loss and still gets gradients, which nothing applies or clears. It keeps its random weights
for the whole run.

Kind: optimizer-coverage
Fix: Build the list from one module that holds both critics, and freeze whatever is not meant to learn.
Numbers: The first critic's weights (2), then the second's (2), after the last step.
Report: https://github.com/line/open-universe/issues/5
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[list[nn.Linear], Tensor, Tensor]:
    torch.manual_seed(0)
    critics = [nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64) for _ in range(2)]
    fake, real = torch.randn(2, 8, 2).to(DEVICE, torch.float64)
    return critics, fake, real + 1


def train(list_both: bool) -> list[float]:
    critics, fake, real = setup()
    listed = nn.ModuleList(critics) if list_both else critics[0]
    optimizer = torch.optim.SGD(listed.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        first, second = (softplus(critic(fake)).mean() + softplus(-critic(real)).mean() for critic in critics)
        (first + second).backward()
        optimizer.step()
    return torch.cat([critic.weight for critic in critics]).flatten().tolist()


def broken() -> list[float]:
    return train(list_both=False)


def fixed() -> list[float]:
    return train(list_both=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand. The slope of softplus is the sigmoid."""
    critics, fake, real = setup()
    for critic in critics:
        for _ in range(STEPS):
            gradient = (critic(fake).sigmoid() * fake - (-critic(real)).sigmoid() * real).mean(0)
            critic.weight.sub_(RATE * gradient)
    return torch.cat([critic.weight for critic in critics]).flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
