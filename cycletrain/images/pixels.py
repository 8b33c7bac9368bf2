"""Images as integer arrays, and their conversion to what networks see."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Pixels: TypeAlias = NDArray[np.uint8] | NDArray[np.uint16]
"""Height x width x channels, where there are 3 channels, or 1 for grey."""

Color: TypeAlias = Literal["luma", "rgb"]
CHANNELS: dict[Color, int] = {"luma": 1, "rgb": 3}


@dataclass(frozen=True)
class ImagePair:
    """`hr` is exactly the scale times `lr` on each side."""

    name: str
    lr: Pixels
    hr: Pixels


@dataclass(frozen=True)
class Picture:
    """All that a file says of how an image looks."""

    samples: Pixels
    """Grey or RGB, and then alpha if there is any."""
    icc_profile: bytes | None = None

    @property
    def colour(self) -> Pixels:
        return split_alpha(self.samples)[0]


def split_alpha(samples: Pixels) -> tuple[Pixels, Pixels | None]:
    return (samples, None) if samples.shape[2] % 2 else (samples[..., :-1], samples[..., -1:])


def peak(pixels: Pixels) -> int:
    return int(np.iinfo(pixels.dtype).max)


def to_8_bits(pixels: Pixels) -> Pixels:
    if pixels.dtype == np.uint8:
        return pixels
    return ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def narrow(pixels: Pixels) -> Pixels:
    """8 bits if that loses nothing, so that an 8-bit picture gives the same results from a 16-bit file."""
    return pixels if pixels.dtype == np.uint8 or (pixels % 257).any() else to_8_bits(pixels)


def crop_to_multiple(pixels: Pixels, scale: int) -> Pixels:
    height, width = pixels.shape[:2]
    return pixels[: height - height % scale, : width - width % scale]


def trim(images: Tensor, margin: int) -> Tensor:
    height, width = images.shape[-2:]
    return standard_layout(images[..., margin : height - margin, margin : width - margin])


def luma(image: Tensor) -> Tensor:
    """MATLAB's studio-range Y, divided by 255, of N x 3 (or grey N x 1) x H x W values from 0 to 1.

    kornia's `rgb_to_y` is full range, which scores 1.32 dB lower than the papers' convention.
    """
    red, green, blue = image.expand(-1, 3, -1, -1).split(1, dim=1)
    return (16 + 65.481 * red + 128.553 * green + 24.966 * blue) / 255


def as_grey(rgb: Tensor) -> Tensor:
    """The full-range grey of the same luma."""
    return (luma(rgb) * 255 - 16) / 219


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


def round_to_8_bits(image: Tensor) -> Tensor:
    """The float64 values that an 8-bit file of this image would hold, still from 0 to 1."""
    return (image.double().clamp(0, 1) * 255 + 0.5).floor() / 255
