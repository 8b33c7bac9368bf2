"""Trying a step without keeping it, so that a fast way of making it can be checked against the plain way."""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cycletrain.engine.fast.agreement import Reading, flatten
from cycletrain.engine.fast.declining import Unfreezable

_PLAIN = (bool, int, float, str)


class Snapshot:
    """The values of some tensors. On the host they cost the device nothing, but no graph can hold them."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], *, on_host: bool = True) -> None:
        self._tensors = tensors
        self._saved = {
            each: each.detach().to("cpu" if on_host else each.device, copy=True) for each in tensors()
        }

    @torch.no_grad()
    def restore(self) -> None:
        """In place, because graphs hold addresses. Tensors made since then are sums, and go back to 0."""
        for tensor in self._tensors():
            if tensor in self._saved:
                tensor.copy_(self._saved[tensor])
            else:
                tensor.zero_()

    def change(self, tensors: Iterable[Tensor]) -> Reading:
        pairs = [(tensor.detach().cpu(), self._saved.get(tensor, torch.zeros(()))) for tensor in tensors]
        # A change is no finer than the values that it is the difference of.
        level = flatten(old for _, old in pairs if old.is_floating_point()).nan_to_num(0, 0, 0).norm()
        return Reading(
            flatten(new.double() - old.double() for new, old in pairs), 1e-12 + 1e-6 * float(level)
        )


class PythonState:
    """The modules' attributes and the global random generators, all of which a graph would freeze.

    Comparing gradients alone would miss a counter that only matters a thousand steps later.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._attributes = {path: _attributes(module) for path, module in self._modules.items()}
        self._random = random_state()

    def require_unchanged(self) -> None:
        for path, name in self._changes():
            raise Unfreezable(
                f"each step changes {f'{path}.{name}'.lstrip('.')} in Python",
                "Register it as a buffer, and change it in place.",
            )
        if random_state() != self._random:
            raise Unfreezable(
                "each step draws from Python's or NumPy's random numbers",
                "Draw them with torch, on the device.",
            )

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


def switches(modules: Iterable[nn.Module], optimizers: Mapping[str, Optimizer]) -> dict[Hashable, object]:
    """The plain values that a graph freezes, and that code around the step may change."""
    found: dict[Hashable, object] = {}
    for place, module in enumerate(modules):
        name = type(module).__name__
        found.update(
            {(place, name, key): value for key, value in vars(module).items() if type(value) in _PLAIN}
        )
    for owner, optimizer in optimizers.items():
        for place, group in enumerate(optimizer.param_groups):
            found.update(
                {(place, owner, key): value for key, value in group.items() if key not in ("params", "lr")}
            )
            found[place, owner, "requires_grad"] = tuple(each.requires_grad for each in group["params"])
    return found


def _attributes(module: nn.Module) -> dict[str, tuple[Any, int | None]]:
    found = vars(module) | dict(module.named_buffers(recurse=False))
    return {
        key: (value, len(value) if type(value) in (list, dict, set) else None) for key, value in found.items()
    }


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN)


def random_state() -> object:
    numpy_state = np.random.get_state(legacy=False)["state"]
    return random.getstate(), numpy_state["key"].tobytes(), numpy_state["pos"]
