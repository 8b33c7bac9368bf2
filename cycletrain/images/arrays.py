"""Images as integer arrays. Importing this needs no torch."""

from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8] | NDArray[np.uint16]
"""Height x width x channels, where there are 3 channels, or 1 for grey."""


class Named(Protocol):
    """An image or a pair, which need not have been decoded."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> tuple[int, int]:
        """HR's height and width."""


@dataclass(frozen=True)
class ImagePair:
    """`hr` is exactly the scale times `lr` on each side."""

    name: str
    lr: Pixels
    hr: Pixels

    @property
    def size(self) -> tuple[int, int]:
        return self.hr.shape[0], self.hr.shape[1]


@dataclass(frozen=True)
class Picture:
    """All that a file says of how an image looks."""

    samples: Pixels
    """Grey or RGB, and then alpha if there is any."""
    icc_profile: bytes | None = None
    unread: str = ""
    """What else the file holds, such as `5 frames`."""
    colour_chunks: dict[bytes, bytes] = field(default_factory=dict)
    """PNG's chunks that describe the colour space, such as `gAMA`, by name."""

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


def to_16_bits(pixels: Pixels) -> Pixels:
    return pixels if pixels.dtype == np.uint16 else pixels.astype(np.uint16) * np.uint16(257)


def narrow(pixels: Pixels) -> Pixels:
    """8 bits if that loses nothing, so that an 8-bit picture gives the same results from a 16-bit file."""
    return pixels if pixels.dtype == np.uint8 or (pixels % 257).any() else to_8_bits(pixels)


def crop_to_multiple(pixels: Pixels, scale: int) -> Pixels:
    height, width = pixels.shape[:2]
    return pixels[: height - height % scale, : width - width % scale]
