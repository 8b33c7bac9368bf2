"""One variant of a user's function, as a step on tensors that stay at the same addresses."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cycletrain.engine.fast.agreement import Outcome, Reading, flatten
from cycletrain.engine.fast.declining import Unfreezable, changes_itself
from cycletrain.engine.fast.footprint import Footprint
from cycletrain.engine.fast.guard import Guard
from cycletrain.engine.fast.rates import optimizer_slots
from cycletrain.engine.fast.subject import Change, Subject
from cycletrain.engine.fast.watcher import Watcher
from cycletrain.engine.internals import tree_flatten, tree_unflatten
from cycletrain.engine.managed import Managed


class FunctionStep(Subject):
    def __init__(self, function: Callable[..., Any], managed: Managed, device: torch.device) -> None:
        self._function, self.managed, self.device = function, managed, device
        self.footprint = Footprint()
        self.guard: Guard | None = None
        self.objection: Unfreezable | None = None
        self._halved = self._changed_before = False

    def watcher(self, *, stop: bool) -> Watcher:
        return Watcher({"step": self._function}, self.device, stop=stop)

    def learn(self, inputs: list[Any], layout: Any) -> Any:
        """Make a call for real, and note all that it reads and changes.

        If the call changes a Python value, `guard` stays None. It may only have filled a cache, so the next
        call is to be learned too.
        """
        args, kwargs = tree_unflatten(inputs, layout)
        watcher = self.watcher(stop=False)
        with self.footprint.watching(), watcher.watching():
            result = self._function(*args, **kwargs)
        outputs, self._result_layout = tree_flatten(result)
        self._layout, self._inputs, self._outputs = layout, _copies(inputs), _copies(outputs)
        self._latest = self._outputs
        given = [each for each in inputs if isinstance(each, Tensor)]
        if not watcher.changes:
            self.guard = Guard([*watcher.slots, *optimizer_slots(self.managed.optimizers)])
        changed_twice, self._changed_before = self._changed_before and watcher.changes, True
        if watcher.objection:
            self.objection = watcher.objection
        elif changed_twice:
            self.objection = changes_itself(watcher.changes[0][0].name)
        elif any(each.requires_grad or each.untyped_storage() in self.footprint.written for each in given):
            self.objection = Unfreezable(
                "it changes or differentiates an input", "Clone or detach that input."
            )
        elif any(each is not None and not isinstance(each, Tensor) for each in outputs):
            self.objection = Unfreezable(
                "it returns something other than tensors", "Call item() outside the step."
            )
        return tree_unflatten(
            [each.detach() if isinstance(each, Tensor) else each for each in outputs], self._result_layout
        )

    def take(self, inputs: list[Any]) -> None:
        _copy_into(self._inputs, inputs)

    def results(self) -> Any:
        """Copies, because the next step writes over its outputs."""
        return tree_unflatten(_copies(self._outputs), self._result_layout)

    def __call__(self) -> None:
        inputs = [_half(each) if self._halved else each for each in self._inputs]
        args, kwargs = tree_unflatten(inputs, self._layout)
        # Weights that autocast had cast for an earlier call would be frozen into a graph.
        torch.clear_autocast_cache()
        outputs, _ = tree_flatten(self._function(*args, **kwargs))
        if self._halved:
            self._latest = _copies(outputs)
        else:
            _copy_into(self._outputs, outputs)

    def modules(self) -> Mapping[str, nn.Module]:
        return {f"{type(each).__name__}#{place}": each for place, each in enumerate(self.footprint.modules)}

    def tensors(self) -> list[Tensor]:
        owned = [parameter for each in self.managed.parameters().values() for parameter in each]
        others = [
            parameter for each in self.footprint.modules for parameter in each.parameters(recurse=False)
        ]
        ends = [each for each in (*self._inputs, *self._outputs) if isinstance(each, Tensor)]
        return list(dict.fromkeys([*owned, *others, *self._buffers(), *ends]))

    def require_freezable(self, step: int) -> None:
        if self.objection:
            raise self.objection

    @contextmanager
    def keeping(self, step: int) -> Iterator[None]:
        yield

    @contextmanager
    def standing_at(self, step: int) -> Iterator[None]:
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            yield

    @contextmanager
    def halved(self) -> Iterator[None]:
        self._halved = True
        try:
            yield
        finally:
            self._halved, self._latest = False, self._outputs

    def readings(self, change: Change) -> Outcome:
        buffers = self._buffers()
        return {
            "what it returns": Reading(flatten(self._latest), 1e-5),
            "the buffers": change(each for each in buffers if each.is_floating_point()),
            "the counters": change(each for each in buffers if not each.is_floating_point()),
        }

    def _buffers(self) -> list[Tensor]:
        """Those of modules, and whatever else it changes in place that is no optimiser's or scaler's."""
        managed = self.managed
        buffers = [buffer for each in self.footprint.modules for buffer in each.buffers(recurse=False)]
        known = [
            *buffers,
            *managed.scale_state(),
            *(p for each in managed.parameters().values() for p in each),
        ]
        for optimizer in managed.optimizers.values():
            known += [
                each
                for state in optimizer.state.values()
                for each in state.values()
                if isinstance(each, Tensor)
            ]
        taken = {each.untyped_storage() for each in known}
        return buffers + [each for storage, each in self.footprint.written.items() if storage not in taken]


def _copies(values: list[Any]) -> list[Any]:
    return [each.detach().clone() if isinstance(each, Tensor) else each for each in values]


@torch.no_grad()
def _copy_into(kept: list[Any], values: list[Any]) -> None:
    for old, new in zip(kept, values, strict=True):
        if isinstance(old, Tensor):
            old.copy_(new)


def _half(value: Any) -> Any:
    return value[: (len(value) + 1) // 2] if isinstance(value, Tensor) and value.dim() else value
