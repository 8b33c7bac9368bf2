"""Pieces that several network families share."""

from torch import nn

from cycletrain.errors import Refusal
from cycletrain.scales import SCALES_IN_WORDS


def conv3x3(inputs: int, outputs: int, gain: float | None = None) -> nn.Conv2d:
    """With a `gain`, weights start at that multiple of Kaiming's, and biases at zero."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    if gain is not None:
        assert layer.bias is not None
        nn.init.normal_(layer.weight, std=gain * (2 / (9 * inputs)) ** 0.5)
        nn.init.zeros_(layer.bias)
    return layer


def upscaling_stages(scale: int) -> list[int]:
    """The factors by which a progressive upsampler reaches `scale`."""
    stages = {1: [], 2: [2], 3: [3], 4: [2, 2], 8: [2, 2, 2]}
    if scale not in stages:
        raise Refusal(f"scale is {scale!r}, but must be {SCALES_IN_WORDS}.")
    return stages[scale]
