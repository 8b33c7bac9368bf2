"""Losses take tensors and return a scalar, computed in fp32 under any autocast."""

from cycletrain.losses.adversarial import R1, CriticLoss, FoolingLoss, GradientPenalty
from cycletrain.losses.kernel import KernelPrior
from cycletrain.losses.perceptual import Perceptual
from cycletrain.losses.pixel import L1, Charbonnier
from cycletrain.losses.statistical import NoiseLoss, SpectrumLoss
from cycletrain.losses.structural import SSIMLoss

__all__ = [
    "L1",
    "R1",
    "Charbonnier",
    "CriticLoss",
    "FoolingLoss",
    "GradientPenalty",
    "KernelPrior",
    "NoiseLoss",
    "Perceptual",
    "SSIMLoss",
    "SpectrumLoss",
]
