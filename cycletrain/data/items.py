"""Batches from a user's own map-style Dataset."""

import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader, Dataset, default_collate

from cycletrain.data.draws import draw
from cycletrain.errors import Refusal, first_line


class StepDataset(Dataset[Any]):
    """A user's Dataset, seen as one batch for each step.

    Every item comes once in each pass, in an order that the seed decides. An item's own random numbers depend
    on the seed, the step and its place, so they are the same in any worker and in a resumed run.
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
    ) -> None:
        self._dataset, self._indices, self._finish = dataset, indices, finish
        self._seed, self._batch_size, self._places = seed, batch_size, places

    def __getitem__(self, step: int) -> Any:
        """A refusal is returned, because a DataLoader would bury its message in a traceback."""
        seeds, items = draw(self._seed, step, torch.tensor(self._places)).tolist(), []
        try:
            for place, seed in zip(self._places, seeds, strict=True):
                number, position = divmod(step * self._batch_size + place, len(self._indices))
                index = self._indices[_shuffled(self._seed, number, len(self._indices))[position]]
                items.append(load_item(self._dataset, index, seed % 2**32))
            return self._finish(collate(items))
        except Refusal as refusal:
            return refusal


@lru_cache(2)
def _shuffled(seed: int, number: int, length: int) -> Any:
    return np.random.default_rng([seed, number]).permutation(length)


class ItemBatches:
    """Loads a `StepDataset` through a DataLoader, into tensors on the device that keep their addresses."""

    def __init__(self, batches: StepDataset, workers: int, device: torch.device) -> None:
        self._batches, self._workers, self._device = batches, workers, device
        self._loaded: dict[int, Any] = {}
        self._leaves: list[Any] = []
        self._layout: Any = None
        self.steady = True

    def loading(self, steps: range) -> Iterator[int]:
        # With a generator of its own, it takes no seed from the run's.
        loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=steps,
            num_workers=self._workers,
            collate_fn=_as_it_is,
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),
        )
        for step, batch in zip(steps, loader, strict=True):
            self._loaded = {step: batch}
            yield step

    def seek(self, step: int) -> None:
        if step not in self._loaded:  # The check of a fast step tries it on a later batch.
            self._loaded[step] = self._batches[step]
        if isinstance(batch := self._loaded[step], Refusal):
            raise batch
        leaves, layout = tree_flatten(batch)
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


def _as_it_is(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_trainer(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the workers too. The trainer needs them until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":

        def exit_when_the_trainer_asks() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=exit_when_the_trainer_asks, daemon=True).start()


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
