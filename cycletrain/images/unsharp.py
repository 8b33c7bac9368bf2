"""Unsharp masking, as Real-ESRGAN applies it to its HR patches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.errors import Refusal

# OpenCV's default sigma for a window of 51 pixels.
_RADIUS, _SIGMA = 25, 8.0


def unsharp_mask(images: Tensor, amount: float = 0.5, threshold: float = 10) -> Tensor:
    """Sharpen N x C x H x W images with values from 0 to 1, in at least fp32. It equals BasicSR's USMSharp.

    `amount` of the detail is added around the pixels where it exceeds `threshold` 8-bit levels.
    """
    if min(images.shape[-2:]) <= _RADIUS:
        raise Refusal(
            f"Sharpening needs {_RADIUS + 1} pixels a side, but the image is "
            f"{images.shape[-1]}x{images.shape[-2]}. Raise patch_size."
        )
    with torch.autocast(images.device.type, enabled=False):
        images = images.to(torch.promote_types(images.dtype, torch.float32))
        detail = images - _blur(images)
        mask = _blur((detail.abs() * 255 > threshold).to(images.dtype))
        return images.lerp((images + amount * detail).clamp(0, 1), mask)


def _blur(images: Tensor) -> Tensor:
    offsets = torch.arange(-_RADIUS, _RADIUS + 1, device=images.device, dtype=images.dtype)
    channels = images.shape[1]
    taps = (-offsets.square() / (2 * _SIGMA**2)).softmax(0).repeat(channels, 1, 1, 1)
    across = F.conv2d(F.pad(images, [_RADIUS] * 4, mode="reflect"), taps, groups=channels)
    return F.conv2d(across, taps.transpose(2, 3), groups=channels)
