"""A gradient penalty made without create_graph has a value, but trains nothing.

WGAN-GP penalises the norm of the critic's slope. Without create_graph=True, autograd.grad returns that slope
as a constant. The penalty still shows in the logged loss, and the other terms still give the sum a graph, so
backward raises nothing. The critic trains as if there were no penalty.

Kind: missing-create-graph
Fix: Pass create_graph=True to the autograd.grad call whose result joins a loss.
Numbers: The critic's gradient at the last step.
Report: https://github.com/ooples/AiDotNet/issues/1844
"""

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, PENALTY = 5, 0.01, 10.0


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    critic = nn.Linear(3, 1, bias=False).to(DEVICE, torch.float64)
    fake, real = torch.randn(2, 8, 3).to(DEVICE, torch.float64)
    return critic, fake, real + 1


def critic_loss(critic: nn.Linear, fake: Tensor, real: Tensor, create_graph: bool) -> Tensor:
    between = ((fake + real) / 2).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=create_graph)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return critic(fake).mean() - critic(real).mean() + PENALTY * penalty


def train(create_graph: bool) -> list[float]:
    critic, fake, real = setup()
    optimizer = torch.optim.SGD(critic.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        critic_loss(critic, fake, real, create_graph).backward()
        optimizer.step()
    assert critic.weight.grad is not None
    return critic.weight.grad.flatten().tolist()


def broken() -> list[float]:
    return train(create_graph=False)


def fixed() -> list[float]:
    return train(create_graph=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand. The slope of a linear critic is its weight."""
    critic, fake, real = setup()
    weight = critic.weight.flatten()
    for _ in range(STEPS):
        gradient = (fake - real).mean(0) + 2 * PENALTY * (1 - 1 / weight.norm()) * weight
        weight = weight - RATE * gradient
    return gradient.tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
