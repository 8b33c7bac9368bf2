"""A convolution's backward gives away its saved state, so a second backward fails.

The forward pass keeps a description of the convolution for the backward pass, which moves it out instead of
reading it. One backward works. A second one over the retained graph finds the state gone: a segmentation
fault in the original C++, and an AttributeError here.

Kind: backward-consumes-state
Fix: Let backward only read what forward saved.
Numbers: The kernel's gradient from two losses, at the last step.
Report: https://github.com/pytorch/pytorch/pull/1569
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d
from torch.nn.grad import conv1d_input, conv1d_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, STRIDE = 5, 0.02, 2


class Fixed(torch.autograd.Function):
    """A strided convolution."""

    @staticmethod
    def forward(ctx: Any, signal: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(signal, kernel)
        ctx.convolution = {"stride": STRIDE}
        return conv1d(signal, kernel, stride=STRIDE)

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, Tensor]:
        signal, kernel = ctx.saved_tensors
        return (
            conv1d_input(signal.shape, kernel, head, **ctx.convolution),
            conv1d_weight(signal, kernel.shape, head, **ctx.convolution),
        )


class Broken(Fixed):
    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, Tensor]:
        gradients = Fixed.backward(ctx, head)
        del ctx.convolution  # What std::move did.
        return gradients


def example_inputs() -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    signal, kernel = (torch.randn(1, 1, length).to(DEVICE, torch.float64) for length in (9, 3))
    return signal.requires_grad_(), kernel.requires_grad_()


def train(convolve: type[Fixed]) -> list[float]:
    signal, kernel = example_inputs()
    signal.requires_grad_(False)
    optimizer = torch.optim.SGD([kernel], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        features = convolve.apply(signal, kernel)
        features.square().sum().backward(retain_graph=True)
        features.sin().sum().backward()
        optimizer.step()
    assert kernel.grad is not None
    return kernel.grad.flatten().tolist()


def broken() -> list[float]:
    return train(Broken)


def fixed() -> list[float]:
    return train(Fixed)


@torch.no_grad()
def true() -> list[float]:
    """By hand, with the convolution written as a matrix of windows."""
    signal, kernel = (values.flatten() for values in example_inputs())
    windows = signal.unfold(0, len(kernel), STRIDE)
    for _ in range(STEPS):
        features = windows @ kernel
        gradient = (2 * features + features.cos()) @ windows
        kernel = kernel - RATE * gradient
    return gradient.tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        try:
            print(f"{version.__name__}:", version())
        except AttributeError as error:
            print(f"{version.__name__}:", repr(error))
