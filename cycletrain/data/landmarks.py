"""Small patches around an image's most distinct spots, by which a crop of it is known in another file."""

from collections.abc import Callable, Sequence
from typing import Any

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
# A band this large stays in the processor's cache, where a whole photo would not.
_PIXELS_PER_BAND = 2**16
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
    smooth = _in_bands(_smoothed, grey, edge)
    strength = _in_bands(_blob_strength, smooth, 2)  # Its first row and column are `smooth`'s third.
    rows, columns = _peaks(strength, reach - _SPACING)
    cells = rows * _CELLS // len(strength) * _CELLS + columns * _CELLS // strength.shape[1]
    chosen = _strongest_of_each_cell(strength[rows, columns], cells)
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


def _in_bands(
    image_filter: Callable[[NDArray[Any]], NDArray[Any]], image: NDArray[Any], border: int
) -> NDArray[Any]:
    """Apply a filter that drops `border` pixels from each side, to a band of rows at a time."""
    height = max(_PIXELS_PER_BAND // image.shape[1], 8 * border)
    tops = range(0, len(image) - 2 * border, height)
    return np.concatenate([image_filter(image[top : top + height + 2 * border]) for top in tops])


def _smoothed(grey: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.divide(_blurred(_blurred(grey.astype(np.uint16)).T).T, sum(_BLUR) ** 2, dtype=np.float32)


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


def _is_peak(strength: NDArray[np.float32]) -> NDArray[np.bool_]:
    tallest = np.maximum(np.maximum(strength[:-2], strength[2:]), strength[1:-1])
    tallest = np.maximum(np.maximum(tallest[:, :-2], tallest[:, 2:]), tallest[:, 1:-1])
    centre = strength[1:-1, 1:-1]
    return (centre >= tallest) & (centre >= _LEAST_STRENGTH)


def _peaks(strength: NDArray[np.float32], margin: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    inner = slice(margin - 1, 1 - margin)
    is_peak = _in_bands(_is_peak, strength[inner, inner], 1)
    rows, columns = np.divmod(np.flatnonzero(is_peak), is_peak.shape[1])  # Far faster than `nonzero`.
    return rows + margin, columns + margin


def _strongest_of_each_cell(strengths: NDArray[np.float32], cells: NDArray[np.intp]) -> NDArray[np.intp]:
    """Choose the strongest peak of each cell, then the second strongest of each, until there are enough."""
    # Sorting takes long, so first drop the peaks that enough others in their cell outdo.
    least = np.zeros(_CELLS**2, np.float32)
    for cell in np.flatnonzero(np.bincount(cells) > _MOST):
        least[cell] = np.partition(strengths[cells == cell], -_MOST)[-_MOST]
    strong = np.flatnonzero(strengths >= least[cells])
    by_cell = strong[np.lexsort((-strengths[strong], cells[strong]))]
    rank = np.arange(len(by_cell)) - np.searchsorted(cells[by_cell], cells[by_cell])
    return by_cell[np.argsort(rank, kind="stable")[:_MOST]]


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
