"""What a step's Python code would leave dangling in a CUDA graph, which knows nothing but addresses."""

import gc
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from cycletrain.engine.fast.declining import Declined, Unfreezable
from cycletrain.engine.internals import TorchDispatchMode, tree_leaves

OWN_EXCHANGE = (
    "it exchanges values with the other ranks by itself",
    "Keep torch.distributed out of the networks and losses.",
)


class Survey(TorchDispatchMode):
    """Watches every operation, and stops at one that a graph cannot repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.borrowed: set[UntypedStorage] = set()
        """Memory from before the step. A cache that holds it today may drop it while the graph lives."""
        self._made: WeakSet[UntypedStorage] = WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A network that its author has compiled stays compiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            raise Unfreezable(*OWN_EXCHANGE)
        self.borrowed.update(each for each in _storages((args, kwargs)) if each not in self._made)
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor) and result.is_cpu:
            raise Declined("it draws random numbers on the CPU", "Draw them on the GPU, with `device=`.")
        self._made.update(each for each in _storages(result) if each not in self.borrowed)
        return result

    def outlived_by_results(self, apart_from: Iterable[Tensor]) -> bool:
        """Whether something still holds memory that the step made, which other graphs may write over."""
        allowed = set(_storages(list(apart_from)))
        if set(self._made) - allowed:
            gc.collect()
        return bool(set(self._made) - allowed)


def _storages(values: Any) -> list[UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_cpu]
