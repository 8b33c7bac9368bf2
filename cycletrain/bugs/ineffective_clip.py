"""Gradients are clipped after the step that used them.

The call returns a norm, which looks right in a log, and the clipped gradients are then cleared. No step is
ever limited. Clipping before the backward, or with an iterator that the optimiser has used up, does the same.

Kind: ineffective-clip
Fix: Clip a list of the parameters, between the last backward and the step.
Numbers: The network's weights (2) after the last step.
Report: https://github.com/awslabs/graphstorm/issues/1366
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, LIMIT = 5, 0.1, 0.5


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(before_step: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        mse_loss(network(source), target).backward()
        if before_step:
            nn.utils.clip_grad_norm_(network.parameters(), LIMIT)
        optimizer.step()
        if not before_step:
            nn.utils.clip_grad_norm_(network.parameters(), LIMIT)
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(before_step=False)


def fixed() -> list[float]:
    return train(before_step=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    for _ in range(STEPS):
        grad = 2 * ((network(source) - target) * source).mean(0)
        network.weight.sub_(RATE * grad * (LIMIT / grad.norm()).clamp(max=1))
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
