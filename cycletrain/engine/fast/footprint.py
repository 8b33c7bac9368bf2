"""What a function of the user's touches, learned by watching one real call of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from cycletrain.engine.internals import TorchDispatchMode, tree_leaves


class Footprint(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[nn.Module, None] = {}
        self.written: dict[UntypedStorage, Tensor] = {}
        """Tensors from before the call that it changes in place, such as a running sum."""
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


def _dense(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.layout == torch.strided]
