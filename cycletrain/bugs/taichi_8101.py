"""A kernel's backward writes .grad and its wrapper returns it too, so the gradient doubles.

The kernel adds its result to the inputs' .grad. The wrapper also returns that .grad, and autograd adds it
again: for the summed row distances of x = 0..5 and y = 6..11, x's gradient is -1.1547 instead of -0.5774.
Returning zeros instead mends x.grad, but starves every layer upstream of x. And the kernel reads memory in
order, so it reads a non-contiguous incoming gradient wrongly.

Kind: backward-writes-grad
Fix: Give the kernel a contiguous incoming gradient and buffers of its own, and return those buffers.
Numbers: Three gradients of 6 numbers: x's; an upstream layer's, when the wrapper returns zeros; and x's, when
    the incoming gradient is not contiguous.
Report: https://github.com/taichi-dev/taichi/issues/8101
"""

import math
from typing import Any

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1
# The distances are the first column of a table with these weights, so their incoming gradient is strided.
WEIGHTS = [[1.0, 2.0], [3.0, 4.0]]


def backward_kernel(x: Tensor, y: Tensor, head: Tensor, x_grad: Tensor, y_grad: Tensor) -> None:
    """Like a compiled kernel, this ignores the strides of `head`, and adds to the buffers it is given."""
    gradient = head.as_strided((len(x), 1), (1, 1)) * (x - y) / (x - y).norm(dim=1, keepdim=True)
    x_grad += gradient
    y_grad -= gradient


class Broken(torch.autograd.Function):
    """The distance between each row of x and the same row of y."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return (x - y).norm(dim=1)

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        for points in (x, y):
            if points.grad is None:
                points.grad = torch.zeros_like(points)
        backward_kernel(x, y, head.contiguous(), x.grad, y.grad)
        return x.grad, y.grad


class BrokenZeros(Broken):
    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, Tensor]:
        x_grad, y_grad = Broken.backward(ctx, head)
        return torch.zeros_like(x_grad), torch.zeros_like(y_grad)


class BrokenStrides(Broken):
    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        x_grad, y_grad = torch.zeros_like(x), torch.zeros_like(y)
        backward_kernel(x, y, head, x_grad, y_grad)
        return x_grad, y_grad


class Fixed(Broken):
    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        x_grad, y_grad = torch.zeros_like(x), torch.zeros_like(y)
        backward_kernel(x, y, head.contiguous(), x_grad, y_grad)
        return x_grad, y_grad


def example_inputs() -> tuple[Tensor, Tensor]:
    x, y = torch.arange(12, dtype=torch.float64, device=DEVICE).view(2, 2, 3)
    return x.clone().requires_grad_(), y.clone().requires_grad_()


def train(distance: type[Broken], upstream: bool = False, strided: bool = False) -> list[float]:
    start, y = example_inputs()
    optimizer = torch.optim.SGD([start, y], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        x = start + 1 if upstream else start
        x.retain_grad()
        distances = distance.apply(x, y)
        if strided:
            distances = torch.stack([distances, torch.zeros_like(distances)], 1) * y.new_tensor(WEIGHTS)
        distances.sum().backward()
        optimizer.step()
    assert start.grad is not None
    return start.grad.flatten().tolist()


def broken() -> list[float]:
    return train(Broken) + train(BrokenZeros, upstream=True) + train(BrokenStrides, strided=True)


def fixed() -> list[float]:
    return train(Fixed) + train(Fixed, upstream=True) + train(Fixed, strided=True)


def true() -> list[float]:
    """In closed form: the unit vector from y to x. The steps move both along that line, so it stays."""
    unit = -1 / math.sqrt(3)
    return [unit] * 12 + [row[0] * unit for row in WEIGHTS for _ in range(3)]


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
