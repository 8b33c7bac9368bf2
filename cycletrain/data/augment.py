"""The zoomed and turned versions of a training pair. Flips need no copy, and happen when sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cycletrain.data.folders import bicubic_pair
from cycletrain.images.pixels import ImagePair, Pixels
from cycletrain.images.resize import bicubic_down, zoom

_SMALL_SET_ZOOMS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
_SMALL_SET_PIXELS = 50_000_000


@dataclass(frozen=True)
class Variant:
    pair: ImagePair
    turned_lr: Pixels | None
    """The LR of the transposed HR, if patches are to be transposed too."""


def automatic_zooms(pairs: Sequence[ImagePair]) -> tuple[float, ...]:
    """Zooms take 3.55 times the memory, and are worth it only where images are few."""
    pixels = sum(pair.hr.shape[0] * pair.hr.shape[1] for pair in pairs)
    return _SMALL_SET_ZOOMS if pixels <= _SMALL_SET_PIXELS else (1.0,)


def bicubic_variants(
    pairs: Sequence[ImagePair], scale: int, zooms: Sequence[float], turn: bool
) -> Iterator[Variant]:
    """HR is zoomed and turned before it is degraded: resizing rounds after each axis, so order matters."""
    for original in pairs:
        for factor in zooms:
            pair = original if factor == 1 else bicubic_pair(original.name, zoom(original.hr, factor), scale)
            if pair.hr.size:
                yield Variant(pair, bicubic_down(pair.hr.swapaxes(0, 1), scale) if turn else None)


def supplied_variants(pairs: Sequence[ImagePair], turn: bool) -> Iterator[Variant]:
    for pair in pairs:
        yield Variant(pair, pair.lr.swapaxes(0, 1) if turn else None)
