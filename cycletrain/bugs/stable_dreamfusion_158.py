"""A custom backward ignores the incoming gradient, so its loss misses the loss scale.

A Function injects a ready-made gradient, and returns it whatever gradient comes in. That looks right while
the incoming gradient is 1. Under mixed precision it is the loss scale, 65,536 at the start. Unscaling then
divides a gradient that was never multiplied, which leaves it 65,536 times too weak beside the other losses.

Kind: backward-ignores-head-grad
Fix: Multiply what backward returns by the incoming gradient.
Numbers: The unscaled gradient of the injected loss (3), then of an ordinary loss (2), at the last step.
Report: https://github.com/ashawkey/stable-dreamfusion/issues/158
"""

from typing import Any

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1
GUIDANCE, OPACITY = [0.5, -1.0, 2.0], [1.0, -0.5]


class Broken(torch.autograd.Function):
    """A loss whose gradient for `latents` is `guidance`."""

    @staticmethod
    def forward(ctx: Any, latents: Tensor, guidance: Tensor) -> Tensor:
        ctx.save_for_backward(guidance)
        return (latents * guidance).sum()

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, None]:
        (guidance,) = ctx.saved_tensors
        return guidance.clone(), None


class Fixed(Broken):
    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, None]:
        (guidance,) = ctx.saved_tensors
        return head * guidance, None


def example_inputs() -> tuple[Tensor, Tensor]:
    return torch.ones(3, device=DEVICE, requires_grad=True), torch.tensor(GUIDANCE, device=DEVICE)


def train(inject: type[torch.autograd.Function]) -> list[float]:
    latents, guidance = example_inputs()
    opacity = nn.Parameter(torch.tensor(OPACITY, device=DEVICE))
    optimizer, scaler = torch.optim.SGD([latents, opacity], RATE), torch.amp.GradScaler(DEVICE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(inject.apply(latents, guidance) + opacity.square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert latents.grad is not None and opacity.grad is not None
    return latents.grad.tolist() + opacity.grad.tolist()


def broken() -> list[float]:
    return train(Broken)


def fixed() -> list[float]:
    return train(Fixed)


def true() -> list[float]:
    """In closed form. Each step multiplies the opacity by 1 - 2 * RATE."""
    return GUIDANCE + [2 * opacity * (1 - 2 * RATE) ** (STEPS - 1) for opacity in OPACITY]


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
