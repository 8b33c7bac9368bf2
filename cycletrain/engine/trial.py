"""Trying a step without keeping it, so that a fast way of making it can be checked against the plain way."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Declined(Exception):
    """A fast way cannot be used. The message says why."""


class Uncheckable(Declined):
    """The plain step overflows on a trial's batch. A later batch may do."""


class Snapshot:
    """The values of some tensors, kept on the host so that a trial costs the device no memory."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._saved = {tensor: tensor.detach().to("cpu", copy=True) for tensor in tensors()}

    @torch.no_grad()
    def restore(self) -> None:
        """In place, because graphs hold addresses. Tensors made since then are sums, and go back to 0."""
        for tensor in self._tensors():
            if tensor in self._saved:
                tensor.copy_(self._saved[tensor])
            else:
                tensor.zero_()

    def change(self, tensors: Iterable[Tensor]) -> Tensor:
        return flatten(tensor.detach().cpu().float() - self._saved[tensor].float() for tensor in tensors)


def flatten(tensors: Iterable[Tensor | None]) -> Tensor:
    present = (tensor.detach().cpu().float().flatten() for tensor in tensors if tensor is not None)
    return torch.cat([torch.zeros(0), *present])


def finite(outcome: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, values in outcome.items():
        if not values.isfinite().all():
            raise Uncheckable(f"it cannot be checked: {name} is not finite")
    return outcome


def require_agreement(plain: Mapping[str, Tensor], fast: Mapping[str, Tensor], tolerance: float) -> None:
    for name in dict.fromkeys([*plain, *fast]):
        if name not in plain or name not in fast or plain[name].shape != fast[name].shape:
            raise Declined(f"it and the plain step do not both give {name}")
        error, size = float((fast[name] - plain[name]).norm()), float(plain[name].norm())
        if not error <= tolerance * size + 1e-7:
            raise Declined(f"it differs from the plain step by {error:.2g} in {name}, of size {size:.2g}")


class PythonState:
    """The modules' attributes and the global random generators, all of which a graph would freeze.

    Comparing gradients alone would miss a counter that only matters a thousand steps later.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = dict(root.named_modules())
        self._attributes = {path: _attributes(module) for path, module in self._modules.items()}
        self._random = _random_state()

    def require_unchanged(self) -> None:
        for path, name in self._changes():
            raise Declined(f"each step changes {f'{path}.{name}'.lstrip('.')} in Python")
        if _random_state() != self._random:
            raise Declined("each step draws from Python's or NumPy's random numbers")

    def restore(self) -> None:
        """Attributes get their old objects back. What was added to a list, say, stays."""
        for path, name in list(self._changes()):
            if name in self._attributes[path]:
                setattr(self._modules[path], name, self._attributes[path][name][0])

    def _changes(self) -> Iterator[tuple[str, str]]:
        for path, module in self._modules.items():
            for name, (new, new_size) in _attributes(module).items():
                old, size = self._attributes[path].get(name, (self, None))
                if size != new_size or not (new is old or (_is_plain(old) and _is_plain(new) and new == old)):
                    yield path, name


def _attributes(module: nn.Module) -> dict[str, tuple[Any, int | None]]:
    found = vars(module) | dict(module.named_buffers(recurse=False))
    return {
        key: (value, len(value) if type(value) in (list, dict, set) else None) for key, value in found.items()
    }


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str)


def _random_state() -> object:
    numpy_state = np.random.get_state(legacy=False)["state"]
    return random.getstate(), numpy_state["key"].tobytes(), numpy_state["pos"]
