"""What the user's code calls its parameters and optimisers."""

import inspect
import itertools
import re
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from cycletrain.doctor.places import is_users

_DEPTH = 3
_MOST_ITEMS = 100
# In `for opt in optimizers`, the place in the list says more.
_LOOP_NAMES = {"o", "opt", "optim", "optimizer", "optimiser", "p", "param", "parameter"}
# What Fabric, torch.compile and FSDP put around a module.
_WRAPPERS = re.compile(r"\b_(forward_module|original_module|orig_mod|fsdp_wrapped_module)\.")


def visible_names() -> dict[int, str]:
    """By id, for whatever the variables of the user's running frames lead to."""
    names: dict[int, str] = {}
    seen: set[int] = set()
    queue = deque((name, value, 0) for name, value in _variables())
    while queue:
        name, value, depth = queue.popleft()
        kind = type(value)  # `isinstance` would wake lazy proxies.
        if issubclass(kind, Tensor | Optimizer):
            if id(value) not in names or (names[id(value)] in _LOOP_NAMES and name.endswith("]")):
                names[id(value)] = name
                # Fabric's and Accelerate's optimisers only pass each step on.
                for inner in vars(value).values() if issubclass(kind, Optimizer) else ():
                    if issubclass(type(inner), Optimizer):
                        names.setdefault(id(inner), name)
        elif id(value) not in seen:
            seen.add(id(value))
            if issubclass(kind, nn.Module):
                for path, parameter in value.named_parameters():
                    if "." not in names.get(id(parameter), ""):
                        names[id(parameter)] = f"{name}.{_WRAPPERS.sub('', path)}"
            if depth < _DEPTH:
                queue.extend((name + suffix, member, depth + 1) for suffix, member in _members(value))
    return names


def common_module(names: list[str]) -> str:
    """The dotted path that all these parameters lie under."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _variables() -> list[tuple[str, Any]]:
    """Outer frames first, because a helper's arguments are `net` and `opt` whichever network it is given."""
    scopes: list[Any] = []
    frame = inspect.currentframe()
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            scopes += [frame.f_locals, frame.f_globals]
        frame = frame.f_back
    return [(name, value) for scope in reversed(scopes) for name, value in scope.items() if name[:1] != "_"]


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple):
        yield from ((f"[{index}]", member) for index, member in enumerate(value[:_MOST_ITEMS]))
    elif kind is dict:
        items = itertools.islice(value.items(), _MOST_ITEMS)
        yield from ((f"[{key!r}]", member) for key, member in items if type(key) in (str, int))
    elif not issubclass(kind, ModuleType | FunctionType | type):
        attributes = inspect.getattr_static(value, "__dict__", None) and getattr(value, "__dict__", None)
        if type(attributes) is dict:
            yield from ((f".{key}", member) for key, member in attributes.items() if str(key)[:1] != "_")
