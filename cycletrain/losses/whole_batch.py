"""Means over a batch that is split between ranks, for the losses that couple its samples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

Average = Callable[[Tensor], Tensor]
"""Replaces values by their mean over the ranks."""

# Only our own trainer sets it. Elsewhere, a loss must not wait for ranks that may never call it.
_average: ContextVar[Average | None] = ContextVar("average", default=None)


@contextmanager
def batch_is_split(average: Average | None) -> Iterator[None]:
    token = _average.set(average)
    try:
        yield
    finally:
        _average.reset(token)


def over_whole_batch(mean: Tensor) -> Tensor:
    """From each rank's mean over its equal slice."""
    average = _average.get()
    return mean if average is None else _MeanOverRanks.apply(mean, average)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, average: Average) -> Tensor:
        ctx.average = average
        return average(values.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss depends on this rank's values.
        return _MeanOverRanks.apply(grad, ctx.average), None
