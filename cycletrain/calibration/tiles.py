"""Cutting photos of any size down to the few tiles that a calibration needs."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.images.arrays import Pixels
from cycletrain.images.pixels import as_grey, to_tensor


def grey(pixels: Pixels) -> Tensor:
    """H x W full-range levels, from 0 to 255."""
    return 255 * as_grey(to_tensor(pixels, "rgb"))[0, 0]


def local_mean(planes: Tensor, side: int) -> Tensor:
    flat = planes.reshape(-1, 1, *planes.shape[-2:])
    return F.avg_pool2d(flat, side, 1, side // 2, count_include_pad=False).view(planes.shape)


def detail(planes: Tensor) -> Tensor:
    """Without shading, and without most noise."""
    return local_mean(planes, 3) - local_mean(planes, 9)


def corners(first: tuple[int, int], last: tuple[int, int], side: int, most: int) -> list[tuple[int, int]]:
    """Of about `most` tiles or fewer, spread evenly between two corners."""
    room = [(end - start) // side for start, end in zip(first, last, strict=True)]
    thinning = max(1.0, (room[0] * room[1] / most) ** 0.5)
    rows, columns = (
        np.linspace(start, end - side, max(1, round(count / thinning))).round().astype(int).tolist()
        for start, end, count in zip(first, last, room, strict=True)
    )
    return [(top, left) for top in rows for left in columns]


def cut(pixels: Pixels, places: list[tuple[int, int]], side: int) -> Tensor:
    return torch.stack([grey(pixels[top : top + side, left : left + side]) for top, left in places])


def telling(tiles: Tensor, most: int) -> list[int]:
    """The places of the most detailed, which show the blur, and of a few of the flattest, for the noise."""
    order = detail(tiles).flatten(1).std(1).argsort(descending=True, stable=True).tolist()
    flat = max(most // 4, 1)
    return sorted(order if len(order) <= most else order[: most - flat] + order[-flat:])
