"""The places where Python keeps values: attributes, items, variables, and what a tensor says of itself."""

import array
import gc
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MISSING = object()
PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
"""Types that have no parts that could change."""

# Their types are written in C, and hold other objects: bound methods, properties, iterators, caches.
_HOLDERS = ("builtins", "functools", "itertools", "collections")
_IMMUTABLE_TYPE = 1 << 8


class Slot(NamedTuple):
    """One place that holds a value."""

    name: str
    read: Callable[[], Any]
    by_value: bool = False
    """Whether `read` makes a measure, such as a length, and does not return a stored object."""
    write: Callable[[Any], object] | None = None
    """Puts back what `read` once gave."""
    mapping: Any = None
    key: object = None
    """The dict and the key, if the slot is an entry of one."""


class Names(NamedTuple):
    """The attributes that a piece of code can read."""

    attributes: frozenset[str]
    methods: frozenset[str] = frozenset()
    """Those that it only calls, so that `updater.step()` does not count as reading a counter `args.step`."""
    may_be_missing: bool = False
    """Whether it asks for attributes that may be absent, whose absence it then freezes."""


def is_same(old: object, new: object) -> bool:
    """Whether a graph that froze `old` is right for `new`. A tensor counts only as itself."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return (type(old) in PLAIN or isinstance(old, np.generic)) and bool(old == new)


def entry(name: str, mapping: dict[Any, Any], key: object) -> Slot:
    def write(value: object) -> None:
        if value is MISSING:
            del mapping[key]
        else:
            mapping[key] = value

    return Slot(name, partial(dict.get, mapping, key, MISSING), write=write, mapping=mapping, key=key)


def slots_of(owner: Any, names: Names, *, guard_host_values: bool) -> Iterator[Slot]:
    """The slots of `owner` that code with these names could read. Each is named as it would follow `owner`.

    With `guard_host_values`, they include a CPU tensor's values, which a GPU's kernels get as constants.
    """
    kind = type(owner)
    if issubclass(kind, dict):
        yield Slot("", partial(dict.__len__, owner), True, partial(_refill, owner, dict.copy(owner)))
        yield from (entry(f"[{_shown(key)}]", owner, key) for key in list(dict.keys(owner)))
    elif issubclass(kind, list | deque):
        refill = partial(_refill, owner, list(owner))
        yield Slot("", partial(len, owner), True, refill)
        yield from (Slot(f"[{at}]", partial(_item, owner, at), write=refill) for at in range(len(owner)))
    elif issubclass(kind, set):
        yield Slot("", partial(frozenset, owner), True, partial(_refill, owner, set(owner)))
    elif issubclass(kind, np.ndarray | bytearray | array.array):
        yield Slot("", partial(_content, owner), True, partial(_copy_into, owner, np.array(owner)))
    elif kind is ContextVar:
        yield Slot("", partial(owner.get, MISSING))
    elif kind is FunctionType:
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            yield Slot(name, partial(_in_cell, cell), write=partial(setattr, cell, "cell_contents"))
        yield from (_attribute(owner, name) for name in ("__defaults__", "__kwdefaults__"))
    elif kind in (Tensor, nn.Parameter) and owner.layout == torch.strided:
        yield Slot(".requires_grad", partial(getattr, owner, "requires_grad"))
        yield Slot(".data", owner.data_ptr, True)
        if guard_host_values and owner.is_cpu:
            yield Slot("", owner.tolist, True)
    if kind is not OrderedDict:
        yield from _attributes(owner, names)


def parts_of(owner: Any) -> Sequence[object]:
    """What `owner` holds for good, so that it needs no slot: a tuple's items, a method's object, a class."""
    kind = type(owner)
    if issubclass(kind, type):
        return owner.__bases__
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(owner)]
    if kind in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return [owner.__repr__.__self__]
        return []
    if issubclass(kind, dict):
        return [kind, *dict.keys(owner)]
    if issubclass(kind, tuple | set | frozenset):
        return [kind, *owner]
    if issubclass(kind, partial):
        return [kind, owner.func, owner.args, owner.keywords]
    if kind.__module__ not in _HOLDERS or kind in (FunctionType, ModuleType, list):
        return [kind]
    held = gc.get_referents(owner)
    if hasattr(kind, "cache_info"):  # A cache grows without changing any answer, so only its results count.
        return [part for item in held for part in (item.values() if type(item) is dict else [item])]
    return held


def size_of(owner: Any, *, guard_host_values: bool) -> int:
    """About how many slots' time it takes to compare its content."""
    kind = type(owner)
    if kind in (Tensor, nn.Parameter):
        return owner.numel() if guard_host_values and owner.is_cpu else 0
    if issubclass(kind, np.ndarray):
        return owner.nbytes // 100
    return len(owner) if kind in (dict, list, deque, set, tuple, bytearray, array.array) else 0


