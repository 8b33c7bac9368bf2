"""Batches of random crops, gathered from images that are decoded once and kept as integers."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from cycletrain.data.draws import draw
from cycletrain.data.pool import Pool
from cycletrain.errors import Refusal
from cycletrain.images.pixels import standard_layout

logger = logging.getLogger(__name__)

Flip: TypeAlias = Literal["horizontal", True, False]
"""True flips both ways."""


class PatchSampler:
    """Every crop of every variant is equally likely, so a large image is seen more often than a small one.

    A batch has a tensor for each side that the variants have, LR before HR. HR crops are wider by `margin` LR
    pixels all round, and repeat the image's edge where they pass it. Samplers of one seed draw independently
    if their `stream`s differ. A rank's batch is the slice of the whole that starts at `first_place`.
    """

    def __init__(
        self,
        pool: Pool,
        *,
        scale: int,
        patch_size: int,
        batch_size: int,
        flip: Flip,
        seed: int,
        device: torch.device,
        invert: bool = False,
        margin: int = 0,
        stream: int = 0,
        first_place: int = 0,
    ) -> None:
        self._patch_size, self._seed = patch_size, seed + (stream << 32)
        self._flip, self._invert = flip, invert
        # One row per view of an image: where each side lies in the pool, then its crops across and in all.
        views: list[tuple[int, ...]] = []
        for entry in pool.entries:
            given = (_Side(1, 0), entry.lr), (_Side(scale, margin * scale), entry.hr)
            self._sides = [side for side, layout in given if layout]
            layouts = [layout for _, layout in given if layout]
            unit = self._sides[0].unit
            down, across = (size // unit - patch_size + 1 for size in (layouts[0].height, layouts[0].width))
            if min(down, across) < 1:
                continue
            views.append((*chain(*layouts), across, down * across))
            if entry.turn:
                layouts = [layout.transposed() for layout in layouts]
                views.append((*(entry.turned_lr or layouts[0]), *chain(*layouts[1:]), down, down * across))
        if not views:
            raise Refusal(f"No zoomed image holds a patch of {patch_size} LR pixels. Add 1 to data.zooms.")

        pixels = pool.pixels
        self._device = device
        resident = _fits(pixels, device)
        self._pixels = pixels.to(device) if resident else pixels
        self._read_ahead = pool.read_ahead if self._pixels.is_cpu else None
        self._views = torch.tensor(views, device=self._pixels.device)
        self._ends = self._views[:, -1].cumsum(0)
        self._crops = sum(view[-1] for view in views)
        self._places = torch.arange(first_place, first_place + batch_size, device=self._pixels.device)
        self._step = torch.zeros((), dtype=torch.int64, device=self._pixels.device)
        self._staged = None if resident else self._sample()

    def seek(self, step: int) -> None:
        """Stand at the batch that follows `step` finished ones. This is all that needs the host."""
        self._step.fill_(step)
        if self._staged is not None:
            for staged, images in zip(self._staged, self._sample(), strict=True):
                staged.copy_(images)
        if self._read_ahead:
            for first, last in self._spans(self._step + 1):
                self._read_ahead(first, last)

    def current(self) -> list[Tensor]:
        """By the same operations on the same tensors at every step, so that a graph can hold them."""
        return self._sample() if self._staged is None else self._staged

    def batch(self, step: int) -> list[Tensor]:
        self.seek(step)
        return self.current()

    def _choose(self, step: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """Each crop's random bits, its corner in LR pixels, and its image's layout on each side."""
        bits = draw(self._seed, step, self._places)
        crop = (bits >> 2) % self._crops
        index = torch.searchsorted(self._ends, crop, right=True)
        view = self._views[index]
        # Counted back from the view's last crop, which saves looking up its first.
        within, across = self._ends[index] - 1 - crop, view[:, -2]
        corner = torch.stack([within // across, within % across], dim=1)
        return bits, corner, view[:, :-2].chunk(len(self._sides), dim=1)

    def _spans(self, step: Tensor) -> Iterator[list[int]]:
        """The first and the last pixel in the pool of each of that step's crops."""
        _, corner, layouts = self._choose(step)
        for side, layout in zip(self._sides, layouts, strict=True):
            edges = torch.tensor([-side.margin, self._patch_size * side.unit + side.margin - 1])
            offsets = (corner[..., None] * side.unit + edges).clamp(min=0).minimum(layout[:, 3:, None] - 1)
            yield from (layout[:, :1] + (offsets * layout[:, 1:3, None]).sum(1)).tolist()

    def _sample(self) -> list[Tensor]:
        bits, corner, layouts = self._choose(self._step)
        down, across = bits & int(self._flip is True), (bits >> 1) & int(bool(self._flip))
        flips = torch.stack([down, across], dim=1).bool()
        batch = [self._gather(*each, corner, flips) for each in zip(self._sides, layouts, strict=True)]
        if not self._invert:
            return batch
        negative = (bits >> 62).bool().to(self._device)[:, None, None, None]
        return [standard_layout(torch.where(negative, 1 - images, images)) for images in batch]

    def _gather(self, side: "_Side", layout: Tensor, corner: Tensor, flips: Tensor) -> Tensor:
        size = self._patch_size * side.unit
        ramp = torch.arange(-side.margin, size + side.margin, device=corner.device)
        offsets = corner[..., None] * side.unit + torch.where(flips[..., None], size - 1 - ramp, ramp)
        if side.margin:
            offsets = offsets.clamp(min=0).minimum(layout[:, 3:, None] - 1)
        rows, columns = (offsets * layout[:, 1:3, None]).unbind(1)
        index = (layout[:, :1] + rows)[:, :, None] + columns[:, None, :]
        crops = self._pixels.index_select(0, index.flatten()).to(self._device)
        crops = standard_layout(crops.view(*index.shape, -1).permute(0, 3, 1, 2))
        if crops.dtype == torch.uint8:
            return crops / 255
        return (crops.int() & 0xFFFF) / 65535


class _Side(NamedTuple):
    unit: int
    """Its pixels per LR pixel."""
    margin: int


def _fits(pixels: Tensor, device: torch.device) -> bool:
    """Whether the images take at most half of the device's free memory, leaving the rest for training."""
    if device.type != "cuda" or pixels.nbytes <= torch.cuda.mem_get_info(device)[0] // 2:
        return True
    logger.warning(
        "The images (%.1f GB) do not fit on the GPU, so each batch is copied to it.", pixels.nbytes / 1e9
    )
    return False
