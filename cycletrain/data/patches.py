"""Batches of random crops, gathered from images that are decoded once and kept as integers."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cycletrain.data.augment import Variant
from cycletrain.data.draws import draw
from cycletrain.errors import Refusal
from cycletrain.images.pixels import CHANNELS, Color, Pixels, standard_layout, to_tensor

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    """A batch: N x C x H x W values from 0 to 1."""

    lr: Tensor
    hr: Tensor


class PatchSampler:
    """Every crop of every variant is equally likely, so a large image is seen more often than a small one."""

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
    ) -> None:
        self._scale, self._patch_size, self._seed = scale, patch_size, seed
        self._flip, self._invert = flip, invert
        pool = _Pool(color)
        # One row per view of an image: where its LR and its HR lie in the pool, and its number of crops.
        views: list[tuple[int, ...]] = []
        for variant in variants:
            down, across = (side - patch_size + 1 for side in variant.pair.lr.shape[:2])
            if min(down, across) < 1:
                continue
            hr = pool.add(variant.pair.hr)
            views.append((*pool.add(variant.pair.lr), *hr, across, down * across))
            if variant.turned_lr is not None:
                views.append((*pool.add(variant.turned_lr), *hr.transposed(), down, down * across))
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

    def current(self) -> Pair:
        """By the same operations on the same tensors at every step, so that a graph can hold them."""
        return self._sample() if self._staged is None else self._staged

    def batch(self, step: int) -> Pair:
        self.seek(step)
        return self.current()

    def _sample(self) -> Pair:
        bits = draw(self._seed, self._step, self._places)
        crop = (bits >> 2) % self._crops
        index = torch.searchsorted(self._ends, crop, right=True)
        view = self._views[index]
        # Counted back from the view's last crop, which saves looking up its first.
        within, across = self._ends[index] - 1 - crop, view[:, 6]
        corner = torch.stack([within // across, within % across], dim=1)
        flips = (torch.stack([bits, bits >> 1], dim=1) & int(self._flip)).bool()
        lr = self._gather(view[:, 0:3], corner, flips, self._patch_size)
        hr = self._gather(view[:, 3:6], corner * self._scale, flips, self._patch_size * self._scale)
        if not self._invert:
            return Pair(lr, hr)
        negative = (bits >> 62).bool().to(self._device)[:, None, None, None]
        return Pair(*(standard_layout(torch.where(negative, 1 - images, images)) for images in (lr, hr)))

    def _gather(self, layout: Tensor, corner: Tensor, flips: Tensor, size: int) -> Tensor:
        ramp = torch.arange(size, device=corner.device)
        offsets = corner[..., None] + torch.where(flips[..., None], size - 1 - ramp, ramp)
        rows, columns = (offsets * layout[:, 1:, None]).unbind(1)
        index = (layout[:, :1] + rows)[:, :, None] + columns[:, None, :]
        crops = self._pixels.index_select(0, index.flatten()).to(self._device)
        crops = standard_layout(crops.view(*index.shape, -1).permute(0, 3, 1, 2))
        if crops.dtype == torch.uint8:
            return crops / 255
        return (crops.int() & 0xFFFF) / 65535


class _Layout(NamedTuple):
    start: int
    row_stride: int
    column_stride: int

    def transposed(self) -> "_Layout":
        return _Layout(self.start, self.column_stride, self.row_stride)


class _Pool:
    """The pixels of many images, end to end. Luma takes 16 bits, because Y is not rounded to 8."""

    def __init__(self, color: Color) -> None:
        self._color = color
        self._pieces: list[Pixels] = []
        self._length = 0

    def add(self, pixels: Pixels) -> _Layout:
        if self._color == "luma":
            pixels = (to_tensor(pixels, "luma")[0, 0, :, :, None] * 65535).round().numpy().astype(np.uint16)
        layout = _Layout(self._length, pixels.shape[1], 1)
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
