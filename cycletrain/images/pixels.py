"""Converting between integer arrays and what networks see."""

from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cycletrain.images.arrays import Pixels, peak

Color: TypeAlias = Literal["luma", "rgb"]
CHANNELS: dict[Color, int] = {"luma": 1, "rgb": 3}
LUMA_WEIGHTS = 65.481, 128.553, 24.966


def trim(images: Tensor, margin: int) -> Tensor:
    height, width = images.shape[-2:]
    return standard_layout(images[..., margin : height - margin, margin : width - margin])


def luma(image: Tensor) -> Tensor:
    """MATLAB's studio-range Y, divided by 255, of N x 3 (or grey N x 1) x H x W values from 0 to 1.

    kornia's `rgb_to_y` is full range, which scores 1.32 dB lower than the papers' convention.
    """
    red, green, blue = image.expand(-1, 3, -1, -1).split(1, dim=1)
    return (16 + LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[1] * green + LUMA_WEIGHTS[2] * blue) / 255


def as_grey(rgb: Tensor) -> Tensor:
    """The full-range grey of the same luma."""
    return full_range_grey(luma(rgb))


def full_range_grey(studio: Tensor) -> Tensor:
    """Stretch luma, whose black is 16 and whose white is 235, to grey from 0 to 1."""
    return (studio * 255 - 16) / 219


def studio_luma(grey: Tensor) -> Tensor:
    """Return the luma of grey from 0 to 1."""
    return (grey * 219 + 16) / 255


def with_luma(rgb: Tensor, wanted: Tensor) -> Tensor:
    """The image that has this luma and the chroma of `rgb`. Adding grey changes luma alone."""
    return rgb + (wanted - luma(rgb)) * (255 / 219)


def standard_layout(images: Tensor) -> Tensor:
    """Plain NCHW strides. `contiguous` leaves a one-channel tensor looking channels-last, which spreads
    through a user's convolutions and breaks their `view`."""
    return images.flatten().view(images.shape)


def to_tensor(pixels: Pixels, color: Color, dtype: torch.dtype = torch.float32) -> Tensor:
    """1 x C x H x W values from 0 to 1."""
    image = torch.from_numpy(pixels.copy()).to(dtype).div_(peak(pixels)).permute(2, 0, 1)[None]
    return standard_layout(luma(image) if color == "luma" else image.expand(-1, 3, -1, -1))


def to_pixels(image: Tensor, dtype: np.dtype[Any] | type[np.uint8] = np.uint8) -> Pixels:
    """The pixels of a 1 x C x H x W image, with halves rounded up."""
    levels = image[0].cpu().double().nan_to_num().clamp_(0, 1).mul_(np.iinfo(dtype).max).add_(0.5)
    return levels.permute(1, 2, 0).numpy().astype(dtype)


def as_floats(image: Tensor) -> Tensor:
    """Values from 0 to 1, of a tensor that may hold 8-bit or 16-bit levels to save memory."""
    if image.dtype == torch.uint16:
        return standard_layout(image.float() / 65535)
    return standard_layout(image / 255) if image.dtype == torch.uint8 else image.float()


def round_to_8_bits(image: Tensor) -> Tensor:
    """The float64 values that an 8-bit file of this image would hold, still from 0 to 1."""
    if image.dtype == torch.uint8:
        return standard_layout(image.double() / 255)
    return (image.double().clamp(0, 1) * 255 + 0.5).floor() / 255
