"""A stand-in for a CUDA graph that works on a CPU.

Like the real one, it repeats the recorded operations on the recorded tensors without running any Python, so
whatever a step keeps in Python is frozen, and it refuses to record a read of a value.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.namespace == "aten":
            self.operations.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.operations:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


def record(step):
    with Recording() as recording:
        step()
    return recording.replay
