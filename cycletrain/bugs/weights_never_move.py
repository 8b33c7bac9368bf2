"""Weights in bfloat16 round every small update away.

Beside 1, bfloat16 has numbers 0.004 or 0.008 apart. An update of less than half that changes nothing, however
often it is made. The gains of normalisation layers start at 1, and so are the first to stand still.

Kind: weights-never-move
Fix: Keep the weights in float32, and use autocast for the speed.
Numbers: Eight gains, after the last step.
Report: https://github.com/vllm-project/speculators/issues/765
"""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 30, 0.001


def train(full_precision: bool) -> list[float]:
    gains = nn.Parameter(
        torch.ones(8, dtype=torch.float32 if full_precision else torch.bfloat16, device=DEVICE)
    )
    optimizer = torch.optim.SGD([gains], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (gains - 2).abs().sum().backward()
        optimizer.step()
    return gains.tolist()


def broken() -> list[float]:
    return train(full_precision=False)


def fixed() -> list[float]:
    return train(full_precision=True)


def true() -> list[float]:
    """By hand: each gradient is -1."""
    return [1 + STEPS * RATE] * 8


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
