"""The fast path for anyone's `Updater` loop."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from cycletrain.engine.fast.allocator import reusing_memory
from cycletrain.engine.fast.declining import Unfreezable
from cycletrain.engine.fast.function import FunctionStep
from cycletrain.engine.fast.router import CAPTURED, COMPILED, Router
from cycletrain.engine.internals import tree_flatten
from cycletrain.engine.managed import Managed
from cycletrain.engine.updater import Updater

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MOST_SIGNATURES = 8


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
    """Each signature, which is the inputs' shapes and the plain arguments, has graphs of its own."""

    def __init__(self, step: Callable[..., Any], managed: Managed, compile: bool) -> None:
        self._step, self._managed = step, managed
        self._device = next(iter(managed.parameters().values()))[0].device
        self._router = Router(managed, [COMPILED] * compile + [CAPTURED] * (self._device.type == "cuda"))
        self._signatures: list[dict[str, object]] = []
        if self._device.type == "cpu":
            while_alive = ExitStack()
            while_alive.enter_context(reusing_memory())
            weakref.finalize(self, while_alive.close)

    @property
    def compiled(self) -> bool:
        return self._router.compiled

    @property
    def captured(self) -> bool:
        return self._router.captured

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        router = self._router
        if not router.ways:
            return self._step(*args, **kwargs)
        inputs, layout = tree_flatten((args, kwargs))
        make_subject = functools.partial(FunctionStep, self._step, self._managed, self._device)
        route = router.choose(self._number_of(self._signature(inputs, layout)), make_subject, 1)
        subject = cast(FunctionStep, route.subject)
        if route.watched:
            subject.take(inputs)
            router.upgrade(route, 1)
        run = router.ready(route, 1)
        router.count_step()
        if route.is_fast:
            run()
            return subject.results()
        if route.watched or route.unsettled or not route.untried:
            return self._step(*args, **kwargs)
        result = subject.learn(inputs, layout)
        if subject.guard:
            router.adopt(route, subject.guard)
        router.give_up_if(subject.objection)
        return result

    def _number_of(self, signature: dict[str, object]) -> int:
        if signature in self._signatures:
            return self._signatures.index(signature)
        if len(self._signatures) == _MOST_SIGNATURES:
            latest = self._signatures[-1]
            name = next(name for name in signature | latest if signature.get(name) != latest.get(name))
            self._router.give_up_if(
                Unfreezable(f"{name} keeps changing", "Pass numbers as tensors, and keep the inputs' shapes.")
            )
        self._signatures.append(signature)
        return len(self._signatures) - 1

    def _signature(self, inputs: list[Any], layout: Any) -> dict[str, object]:
        key: dict[str, object] = {}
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
