"""Optimisers in a fast step: rates that a CUDA graph can follow, and all else, which it freezes."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cycletrain.engine.fast.fallback import FallbackReason
from cycletrain.engine.fast.slots import Slot
from cycletrain.engine.internals import can_skip_on_device, has_step_hooks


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


def optimizer_slots(optimizers: Mapping[str, Optimizer]) -> Iterator[Slot]:
    """What the engine reads for a step: which weights learn and, for a CUDA graph, how they are stepped."""
    for owner, optimizer in optimizers.items():
        yield Slot(f"the set of weights that the {owner} trains", partial(_trained, optimizer), True)
        if optimizer.param_groups[0]["params"][0].is_cuda:
            stepped = list(optimizer.state)  # Not state that another variant of the step makes later.
            yield Slot(f"the {owner}'s optimiser", partial(_frozen_by_graph, optimizer, stepped), True)


def _trained(optimizer: Optimizer) -> list[int]:
    return [
        id(weight) for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad
    ]


def _frozen_by_graph(optimizer: Optimizer, stepped: list[Tensor]) -> object:
    settings = [
        {key: value for key, value in group.items() if key != "params" and not key.endswith("lr")}
        for group in optimizer.param_groups
    ]
    state = (value for weight in stepped for value in optimizer.state.get(weight, {}).values())
    return (
        settings,
        [value.data_ptr() for value in state if isinstance(value, Tensor)],
        has_step_hooks(optimizer),
    )


def require_fused(optimizers: Mapping[str, Optimizer]) -> None:
    for owner, optimizer in optimizers.items():
        if not can_skip_on_device(optimizer):
            raise FallbackReason(
                f"the {owner}'s optimiser ({type(optimizer).__name__}) is not fused",
                "Adam, AdamW and SGD are with fused=True, and so is our Muon.",
            )
        if has_step_hooks(optimizer) or not type(optimizer).step.__module__.startswith(
            ("torch.", "cycletrain.")
        ):
            raise FallbackReason(
                f"the {owner}'s optimiser runs Python of its own at each step",
                "Use a stock optimiser without step hooks.",
            )
