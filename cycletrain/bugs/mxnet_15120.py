"""The second derivative of log squares the head gradient, and gives it no gradient of its own.

The backward of log is head / x, and the derivative of that for x is -head / x**2. The operator squared its
own result instead, which gives -head**2 / x**2. No test with head gradients of 1 can tell the two apart. The
head gradient is an input of the backward too, and its own gradient was never delivered.

Kind: wrong-double-backward
Fix: Differentiate the backward for both of its inputs, and test it with head gradients other than 1.
Numbers: The gradient of a loss on log's slope: for x (3), then for the head gradient (3), at the last step.
Report: https://github.com/apache/mxnet/pull/15120
"""

from typing import Any

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.01
HEAD, WEIGHT = 0.5, 0.6


class BrokenSlope(torch.autograd.Function):
    """The backward of log, as an operator with a backward of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor) -> Tensor:
        ctx.save_for_backward(x, head)
        return head / x

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        x, head = ctx.saved_tensors
        return -outer * (head / x).square(), torch.zeros_like(head)


class FixedSlope(BrokenSlope):
    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        x, head = ctx.saved_tensors
        return -outer * head / x.square(), outer / x


class Broken(torch.autograd.Function):
    """The natural logarithm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.log(x)

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> Tensor:
        return BrokenSlope.apply(ctx.saved_tensors[0], head)


class Fixed(Broken):
    @staticmethod
    def backward(ctx: Any, head: Tensor) -> Tensor:
        return FixedSlope.apply(ctx.saved_tensors[0], head)


def example_inputs() -> tuple[Tensor]:
    return (torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64, device=DEVICE, requires_grad=True),)


def train(log: type[Broken]) -> list[float]:
    (x,) = example_inputs()
    head = torch.full_like(x, HEAD, requires_grad=True)
    optimizer = torch.optim.SGD([x, head], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (slope,) = torch.autograd.grad(log.apply(x), x, head, create_graph=True)
        (WEIGHT * slope).sum().backward()
        optimizer.step()
    assert x.grad is not None and head.grad is not None
    return x.grad.tolist() + head.grad.tolist()


def broken() -> list[float]:
    return train(Broken)


def fixed() -> list[float]:
    return train(Fixed)


@torch.no_grad()
def true() -> list[float]:
    """By hand: the loss is WEIGHT * head / x."""
    (x,) = example_inputs()
    head = torch.full_like(x, HEAD)
    for _ in range(STEPS):
        x_grad, head_grad = -WEIGHT * head / x**2, WEIGHT / x
        x, head = x - RATE * x_grad, head - RATE * head_grad
    return x_grad.tolist() + head_grad.tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
