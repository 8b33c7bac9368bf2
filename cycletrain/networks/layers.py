"""Pieces that several network families share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


def padded(images: Tensor, right: int, bottom: int) -> Tensor:
    """Pad as spandrel does: mirrored as far as the image allows, then repeated."""
    across, down = torch.sym_min(right, images.shape[-1] - 1), torch.sym_min(bottom, images.shape[-2] - 1)
    mirrored = F.pad(images, (0, across, 0, down), "reflect")
    return F.pad(mirrored, (0, right - across, 0, bottom - down), "replicate")


def require_switches(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise Refusal(f"{name} is {value!r}, but must be true or false.")


def upscaling_stages(scale: int) -> list[int]:
    """The factors by which a progressive upsampler reaches `scale`."""
    stages = {1: [], 2: [2], 3: [3], 4: [2, 2], 8: [2, 2, 2]}
    if scale not in stages:
        raise Refusal(f"scale is {scale!r}, but must be {SCALES_IN_WORDS}.")
    return stages[scale]
