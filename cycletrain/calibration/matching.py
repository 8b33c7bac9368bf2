"""Whether two pictures show the same scene, and how many whole pixels apart."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.calibration.record import REACH, kernel_side
from cycletrain.calibration.tiles import corners, cut, detail, grey, telling
from cycletrain.images.arrays import ImagePair

MOST_SHIFT = 16
"""LR pixels."""
_TILE, _LEAST_TILE = 30, 6
_MOST_COMPARED = 1024
_LEAST_CORRELATION = 0.7
# In grey levels. Less is what noise alone leaves in a sky.
_LEAST_DETAIL = 0.5


@dataclass(frozen=True)
class Match:
    name: str
    verdict: Literal["matches", "flat", "mismatch"]
    correlation: float | None
    whole: tuple[int, int]
    """HR pixels down and across by which the HR tiles have been moved already."""
    lr: Tensor
    """Tiles of grey levels. There may be none."""
    hr: Tensor
    """With room for the kernel around each."""


def match(pair: ImagePair, scale: int, most_tiles: int) -> Match:
    nothing = torch.empty(0, 0, 0)
    if min(pair.lr.shape[:2]) < _LEAST_TILE + 2 * REACH:
        return Match(pair.name, "flat", None, (0, 0), nothing, nothing)
    lr, shrunk = map(detail, _middles(pair, scale))
    correlation, shift = _best_shift(lr, shrunk)
    # Noise is detail too, so it takes some in the HR, or much in the LR, to call a pair wrong.
    detailed = shrunk.std() > 2 * _LEAST_DETAIL or lr.std() > 8 * _LEAST_DETAIL
    if correlation < _LEAST_CORRELATION and detailed:
        return Match(pair.name, "mismatch", correlation, (0, 0), nothing, nothing)
    flat = correlation < _LEAST_CORRELATION or shrunk.std() < _LEAST_DETAIL
    down, across = (0 if flat else round(each * scale) for each in shift)

    first, last = zip(
        *(
            (REACH + max(-(-moved // scale), 0), length - REACH + min(moved // scale, 0))
            for moved, length in zip((down, across), pair.lr.shape, strict=False)
        ),
        strict=True,
    )
    side = min(_TILE, last[0] - first[0], last[1] - first[1])
    if side < _LEAST_TILE:
        return Match(pair.name, "flat", correlation, (0, 0), nothing, nothing)
    places = corners((first[0], first[1]), (last[0], last[1]), side, 12 * most_tiles)
    tiles = cut(pair.lr, places, side)
    chosen = telling(tiles, most_tiles)
    in_hr = [
        ((y - REACH) * scale - down, (x - REACH) * scale - across) for y, x in map(places.__getitem__, chosen)
    ]
    hr = cut(pair.hr, in_hr, (side - 1) * scale + kernel_side(scale))
    return Match(pair.name, "flat" if flat else "matches", correlation, (down, across), tiles[chosen], hr)


def _middles(pair: ImagePair, scale: int) -> tuple[Tensor, Tensor]:
    """Of LR, and of HR's block means."""
    most = min(_MOST_COMPARED, 2 * _MOST_COMPARED // scale)
    top, left = (max(side - most, 0) // 2 for side in pair.lr.shape[:2])
    hr = pair.hr[top * scale : (top + most) * scale, left * scale : (left + most) * scale]
    return grey(pair.lr[top : top + most, left : left + most]), F.avg_pool2d(grey(hr)[None], scale)[0]


def _best_shift(lr: Tensor, shrunk: Tensor) -> tuple[float, tuple[float, float]]:
    """The highest correlation of their overlap, and how far LR's scene lies down and across there."""
    most = min(MOST_SHIFT, min(lr.shape) // 4)
    size = [side + most for side in lr.shape]

    def overlap(a: Tensor, b: Tensor) -> Tensor:
        sums = torch.fft.irfft2(
            torch.fft.rfft2(a.double(), size) * torch.fft.rfft2(b.double(), size).conj(), size
        )
        return sums.roll((most, most), (0, 1))[: 2 * most + 1, : 2 * most + 1]

    ones = torch.ones_like(lr)
    energies = overlap(lr.square(), ones) * overlap(ones, shrunk.square())
    scores = overlap(lr, shrunk) / energies.clamp(min=1e-6).sqrt()
    # Bricks and stripes match at many shifts, of which the shortest is meant.
    ramp = torch.arange(-most, most + 1)
    row, column = divmod(
        int((scores - 0.002 * ramp.double().hypot(ramp[:, None].double())).argmax()), len(ramp)
    )

    def summit(line: Tensor, place: int) -> float:
        if not 0 < place < len(line) - 1:
            return place - most
        before, at, after = line[place - 1 : place + 2].tolist()
        return place - most + max(-0.5, min(0.5, (after - before) / max(2 * (2 * at - before - after), 1e-9)))

    return min(float(scores[row, column]), 1), (summit(scores[:, column], row), summit(scores[row], column))
