"""A whole step as one CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from cycletrain.engine.internals import can_skip_on_device
from cycletrain.engine.trial import Declined

Step = Callable[[], None]


class CudaGraphs:
    """Records steps that never run at the same time and keep no results, so that they can share memory."""

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        """Record `step`, and return what replays it. The step also runs once, which the caller must undo."""
        self._stream.wait_stream(torch.cuda.current_stream())
        # Libraries set up their workspaces per stream. A wait is also far safer to meet here than in the
        # capture, whose failure can leave the random generator unusable.
        try:
            with torch.cuda.stream(self._stream), _refusing_waits():
                step()
        finally:
            torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream):
            step()
        return graph.replay


def put_rates_on_device(optimizers: dict[str, Optimizer], device: torch.device) -> None:
    """A graph would freeze a float, so each rate becomes a tensor, which the schedule then writes into."""
    for owner, optimizer in optimizers.items():
        if not can_skip_on_device(optimizer):
            raise Declined(f"the {owner}'s optimiser ({type(optimizer).__name__}) is not fused")
    for optimizer in optimizers.values():
        for group in optimizer.param_groups:
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)


@contextmanager
def capturable(optimizers: dict[str, Optimizer]) -> Iterator[None]:
    """Fused Adam works the same either way, but refuses a capture without the flag, and warns with it."""
    groups = [group for each in optimizers.values() for group in each.param_groups if "capturable" in group]
    flags = [group["capturable"] for group in groups]
    for group in groups:
        group["capturable"] = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            yield
    finally:
        for group, flag in zip(groups, flags, strict=True):
            group["capturable"] = flag


@contextmanager
def _refusing_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
