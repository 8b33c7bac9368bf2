"""Bicubic resizing that equals MATLAB's `imresize`, on which published scores rest.

torch and Pillow differ from it by up to 16 levels at the borders; kornia and OpenCV differ everywhere.
"""

import math
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from cycletrain.images.pixels import Pixels, peak

# Output rows per matrix product: enough to run at BLAS speed, few enough that the band is mostly non-zero.
_BLOCK = 16


def bicubic_down(pixels: Pixels, scale: int) -> Pixels:
    """Shrink an image whose sides are multiples of `scale`, rounding after each pass as MATLAB does."""
    for _ in range(2):
        pixels = _round_like(pixels, _resample_rows(pixels, len(pixels) // scale)).swapaxes(0, 1)
    return pixels


def bicubic_up(pixels: Pixels, scale: int) -> Pixels:
    """The baseline that models are compared with. It rounds once, at the end."""
    values = _resample_rows(pixels, len(pixels) * scale).swapaxes(0, 1)
    return _round_like(pixels, _resample_rows(values, len(values) * scale).swapaxes(0, 1))


def zoom(pixels: Pixels, factor: float) -> Pixels:
    """A smaller HR image for augmentation, where any good antialiased resizer will do."""
    if factor == 1:
        return pixels
    size = [max(1, int(side * factor)) for side in pixels.shape[:2]]
    image = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]
    zoomed = F.interpolate(image, size, mode="bicubic", antialias=True)
    return _round_like(pixels, zoomed[0].permute(1, 2, 0).numpy())


def _resample_rows(values: NDArray[np.number], rows: int) -> NDArray[np.float64]:
    """Resize the first axis to `rows`."""
    length = len(values)
    # Shrinking stretches the kernel, which is what antialiases.
    stretch = max(length / rows, 1.0)
    centres = (np.arange(rows) + 0.5) * length / rows - 0.5
    result = np.empty((rows, math.prod(values.shape[1:])))
    for start in range(0, rows, _BLOCK):
        block = centres[start : start + _BLOCK]
        taps = np.arange(math.floor(block[0] - 2 * stretch), math.ceil(block[-1] + 2 * stretch) + 1)
        weights = _keys_cubic((block[:, None] - taps) / stretch)
        weights /= weights.sum(axis=1, keepdims=True)
        # Symmetric padding: past an edge, the image runs backwards from the edge pixel itself.
        folded = taps % (2 * length)
        sources = values[np.minimum(folded, 2 * length - 1 - folded)]
        result[start : start + _BLOCK] = weights @ sources.reshape(len(taps), -1).astype(np.float64)
    return result.reshape(rows, *values.shape[1:])


def _keys_cubic(offsets: NDArray[np.float64]) -> NDArray[np.float64]:
    x = np.abs(offsets)
    inner = (1.5 * x - 2.5) * x * x + 1
    outer = ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x <= 1, inner, np.where(x < 2, outer, 0.0))


def _round_like(pixels: Pixels, values: NDArray[np.floating]) -> Pixels:
    """Round halves up, as MATLAB does; `numpy.round` would round them to even."""
    return cast(Pixels, np.floor(values + 0.5).clip(0, peak(pixels)).astype(pixels.dtype))
