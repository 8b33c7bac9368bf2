"""Bicubic resizing that equals MATLAB's `imresize`, on which published scores rest.

torch and Pillow differ from it by up to 16 levels at the borders; kornia and OpenCV differ everywhere.
"""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np
from numpy.typing import NDArray

from cycletrain.images.arrays import Pixels, peak

# Output rows per matrix product: enough to run at BLAS speed, few enough that the band is mostly non-zero.
_BLOCK = 16


def bicubic_down(pixels: Pixels, scale: int) -> Pixels:
    """Shrink an image whose sides are multiples of `scale`, rounding after each pass as MATLAB does."""
    for _ in range(2):
        shrunk = np.empty((len(pixels) // scale, *pixels.shape[1:]), pixels.dtype)
        for rows, block in _blocks(pixels, len(shrunk)):
            shrunk[rows] = round_like(pixels, block)
        pixels = cast(Pixels, shrunk.swapaxes(0, 1))
    return pixels


def bicubic_up(pixels: Pixels, scale: int) -> Pixels:
    """The baseline that models are compared with. It rounds once, at the end."""
    values = _resample_rows(pixels, len(pixels) * scale).swapaxes(0, 1)
    return round_like(pixels, _resample_rows(values, len(values) * scale).swapaxes(0, 1))


def bicubic_to(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resize to any size, with antialiasing along an axis that shrinks. It rounds once, at the end."""
    if pixels.shape[:2] == (height, width):
        return pixels
    result = np.empty((height, width, pixels.shape[2]), pixels.dtype)
    for rows, block in _blocks(pixels, height):
        result[rows] = round_like(pixels, _resample_rows(block.swapaxes(0, 1), width)).swapaxes(0, 1)
    return cast(Pixels, result)


def cubic_weights(offsets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the weights of taps at these offsets from a pixel, a row for each pixel. Each row sums to 1."""
    weights = _keys_cubic(offsets)
    return weights / weights.sum(axis=1, keepdims=True)


def _resample_rows(values: NDArray[np.number], rows: int) -> NDArray[np.float64]:
    result = np.empty((rows, *values.shape[1:]))
    for place, block in _blocks(values, rows):
        result[place] = block
    return result


def _blocks(values: NDArray[np.number], rows: int) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    """With the first axis resized to `rows`, a few of them at a time."""
    length = len(values)
    # Shrinking stretches the kernel, which is what antialiases.
    stretch = max(length / rows, 1.0)
    centres = (np.arange(rows) + 0.5) * length / rows - 0.5
    for start in range(0, rows, _BLOCK):
        block = centres[start : start + _BLOCK]
        taps = np.arange(math.floor(block[0] - 2 * stretch), math.ceil(block[-1] + 2 * stretch) + 1)
        weights = cubic_weights((block[:, None] - taps) / stretch)
        # Symmetric padding: past an edge, the image runs backwards from the edge pixel itself.
        folded = taps % (2 * length)
        sources = values[np.minimum(folded, 2 * length - 1 - folded)]
        result = weights @ sources.reshape(len(taps), -1).astype(np.float64)
        yield slice(start, start + _BLOCK), result.reshape(len(block), *values.shape[1:])


def _keys_cubic(offsets: NDArray[np.float64]) -> NDArray[np.float64]:
    x = np.abs(offsets)
    inner = (1.5 * x - 2.5) * x * x + 1
    outer = ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x <= 1, inner, np.where(x < 2, outer, 0.0))


def round_like(pixels: Pixels, values: NDArray[np.floating]) -> Pixels:
    """Round halves up, as MATLAB does; `numpy.round` would round them to even."""
    return cast(Pixels, np.floor(values + 0.5).clip(0, peak(pixels)).astype(pixels.dtype))
