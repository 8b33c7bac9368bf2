"""Batches of random crops, gathered from images that are decoded once and kept as integers."""

import logging
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cycletrain.data.augment import Variant
from cycletrain.data.draws import draw
from cycletrain.errors import Refusal
from cycletrain.images.pixels import CHANNELS, Color, Pixels, standard_layout, to_tensor

logger = logging.getLogger(__name__)


class PatchSampler:
    """Every crop of every variant is equally likely, so a large image is seen more often than a small one.

    A batch has a tensor for each side that the variants have, LR before HR. HR crops are wider by `margin` LR
    pixels all round, and repeat the image's edge where they pass it. Samplers of one seed draw independently
    if their `stream`s differ.
    """

    def __init__(
        self,
        variants: Iterable[Variant],
        *,
        scale: int,
        color: Color,
        patch_size: int,
        batch_size: int,
        flip: bool,
        seed: int,
        device: torch.device,
        invert: bool = False,
        margin: int = 0,
        stream: int = 0,
    ) -> None:
        self._patch_size, self._seed = patch_size, seed + (stream << 32)
        self._flip, self._invert = flip, invert
        pool = _Pool(color)
        # One row per view of an image: where each side lies in the pool, then its crops across and in all.
        views: list[tuple[int, ...]] = []
        for variant in variants:
            given = {_Side(1, 0): variant.lr, _Side(scale, margin * scale): variant.hr}
            images = {side: image for side, image in given.items() if image is not None}
            self._sides = list(images)
            first = self._sides[0]
            down, across = (size // first.unit - patch_size + 1 for size in images[first].shape[:2])
            if min(down, across) < 1:
                continue
            layouts = [pool.add(image) for image in images.values()]
            views.append((*chain(*layouts), across, down * across))
            if variant.turn:
                layouts = [layout.transposed() for layout in layouts]
                if variant.turned_lr is not None:
                    layouts[0] = pool.add(variant.turned_lr)
                views.append((*chain(*layouts), down, down * across))
        if not views:
            raise Refusal(f"No zoomed image holds a patch of {patch_size} LR pixels. Add 1 to data.zooms.")

        pixels = pool.join()
        self._device = device
        resident = _fits(pixels, device)
        self._pixels = pixels.to(device) if resident else pixels
        self._views = torch.tensor(views, device=self._pixels.device)
        self._ends = self._views[:, -1].cumsum(0)
        self._crops = sum(view[-1] for view in views)
        self._places = torch.arange(batch_size, device=self._pixels.device)
        self._step = torch.zeros((), dtype=torch.int64, device=self._pixels.device)
        self._staged = None if resident else self._sample()

    def seek(self, step: int) -> None:
        """Stand at the batch that follows `step` finished ones. This is all that needs the host."""
        self._step.fill_(step)
        if self._staged is not None:
            for staged, images in zip(self._staged, self._sample(), strict=True):
                staged.copy_(images)

    def current(self) -> list[Tensor]:
        """By the same operations on the same tensors at every step, so that a graph can hold them."""
        return self._sample() if self._staged is None else self._staged

    def batch(self, step: int) -> list[Tensor]:
        self.seek(step)
        return self.current()

    def _sample(self) -> list[Tensor]:
        bits = draw(self._seed, self._step, self._places)
        crop = (bits >> 2) % self._crops
        index = torch.searchsorted(self._ends, crop, right=True)
        view = self._views[index]
        # Counted back from the view's last crop, which saves looking up its first.
        within, across = self._ends[index] - 1 - crop, view[:, -2]
        corner = torch.stack([within // across, within % across], dim=1)
        flips = (torch.stack([bits, bits >> 1], dim=1) & int(self._flip)).bool()
        layouts = view[:, :-2].chunk(len(self._sides), dim=1)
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


class _Layout(NamedTuple):
    start: int
    row_stride: int
    column_stride: int
    height: int
    width: int

    def transposed(self) -> "_Layout":
        return _Layout(self.start, self.column_stride, self.row_stride, self.width, self.height)


class _Pool:
    """The pixels of many images, end to end. Luma takes 16 bits, because Y is not rounded to 8."""

    def __init__(self, color: Color) -> None:
        self._color = color
        self._pieces: list[Pixels] = []
        self._length = 0

    def add(self, pixels: Pixels) -> _Layout:
        if self._color == "luma":
            pixels = (to_tensor(pixels, "luma")[0, 0, :, :, None] * 65535).round().numpy().astype(np.uint16)
        layout = _Layout(self._length, pixels.shape[1], 1, pixels.shape[0], pixels.shape[1])
        self._pieces.append(pixels)
        self._length += pixels.shape[0] * pixels.shape[1]
        return layout

    def join(self) -> Tensor:
        """Pixels x channels. 16-bit values come as int16 with the same bits: torch cannot index uint16."""
        deep = any(piece.dtype == np.uint16 for piece in self._pieces)
        joined = np.empty((self._length, CHANNELS[self._color]), np.uint16 if deep else np.uint8)
        end = self._length
        while self._pieces:
            piece = self._pieces.pop()
            start = end - piece.shape[0] * piece.shape[1]
            joined[start:end] = piece.reshape(end - start, -1)
            if deep and piece.dtype == np.uint8:
                joined[start:end] *= 257
            end = start
        return torch.from_numpy(joined.view(np.int16) if deep else joined)


def _fits(pixels: Tensor, device: torch.device) -> bool:
    """Whether the images take at most half of the device's free memory, leaving the rest for training."""
    if device.type != "cuda" or pixels.nbytes <= torch.cuda.mem_get_info(device)[0] // 2:
        return True
    logger.warning(
        "The images (%.1f GB) do not fit on the GPU, so each batch is copied to it.", pixels.nbytes / 1e9
    )
    return False
