"""Losses take tensors and return a scalar, computed in fp32 under any autocast."""

from cycletrain.losses.adversarial import R1, CriticLoss, FoolingLoss, GradientPenalty
from cycletrain.losses.forgiving import FlatNoiseLoss, ForgivingL1
from cycletrain.losses.kernel import KernelPrior
from cycletrain.losses.perceptual import Perceptual
from cycletrain.losses.pixel import L1, RMSE, Charbonnier
from cycletrain.losses.statistical import NoiseLoss, SpectrumLoss
from cycletrain.losses.structural import SSIMLoss
from cycletrain.losses.texture import GridLoss, TextureLoss

__all__ = [
    "L1",
    "R1",
    "RMSE",
    "Charbonnier",
    "CriticLoss",
    "FlatNoiseLoss",
    "FoolingLoss",
    "ForgivingL1",
    "GradientPenalty",
    "GridLoss",
    "KernelPrior",
    "NoiseLoss",
    "Perceptual",
    "SSIMLoss",
    "SpectrumLoss",
    "TextureLoss",
]
