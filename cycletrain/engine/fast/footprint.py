"""What a function of the user's touches, learned by watching one real call of it."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from cycletrain.engine.internals import TorchDispatchMode, tree_leaves

_PLAIN = (bool, int, float, str, type(None))


class Footprint(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[nn.Module, None] = {}
        self.written: dict[UntypedStorage, Tensor] = {}
        """Tensors from before the call that it changes in place, such as a running sum."""
        self.own_generator = False
        self._made: WeakSet[UntypedStorage] = WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        def note(module: nn.Module, _: object) -> None:
            if module not in self.modules:
                self.modules.update(dict.fromkeys(module.modules()))

        with nn.modules.module.register_module_forward_pre_hook(note), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.own_generator |= any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values()))
        schema = func._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        for each in schema:
            # Batch norm's schema does not own up to its running statistics.
            if (each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var"):
                for tensor in _dense(given.get(each.name)):
                    if tensor.untyped_storage() not in self._made:
                        self.written.setdefault(
                            tensor.untyped_storage(), tensor if tensor._base is None else tensor._base
                        )
        result = func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default or not any(
            each.alias_info for each in func._schema.returns
        ):
            self._made.update(tensor.untyped_storage() for tensor in _dense(result))
        return result


def variables(function: Callable[..., Any]) -> dict[str, object]:
    """The numbers, flags and lengths that it reads by name: from closures, globals, and their attributes."""
    owners: dict[str, object] = {}
    while isinstance(function, partial):
        owners |= {f"argument {place}": each for place, each in enumerate(function.args)} | function.keywords
        function = function.func
    if not inspect.isroutine(function):
        function = function.forward if isinstance(function, nn.Module) else function.__call__  # type: ignore[operator]
    if inspect.ismethod(function):
        owners["self"], function = function.__self__, function.__func__
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return {}
    read, names = _names(function.__code__)
    owners |= {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            owners[name] = cell.cell_contents
    for name, owner in list(owners.items()):
        if not isinstance(owner, ModuleType | type):
            inner = owner if type(owner) is dict else getattr(owner, "__dict__", {})
            owners |= {f"{name}.{key}": inner[key] for key in names if key in inner}
    return {
        name: value if type(value) in _PLAIN else len(value)  # type: ignore[arg-type]
        for name, value in owners.items()
        if type(value) in (*_PLAIN, list, dict, set)
    }


@cache
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it reads, and all that may be an attribute or a key."""
    read = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    keys = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    for inner in (_names(each) for each in code.co_consts if isinstance(each, CodeType)):
        read, keys = read + inner[0], keys + inner[1]
    return read, keys


def _dense(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.layout == torch.strided]
