"""Running someone's function without leaving a trace."""

import contextlib
import functools
import inspect
import io
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


@contextlib.contextmanager
def own_randomness() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextlib.contextmanager
def isolated(function: type[torch.autograd.Function]) -> Iterator[None]:
    """Silences a Function, and puts back its class attributes and the variables that its code names."""
    undo: list[Callable[[], object]] = []
    for name, value in vars(function).items():
        if not name.startswith("__") and not callable(value):
            undo += [lambda name=name, value=value: setattr(function, name, value), *_undoing(value)]  # type: ignore[misc]
    for method in map(inspect.unwrap, (function.forward, function.backward)):
        for name in method.__code__.co_names:
            if name in (scope := method.__globals__):
                value = scope[name]
                undo += [lambda scope=scope, kept={name: value}: scope.update(kept), *_undoing(value)]  # type: ignore[misc]
        for cell in method.__closure__ or ():
            value = cell.cell_contents
            undo += [lambda cell=cell, value=value: setattr(cell, "cell_contents", value), *_undoing(value)]  # type: ignore[misc]
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            own_randomness(),
        ):
            yield
    finally:
        for action in undo:
            action()


def _undoing(value: Any) -> list[Callable[[], object]]:
    """What puts a mutable value back as it is now."""
    if isinstance(value, list):
        items = list(value)
        return [value.clear, lambda: value.extend(items)]
    if isinstance(value, dict | set):
        copied: Any = value.copy()
        return [value.clear, lambda: value.update(copied)]
    if isinstance(value, torch.Generator):
        state = value.get_state()
        return [lambda: value.set_state(state)]
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator.state
        return [lambda: setattr(value.bit_generator, "state", bits)]
    if isinstance(value, np.random.RandomState):
        return [functools.partial(value.set_state, value.get_state())]
    if isinstance(value, random.Random):
        return [functools.partial(value.setstate, value.getstate())]
    if isinstance(value, torch.nn.Module):
        return [action for tensor in (*value.parameters(), *value.buffers()) for action in _undoing(tensor)]
    if isinstance(value, Tensor) and value.is_leaf:
        data, grad = value.detach().clone(), None if value.grad is None else value.grad.clone()
        return [lambda: value.data.copy_(data), lambda: setattr(value, "grad", grad)]
    return []
