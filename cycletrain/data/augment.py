"""The zoomed and turned versions of a training image. Flips need no copy, and happen when sampling."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.data.draws import Draws
from cycletrain.data.source import bicubic_pair
from cycletrain.images.arrays import ImagePair, Pixels, crop_to_multiple
from cycletrain.images.pixels import standard_layout
from cycletrain.images.resize import bicubic_down, round_like

_SMALL_SET_ZOOMS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
_SMALL_SET_PIXELS = 50_000_000


@dataclass(frozen=True)
class Variant:
    """A pair, or an image that has no partner."""

    lr: Pixels | None
    hr: Pixels | None
    turn: bool
    """Whether patches are to be transposed too."""
    turned_lr: Pixels | None = None
    """The LR of the transposed HR, where that is not the transposed LR."""


def automatic_zooms(pixels: int) -> tuple[float, ...]:
    """Zooms take 3.55 times the memory, and are worth it only where images are few."""
    return _SMALL_SET_ZOOMS if pixels <= _SMALL_SET_PIXELS else (1.0,)


def zoom(pixels: Pixels, factor: float) -> Pixels:
    """A smaller HR image for augmentation, where any good antialiased resizer will do."""
    if factor == 1:
        return pixels
    size = [max(1, int(side * factor)) for side in pixels.shape[:2]]
    image = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]
    zoomed = F.interpolate(image, size, mode="bicubic", antialias=True)
    return round_like(pixels, zoomed[0].permute(1, 2, 0).numpy())


def randomly_turned(patches: Tensor, draws: Draws) -> Tensor:
    """Flip and transpose each patch at random, which gives one of eight ways. Oblong ones are only flipped.

    The same `draws` turn the LR and the HR of a pair alike.
    """
    down, across, diagonal = (draws.uniform("turn", 3, 1, 1, 1) < 0.5).unbind(1)
    patches = torch.where(down, patches.flip(2), patches)
    patches = torch.where(across, patches.flip(3), patches)
    if patches.shape[2] == patches.shape[3]:
        patches = torch.where(diagonal, patches.mT, patches)
    return standard_layout(patches)


def bicubic_variants(
    pairs: Sequence[ImagePair], scale: int, zooms: Sequence[float], turn: bool
) -> Iterator[Variant]:
    """HR is zoomed and turned before it is degraded: resizing rounds after each axis, so order matters."""
    for original in pairs:
        for factor in zooms:
            pair = original if factor == 1 else bicubic_pair(original.name, zoom(original.hr, factor), scale)
            if pair.hr.size:
                turned_lr = bicubic_down(pair.hr.swapaxes(0, 1), scale) if turn else None
                yield Variant(pair.lr, pair.hr, turn, turned_lr)


def supplied_variants(pairs: Sequence[ImagePair], turn: bool) -> Iterator[Variant]:
    return (Variant(pair.lr, pair.hr, turn) for pair in pairs)


def hr_variants(
    images: Iterable[Pixels], scale: int, zooms: Sequence[float], turn: bool
) -> Iterator[Variant]:
    """For HR that is degraded patch by patch."""
    for image in images:
        for factor in zooms:
            yield Variant(None, crop_to_multiple(zoom(image, factor), scale), turn)
