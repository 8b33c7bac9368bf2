"""Small patches around an image's most distinct spots, by which a crop of it is known in another file."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SIDE = 5
"""Of a patch, in samples."""
LANDMARK = np.dtype([("place", np.uint16, 2), ("patch", np.uint8, (SIDE, SIDE))])
"""Its row and column in the reduced image, and the grey levels around it."""

_SPACING = 2
_BLUR = (1, 4, 6, 4, 1)
_CELLS, _MOST = 4, 64
_SMALL_TILE = 100
# In grey levels, squared. A fainter spot may be noise, which another compression would move.
_LEAST_STRENGTH = 1.5


def reduction_for(size: Sequence[int]) -> int:
    """By how much an image is shrunk before its landmarks are sought. A small tile would have too few."""
    return 2 if min(size) > _SMALL_TILE else 1


def landmarks_of(grey: NDArray[np.uint8]) -> NDArray[np.void]:
    """The blobs of a grey image: peaks of the Hessian's determinant, which a flip or a crop does not move.

    Each part of the image gives its strongest, so that any large overlap of two images holds some of both's.
    """
    reach, edge = _SPACING * (SIDE // 2) + 1, len(_BLUR) // 2
    if min(grey.shape) <= 2 * (reach + edge):
        return np.zeros(0, LANDMARK)
    smooth = np.divide(_blurred(_blurred(grey.astype(np.uint16)).T).T, sum(_BLUR) ** 2, dtype=np.float32)
    strength = _blob_strength(smooth)  # Its first row and column are `smooth`'s third.
    rows, columns = _peaks(strength, reach - _SPACING)
    cells = rows * _CELLS // len(strength) * _CELLS + columns * _CELLS // strength.shape[1]
    by_cell = np.lexsort((-strength[rows, columns], cells))
    rank = np.arange(len(cells)) - np.searchsorted(cells[by_cell], cells[by_cell])
    chosen = by_cell[np.argsort(rank, kind="stable")[:_MOST]]
    rows, columns = rows[chosen], columns[chosen]

    # Between pixels, because a crop at an odd offset is reduced otherwise.
    peak = strength[rows, columns]
    y = rows + _SPACING + _vertex(strength[rows - 1, columns], peak, strength[rows + 1, columns])
    x = columns + _SPACING + _vertex(strength[rows, columns - 1], peak, strength[rows, columns + 1])
    offsets = _SPACING * (np.arange(SIDE) - SIDE // 2)
    found = np.zeros(len(y), LANDMARK)
    found["place"] = (np.stack([y, x], 1) + edge).round()
    found["patch"] = _sampled(smooth, y[:, None, None] + offsets[:, None], x[:, None, None] + offsets).round()
    return found


def _blurred(values: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Down the rows, without the two at each end, and not yet divided by the weights' sum."""
    for _ in _BLUR[1:]:
        values = values[1:] + values[:-1]
    return values


def _blob_strength(smooth: NDArray[np.float32]) -> NDArray[np.float32]:
    centre = 2 * smooth[2:-2, 2:-2]
    down, across = (
        smooth[4:, 2:-2] + smooth[:-4, 2:-2] - centre,
        smooth[2:-2, 4:] + smooth[2:-2, :-4] - centre,
    )
    twist = smooth[3:-1, 3:-1] + smooth[1:-3, 1:-3] - smooth[3:-1, 1:-3] - smooth[1:-3, 3:-1]
    return down * across - twist * twist


def _peaks(strength: NDArray[np.float32], margin: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    tallest = np.maximum(np.maximum(strength[:-2], strength[2:]), strength[1:-1])
    tallest = np.maximum(np.maximum(tallest[:, :-2], tallest[:, 2:]), tallest[:, 1:-1])
    inner = slice(margin - 1, 1 - margin)
    rows, columns = np.nonzero((strength[1:-1, 1:-1] >= tallest.clip(min=_LEAST_STRENGTH))[inner, inner])
    return rows + margin, columns + margin


def _vertex(
    before: NDArray[np.float32], peak: NDArray[np.float32], after: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Where the parabola through three values is highest, from the middle one."""
    return (after - before) / (2 * (2 * peak - before - after)).clip(min=1e-6)


def _sampled(
    image: NDArray[np.float32], y: NDArray[np.float64], x: NDArray[np.float64]
) -> NDArray[np.float64]:
    top, left = y.astype(int), x.astype(int)
    upper, lower = (
        image[row, left] + (x - left) * (image[row, left + 1] - image[row, left]) for row in (top, top + 1)
    )
    return upper + (y - top) * (lower - upper)
