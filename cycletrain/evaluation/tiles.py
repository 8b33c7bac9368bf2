"""Resizing an image of any size in tiles, so that memory does not grow with it. Lengths are in LR pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from cycletrain.images.arrays import Pixels

ALIGNMENT = 16
"""Windows start at multiples of this, so that a network's own strides fall as they do on the whole image."""


@dataclass(frozen=True)
class Tiling:
    side: int
    """Of the part of a window that is kept."""
    context: int
    blend: int = 0
    """The width over which a tile fades in over those before it."""


class _Span(NamedTuple):
    window: slice
    kept: slice
    fade: int


def in_tiles(
    resize: Callable[[Pixels, int], Pixels],
    image: Pixels,
    units: tuple[int, int],
    tiling: Tiling,
    advance: Callable[[float], object] = lambda share: None,
) -> Pixels:
    """`resize` gets each window and its number. `units` are the input's and output's pixels per LR pixel."""
    given, made = units
    height, width = (side // given for side in image.shape[:2])
    tiles = list(product(_spans(height, tiling), _spans(width, tiling)))
    for number, (rows, columns) in enumerate(tiles):
        result = resize(image[_times(rows.window, given), _times(columns.window, given)], number)
        if number == 0:
            output = np.empty((height * made, width * made, result.shape[2]), result.dtype)
        new = result[
            _times(rows.kept, made, rows.window.start), _times(columns.kept, made, columns.window.start)
        ]
        old = output[_times(rows.kept, made), _times(columns.kept, made)]
        if rows.fade or columns.fade:
            down, across = _ramp(len(new), rows.fade * made), _ramp(new.shape[1], columns.fade * made)
            share = (down[:, None] * across)[..., None]
            new = (new * share + old * (1 - share)).round()
        old[...] = new
        advance(1 / len(tiles))
    return output


def _spans(length: int, tiling: Tiling) -> list[_Span]:
    spans = []
    for start in range(0, length, tiling.side):
        first, last = max(start - tiling.blend, 0), min(start + tiling.side, length)
        window = slice(
            max(first - tiling.context, 0) // ALIGNMENT * ALIGNMENT,
            min(-(-(last + tiling.context) // ALIGNMENT) * ALIGNMENT, length),
        )
        spans.append(_Span(window, slice(first, last), start - first))
    return spans


def _times(span: slice, unit: int, origin: int = 0) -> slice:
    return slice((span.start - origin) * unit, (span.stop - origin) * unit)


def _ramp(length: int, fade: int) -> np.ndarray:
    return np.minimum(np.arange(1, length + 1, dtype=np.float32) / (fade + 1), 1)
