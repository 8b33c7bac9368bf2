"""`data.dataset` and `data.val_dataset`: a user's own Datasets, in place of folders."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from cycletrain.config.keys import Config
from cycletrain.config.settings import Settings
from cycletrain.config.targets import build
from cycletrain.data.batches import Pair
from cycletrain.data.items import collate, load_item
from cycletrain.engine.internals import tree_map_only
from cycletrain.errors import Refusal
from cycletrain.images.arrays import ImagePair
from cycletrain.images.pixels import CHANNELS, luma, to_pixels

# Overshoot from a bicubic resize is no mistake. Values from -1 to 1, or to 255, are.
_LOWEST, _HIGHEST = -0.5, 2.0


def build_dataset(node: Config, key: str) -> Any:
    dataset = build(node, key)
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, name) for name in ("__len__", "__getitem__")
    ):
        raise Refusal(f"{key} must have __len__ and __getitem__, so that a run can resume at any step.")
    if not len(dataset):
        raise Refusal(f"{key} ({node['_target_']}) is empty.")
    return dataset


def is_pair(item: Any, dimensions: int = 3) -> bool:
    """Of images. Anything else is for the user's recipe to make sense of."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    return all(
        isinstance(each, Tensor) and each.dim() == dimensions and each.shape[-3] in (1, 3) for each in item
    )


def as_batch(settings: Settings, key: str, batch: Any) -> Any:
    """Pairs of images are checked, and get the run's colour."""
    if not is_pair(batch, 4):
        return batch
    for images in batch:
        if not images.is_floating_point() or images.min() < _LOWEST or images.max() > _HIGHEST:
            raise Refusal(
                f"{key} gives {images.dtype} values from {float(images.min()):.3g} to "
                f"{float(images.max()):.3g}, but images must be floats from 0 to 1."
            )
    lr, hr = (images.float() for images in batch)
    if hr.shape[-2:] != tuple(side * settings.scale for side in lr.shape[-2:]):
        sizes = " and ".join(f"{each.shape[-1]}x{each.shape[-2]}" for each in (lr, hr))
        raise Refusal(f"{key} gives pairs of {sizes} pixels, but scale is {settings.scale}.")
    convert = luma if settings.color == "luma" else lambda grey: grey.repeat(1, 3, 1, 1)
    return Pair(*(each if each.shape[1] == CHANNELS[settings.color] else convert(each) for each in (lr, hr)))


def validation_pairs(settings: Settings, key: str, dataset: Any, indices: Sequence[int]) -> list[ImagePair]:
    """As 8-bit files would hold them, which is what the scoring protocol is defined on."""
    pairs = []
    for index in indices:
        batch = collate([load_item(dataset, index)])
        if not isinstance(as_batch(settings, key, batch), Pair):
            return []
        pairs.append(ImagePair(f"item {index}", *map(to_pixels, batch)))
    return pairs


def single_items(
    settings: Settings, key: str, dataset: Any, indices: Sequence[int], device: torch.device
) -> Iterator[Any]:
    for index in indices:
        batch = as_batch(settings, key, collate([load_item(dataset, index)]))
        yield tree_map_only(Tensor, partial(Tensor.to, device=device), batch)
