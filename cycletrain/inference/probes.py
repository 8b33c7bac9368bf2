"""The pictures on which an export is compared with `upscale` before it is written."""

from functools import cache

import numpy as np
from torch import Tensor

from cycletrain.data.demo import PHOTOS
from cycletrain.images.arrays import Pixels
from cycletrain.images.read import read_image

TOLERANCE = 0.25
"""In 8-bit levels. It leaves room for pictures on which the gap is wider."""
SIZES = ((37, 29), (16, 64), (70, 45), (5, 7))
"""Heights and widths in LR pixels: odd, a multiple of any window, larger than most windows, and tiny."""


def probe(height: int, width: int) -> Pixels:
    """Return a part of a photo, whose lower third is noise of full contrast."""
    picture = np.tile(_photo(), (2, 2, 1))[:height, :width].astype(np.uint8)
    noisy = picture[height - height // 3 :]
    noisy[...] = np.random.default_rng(0).integers(256, size=noisy.shape)
    return picture


def gap_in_levels(found: Tensor, expected: Tensor) -> float:
    """Return the largest difference in 8-bit levels, which is relative for values far outside 0 to 1."""
    if found.shape != expected.shape:
        raise ValueError(f"the result has shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    return 255 * float(((found - expected).abs() / expected.abs().clamp(min=1)).nan_to_num(1).max())


@cache
def _photo() -> Pixels:
    return read_image(PHOTOS / "coffee.png")[100:, 200:]
