"""Means over a batch that is split between ranks, for the losses that couple its samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Only our own trainer sets it. Elsewhere, a loss must not wait for ranks that may never call it.
_split = ContextVar("split", default=False)


@contextmanager
def batch_is_split(split: bool) -> Iterator[None]:
    token = _split.set(split)
    try:
        yield
    finally:
        _split.reset(token)


def over_whole_batch(mean: Tensor) -> Tensor:
    """From each rank's mean over its equal slice."""
    return _MeanOverRanks.apply(mean) if _split.get() else mean


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / dist.get_world_size()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every rank's loss depends on this rank's values.
        return _MeanOverRanks.apply(grad)
