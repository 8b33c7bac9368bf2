"""Losses take a prediction and a target and return a scalar, computed in fp32 under any autocast."""

from cycletrain.losses.pixel import L1, Charbonnier
from cycletrain.losses.structural import SSIMLoss

__all__ = ["L1", "Charbonnier", "SSIMLoss"]