def _attributes(owner: Any, names: Names) -> Iterator[Slot]:
    is_class = issubclass(type(owner), type)
    if is_class and (owner.__flags__ & _IMMUTABLE_TYPE or str(owner.__module__).startswith("torch.")):
        return
    own: Any = vars(owner) if is_class or issubclass(type(owner), threading.local) else None
    with suppress(AttributeError):
        own = object.__getattribute__(owner, "__dict__") if own is None else own
    if type(own) is dict and "__dict__" in names.attributes and not _is_library(owner):
        yield Slot(".__dict__", partial(vars, owner))
    inherited = [vars(cls) for cls in (owner.__mro__[1:] if is_class else type(owner).__mro__)]
    for name in (names.attributes | names.methods) - {"__dict__"}:
        default = next((table[name] for table in inherited if name in table), MISSING)
        value = own.get(name, default) if own else default
        if name not in names.attributes and not (callable(value) or hasattr(type(value), "__get__")):
            continue
        if type(default) in (MemberDescriptorType, GetSetDescriptorType):
            # `__slots__`, or a C type's field. Those that compute a new object, as `T` does, hold nothing.
            if not is_class and not isinstance(owner, Tensor) and _is_stored(owner, name):
                yield _attribute(owner, name)
        elif own is not None and (name in own or _may_appear(name, value, names)):
            if is_class:
                yield Slot(f".{name}", partial(own.get, name, MISSING), write=partial(_set, owner, name))
            else:
                yield entry(f".{name}", own, name)


def _may_appear(name: str, inherited: object, names: Names) -> bool:
    """Whether the absence of an attribute counts: it may be set later, or come to hide the class's."""
    if inherited is MISSING:
        return names.may_be_missing and not name.startswith("__")
    return not (name.startswith("_") and callable(inherited))  # Nobody replaces a private method midway.


def _is_library(owner: object) -> bool:
    """A function that calls `vars(options)` and names `torch` does not read all of torch."""
    if not issubclass(type(owner), ModuleType):
        return False
    name, file = (str(vars(owner).get(key)) for key in ("__name__", "__file__"))
    return (
        name.partition(".")[0] in sys.stdlib_module_names or "-packages" in file or name.startswith("torch.")
    )


def _attribute(owner: object, name: str) -> Slot:
    return Slot(f".{name}", partial(getattr, owner, name, MISSING), write=partial(_set, owner, name))


def _is_stored(owner: object, name: str) -> bool:
    try:
        return is_same(getattr(owner, name, MISSING), getattr(owner, name, MISSING))
    except Exception:  # A C type's field may fail in any way.
        return False


def _set(owner: object, name: str, value: object) -> None:
    if value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _shown(key: object) -> str:
    return repr(key) if type(key) in PLAIN else type(key).__name__


def _item(items: Sequence[object], index: int) -> object:
    return items[index] if index < len(items) else MISSING


def _in_cell(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return MISSING


def _content(values: Any) -> bytes:
    return np.asarray(values).tobytes()


def _copy_into(values: Any, old: Any, _: object) -> None:
    np.asarray(values)[...] = old


def _refill(container: Any, content: Any, _: object) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(content)
