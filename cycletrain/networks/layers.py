"""Pieces that several network families share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal


def conv3x3(inputs: int, outputs: int, gain: float | None = None) -> nn.Conv2d:
    """With a `gain`, weights start at that multiple of Kaiming's, and biases at zero."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    if gain is not None:
        assert layer.bias is not None
        nn.init.normal_(layer.weight, std=gain * (2 / (9 * inputs)) ** 0.5)
        nn.init.zeros_(layer.bias)
    return layer


def blur_and_shrink(hr: Tensor, kernel: Tensor, scale: int) -> Tensor:
    """Weigh the pixels around each block by `kernel`, whose side is an odd multiple of `scale`."""
    # There is no skip connection to carry the image, so bf16 would round it by up to a grey level.
    with torch.autocast(hr.device.type, enabled=False):
        planes = hr.to(kernel.dtype).flatten(0, 1)[:, None]
        planes = F.pad(planes, [(len(kernel) - scale) // 2] * 4, mode="replicate")
        height, width = (side // scale * scale for side in planes.shape[-2:])
        # A small convolution of the blocks has a backward pass three times as quick as a strided one's.
        blocks = F.pixel_unshuffle(planes[..., :height, :width], scale)
        lr = F.conv2d(blocks, F.pixel_unshuffle(kernel[None, None], scale))
        return lr.reshape(-1, hr.shape[1], *lr.shape[-2:])


def upscaling_stages(scale: int) -> list[int]:
    """The factors by which a progressive upsampler reaches `scale`."""
    stages = {2: [2], 3: [3], 4: [2, 2], 8: [2, 2, 2]}
    if scale not in stages:
        raise Refusal(f"scale is {scale!r}, but must be 2, 3, 4 or 8.")
    return stages[scale]
