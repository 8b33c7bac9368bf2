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
        if not isinstance(epsilon, int | float) or not 0 < epsilon < math.inf:
            raise Refusal(f"epsilon is {epsilon!r}, but must be a positive number.")
        self.epsilon = epsilon

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction, target = full_precision(prediction, target)
        return ((prediction - target).square() + self.epsilon**2).sqrt().mean()


class L1(nn.Module):
    """mean |d|. The cycle and identity terms are this loss, on different pairs of images."""

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(*full_precision(prediction, target))
