"""The pixels of many images, end to end, so that a batch of crops is one gather."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycletrain.data.augment import Variant
from cycletrain.images.arrays import Pixels, peak
from cycletrain.images.pixels import CHANNELS, LUMA_WEIGHTS, Color


class Layout(NamedTuple):
    start: int
    row_stride: int
    column_stride: int
    height: int
    width: int

    def transposed(self) -> "Layout":
        return Layout(self.start, self.column_stride, self.row_stride, self.width, self.height)


class Entry(NamedTuple):
    """Where a variant's images lie."""

    lr: Layout | None
    hr: Layout | None
    turned_lr: Layout | None
    turn: bool


class Pool(NamedTuple):
    pixels: Tensor
    """Pixels x channels. 16-bit values come as int16 with the same bits: torch cannot index uint16."""
    entries: list[Entry]
    read_ahead: Callable[[int, int], None] | None = None
    """For pixels on disk: starts to fetch those from a first to a last, and does not wait."""

    @classmethod
    def of(cls, pixels: NDArray[Any], entries: list[Entry]) -> "Pool":
        with warnings.catch_warnings(action="ignore"):  # That a mapped file is read-only. We only read.
            return cls(
                torch.from_numpy(pixels.view(np.int16) if pixels.dtype == np.uint16 else pixels), entries
            )


def pool_in_memory(variants: Iterable[Variant], color: Color) -> Pool:
    pieces: list[Pixels] = []
    entries = lay_out((in_colour(variant, color) for variant in variants), pieces.append)
    dtype = np.result_type(np.uint8, *{piece.dtype for piece in pieces})
    end = sum(piece.shape[0] * piece.shape[1] for piece in pieces)
    joined = np.empty((end, CHANNELS[color]), dtype)
    while pieces:  # Each is freed as it is copied.
        rows = as_rows(pieces.pop(), dtype, color)
        joined[end - len(rows) : end] = rows
        end -= len(rows)
    return Pool.of(joined, entries)


def in_colour(variant: Variant, color: Color) -> Variant:
    """Luma takes 16 bits, because Y is not rounded to 8."""

    def luma(pixels: Pixels | None) -> Pixels | None:
        if pixels is None or color != "luma":
            return pixels
        # As `to_tensor(pixels, "luma")`, bit for bit, in half the time.
        planes = np.broadcast_to(pixels, (*pixels.shape[:2], 3)).transpose(2, 0, 1)
        values = np.full(pixels.shape[:2], 16, np.float32)
        for weight, plane in zip(LUMA_WEIGHTS, planes, strict=True):
            values += np.float32(weight) * (plane / np.float32(peak(pixels)))
        return (values / np.float32(255) * np.float32(65535)).round().astype(np.uint16)[..., None]

    return replace(variant, lr=luma(variant.lr), hr=luma(variant.hr), turned_lr=luma(variant.turned_lr))


def lay_out(variants: Iterable[Variant], keep: Callable[[Pixels], object], length: int = 0) -> list[Entry]:
    """Hands each image to `keep`, which must put it after the one before, or after `length` pixels."""

    def add(pixels: Pixels | None) -> Layout | None:
        nonlocal length
        if pixels is None:
            return None
        keep(pixels)
        height, width = pixels.shape[:2]
        start, length = length, length + height * width
        return Layout(start, width, 1, height, width)

    return [Entry(add(each.lr), add(each.hr), add(each.turned_lr), each.turn) for each in variants]


def as_rows(pixels: Pixels, dtype: np.dtype[Any], color: Color) -> NDArray[Any]:
    rows = pixels.reshape(-1, pixels.shape[2])
    rows = rows if rows.dtype == dtype else rows.astype(dtype) * 257
    return np.broadcast_to(rows, (len(rows), CHANNELS[color]))
