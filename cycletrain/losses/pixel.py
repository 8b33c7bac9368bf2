"""Losses that compare pixel by pixel."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.images.similarity import full_precision


class Charbonnier(nn.Module):
    """mean sqrt(d² + epsilon²). kornia's has epsilon fixed at 1, which is nearly quadratic on images."""

    def __init__(self, epsilon: float = 1e-3) -> None:
        super().__init__()
        self.epsilon = _positive(epsilon)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction, target = full_precision(prediction, target)
        return ((prediction - target).square() + self.epsilon**2).sqrt().mean()


class RMSE(nn.Module):
    """The mean over the patches of sqrt(mean d² + epsilon²).

    Within a patch it weighs errors as PSNR does. Unlike with MSE, a few hard patches do not dominate.
    """

    def __init__(self, epsilon: float = 0.01) -> None:
        super().__init__()
        self.epsilon = _positive(epsilon)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction, target = full_precision(prediction, target)
        return ((prediction - target).square().flatten(1).mean(1) + self.epsilon**2).sqrt().mean()


class L1(nn.Module):
    """mean |d|."""

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(*full_precision(prediction, target))


def _positive(epsilon: float) -> float:
    if not isinstance(epsilon, int | float) or not 0 < epsilon < math.inf:
        raise Refusal(f"epsilon is {epsilon!r}, but must be a positive number.")
    return epsilon
