"""Learning rates for a CUDA graph, which would freeze a float."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cycletrain.engine.fast.declining import Declined
from cycletrain.engine.internals import can_skip_on_device


class Rates:
    """The graphs read a tensor for each parameter group, which follows whatever sets the group's `lr`."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers = optimizers
        self._tensors: dict[tuple[str, int], Tensor] = {}

    def follow(self) -> None:
        for key, group in self._groups().items():
            if key not in self._tensors:
                self._tensors[key] = torch.zeros((), device=group["params"][0].device)
            self._tensors[key].fill_(group["lr"])

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Fused Adam computes the same, but refuses a capture unless `capturable`, and then warns."""
        self.follow()
        groups = self._groups()
        own = {
            key: {name: group[name] for name in group.keys() & {"lr", "capturable"}}
            for key, group in groups.items()
        }
        for key, group in groups.items():
            group.update(dict.fromkeys(own[key], True), lr=self._tensors[key])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")
                yield
        finally:
            for key, group in groups.items():
                group.update(own[key])

    def _groups(self) -> dict[tuple[str, int], dict[str, Any]]:
        return {
            (owner, place): group
            for owner, optimizer in self._optimizers.items()
            for place, group in enumerate(optimizer.param_groups)
            if group["params"]
        }


def require_fused(optimizers: Mapping[str, Optimizer]) -> None:
    for owner, optimizer in optimizers.items():
        if not can_skip_on_device(optimizer):
            raise Declined(
                f"the {owner}'s optimiser ({type(optimizer).__name__}) is not fused",
                "Adam, AdamW and SGD are with fused=True, and so is our Muon.",
            )
