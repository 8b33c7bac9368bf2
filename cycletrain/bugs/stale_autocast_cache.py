"""A forward pass uses the half-precision weights that autocast cached before a step.

Autocast casts each weight once, and keeps the copy until the outermost autocast block ends. A step inside
that block changes the weight but not the copy, so later forward passes do not see it. Around a whole loop,
the loss never moves. Around one GAN step, the generator trains against the critic of the step before.

Kind: stale-autocast-cache
Fix: Put only the forward pass under autocast, or call torch.clear_autocast_cache() after each step.
Numbers: The weight's gradient at each step. All of them are exact in bfloat16.
Report: https://github.com/X-GenGroup/Flow-Factory/pull/186
"""

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.25


def setup() -> tuple[nn.Linear, Tensor]:
    network = nn.Linear(1, 1, bias=False, device=DEVICE, dtype=torch.float32)
    nn.init.ones_(network.weight)
    return network, torch.ones(1, 1, device=DEVICE, dtype=torch.float32)


def update(network: nn.Linear, optimizer: torch.optim.Optimizer, output: Tensor) -> float:
    optimizer.zero_grad()
    output.float().square().sum().backward()
    optimizer.step()
    assert network.weight.grad is not None
    return network.weight.grad.item()


def broken() -> list[float]:
    network, source = setup()
    optimizer, gradients = torch.optim.SGD(network.parameters(), RATE), []
    with torch.autocast(DEVICE, torch.bfloat16):
        for _ in range(STEPS):
            output = network(source)
            gradients.append(update(network, optimizer, output))
    return gradients


def fixed() -> list[float]:
    network, source = setup()
    optimizer, gradients = torch.optim.SGD(network.parameters(), RATE), []
    for _ in range(STEPS):
        with torch.autocast(DEVICE, torch.bfloat16):
            output = network(source)
        gradients.append(update(network, optimizer, output))
    return gradients


def true() -> list[float]:
    """In closed form: the loss is the weight squared, so each step multiplies it by 1 - 2 * RATE."""
    return [2 * (1 - 2 * RATE) ** step for step in range(STEPS)]


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
