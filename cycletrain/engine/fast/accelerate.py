"""The fast path for anyone's `Updater` loop."""

import functools
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn

from cycletrain.engine.fast.allocator import reusing_memory
from cycletrain.engine.fast.declining import Unfreezable
from cycletrain.engine.fast.footprint import variables
from cycletrain.engine.fast.function import FunctionStep
from cycletrain.engine.fast.router import CAPTURED, COMPILED, Route, Router
from cycletrain.engine.fast.undo import switches
from cycletrain.engine.internals import tree_flatten
from cycletrain.engine.managed import Managed
from cycletrain.engine.updater import Updater

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MOST_VARIANTS = 8


def accelerate(
    step: Callable[_Arguments, _Result], updater: Updater, *, compile: bool = True
) -> Callable[_Arguments, _Result]:
    """`step`, compiled, and on a GPU captured, once that has been shown to give the same gradients.

    `step` takes tensors, calls `updater.backward` and `updater.step`, and returns tensors or nothing.
    """
    if not callable(step) or not isinstance(updater, Updater):
        raise TypeError("accelerate takes the step's function first, and then the Updater that it calls.")
    fast = _Accelerated(step, Managed(updater), compile)
    return cast(Callable[_Arguments, _Result], functools.update_wrapper(fast, step, updated=()))


class _Accelerated:
    """A variant is all that a graph would freeze: shapes, plain arguments, variables and modules' modes."""

    def __init__(self, step: Callable[..., Any], managed: Managed, compile: bool) -> None:
        self._step, self._managed = step, managed
        self._device = next(iter(managed.parameters().values()))[0].device
        self._router = Router(managed, [COMPILED] * compile + [CAPTURED] * (self._device.type == "cuda"))
        self._variants: list[tuple[dict[Hashable, object], Route]] = []
        self._modules: dict[nn.Module, None] = {}
        if self._device.type == "cpu":
            while_alive = ExitStack()
            while_alive.enter_context(reusing_memory())
            weakref.finalize(self, while_alive.close)

    @property
    def compiled(self) -> bool:
        return any(route.compiled for _, route in self._variants)

    @property
    def captured(self) -> bool:
        return any(route.recording for _, route in self._variants)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        router = self._router
        if not router.ways:
            return self._step(*args, **kwargs)
        inputs, layout = tree_flatten((args, kwargs))
        key = self._describe(inputs, layout)
        route = next((route for known, route in self._variants if known == key), None)
        if route is None:
            return self._meet(key, inputs, layout)
        subject = cast(FunctionStep, route.subject)
        subject.take(inputs)
        router.upgrade(route, 1)
        run = router.ready(route, 1)
        router.count_step()
        if not route.is_fast:
            return self._step(*args, **kwargs)
        run()
        return subject.results()

    def _meet(self, key: dict[Hashable, object], inputs: list[Any], layout: Any) -> Any:
        router, subject = self._router, FunctionStep(self._step, self._managed, self._device)
        route = router.route(subject)
        router.ready(route, 0)
        result = subject.learn(inputs, layout)
        router.count_step()
        router.give_up_if(subject.objection)
        if len(self._variants) == _MOST_VARIANTS:
            latest = self._variants[-1][0]
            name = next(name for name in key | latest if key.get(name) != latest.get(name))
            name = ".".join(name[1:]) if isinstance(name, tuple) else name
            router.give_up_if(
                Unfreezable(f"{name} keeps changing", "Pass numbers as tensors, and keep the inputs' shapes.")
            )
        self._modules |= subject.footprint.modules
        self._variants.append((self._describe(inputs, layout), route))
        return result

    def _describe(self, inputs: list[Any], layout: Any) -> dict[Hashable, object]:
        key = switches(self._modules, self._managed.optimizers)
        key.update(variables(self._step).items())
        for place, each in enumerate(inputs):
            key[f"input {place}"] = (
                (each.shape, each.dtype, each.device, each.requires_grad)
                if isinstance(each, Tensor)
                # Any other object may have changed inside, so it equals nothing.
                else each
                if type(each) in (bool, int, float, str, type(None))
                else object()
            )
        device = self._device.type
        key["the arguments' layout"] = layout
        key["autocast"] = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return key
