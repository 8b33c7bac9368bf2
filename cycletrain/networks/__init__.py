"""Generators, degenerators, critics and noise. Images are N x C x H x W values from 0 to 1."""

from cycletrain.networks.blur import BlurDegenerator
from cycletrain.networks.compact import Compact
from cycletrain.networks.compressed import CameraNoise
from cycletrain.networks.conv import ConvDegenerator
from cycletrain.networks.critics import DetailCritic, PatchCritic, TextureCritic, UNetCritic, VGGCritic
from cycletrain.networks.edsr import EDSR
from cycletrain.networks.lens import LensDegenerator
from cycletrain.networks.linear import LinearDegenerator
from cycletrain.networks.noise import SensorNoise
from cycletrain.networks.rrdb import RRDB
from cycletrain.networks.spandrel import Spandrel

__all__ = [
    "EDSR",
    "RRDB",
    "BlurDegenerator",
    "CameraNoise",
    "Compact",
    "ConvDegenerator",
    "DetailCritic",
    "LensDegenerator",
    "LinearDegenerator",
    "PatchCritic",
    "SensorNoise",
    "Spandrel",
    "TextureCritic",
    "UNetCritic",
    "VGGCritic",
]
