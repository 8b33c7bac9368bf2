"""Batches from a user's own map-style Dataset."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import default_collate

from cycletrain.data.draws import draw
from cycletrain.errors import Refusal, first_line


class ItemBatches:
    """Every item comes once in each pass, in an order that the seed decides.

    An item's own random numbers depend on the seed, the step and its place, so a resumed run sees the same.
    """

    def __init__(
        self,
        dataset: Any,
        indices: Sequence[int],
        finish: Callable[[Any], Any],
        *,
        seed: int,
        batch_size: int,
        places: range,
        device: torch.device,
    ) -> None:
        self._dataset, self._indices, self._finish = dataset, indices, finish
        self._seed, self._batch_size, self._places, self._device = seed, batch_size, places, device
        self._order, self._load = lru_cache(2)(self._shuffled), lru_cache(2)(self._collated)
        self._leaves: list[Any] = []
        self._layout: Any = None
        self.steady = True

    def seek(self, step: int) -> None:
        leaves, layout = self._load(step)
        alike = layout == self._layout and all(
            isinstance(new, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
            for old, new in zip(self._leaves, leaves, strict=True)
        )
        if alike:  # In place, because a graph reads these addresses.
            for old, new in zip(self._leaves, leaves, strict=True):
                old.detach().copy_(new)
            return
        self.steady = self._layout is None and all(isinstance(each, Tensor) for each in leaves)
        self._leaves = [
            each.to(self._device, copy=True) if isinstance(each, Tensor) else each for each in leaves
        ]
        self._layout = layout

    def current(self) -> Any:
        # Copies, because a step may change its batch in place, and be repeated for a measurement.
        return tree_unflatten(
            [each.clone() if isinstance(each, Tensor) else each for each in self._leaves], self._layout
        )

    def _shuffled(self, number: int) -> Any:
        return np.random.default_rng([self._seed, number]).permutation(len(self._indices))

    def _collated(self, step: int) -> tuple[list[Any], Any]:
        items = []
        for place, bits in zip(
            self._places, draw(self._seed, step, torch.tensor(self._places)).tolist(), strict=True
        ):
            number, position = divmod(step * self._batch_size + place, len(self._indices))
            items.append(load_item(self._dataset, self._indices[self._order(number)[position]], bits % 2**32))
        return tree_flatten(self._finish(collate(items)))


def collate(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise Refusal(f"The dataset's items do not stack into a batch: {first_line(error)}.") from error


def load_item(dataset: Any, index: int, seed: int = 0) -> Any:
    try:
        with _seeded(seed):
            return dataset[index]
    except Exception as error:
        raise Refusal(f"{type(dataset).__name__} fails on its item {index}: {error!r}") from error


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
