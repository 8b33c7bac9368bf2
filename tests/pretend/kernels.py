"""The pretend device's kernels: the CPU's own, behind the rules that CUDA's have."""

import warnings
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from tests.pretend.labels import as_host, relabel

aten = torch.ops.aten
HOST = torch.device("cpu")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TRANSFERS = (aten.copy_.default, aten._to_copy.default)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_TAKE_HOST_SCALARS = ("fill_", "fill", "masked_fill_", "masked_fill", "_foreach_mul_", "_foreach_add_")


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


@cache
def operations():
    """Those that reach a backend. Views that are built from other views need no kernel of ours."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    found = []
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            composed = has(name, "CompositeExplicitAutograd")
            if composed or has(name, "CPU") or has(name, "CompositeExplicitAutogradNonFunctional"):
                packet, _, overload = name.removeprefix("aten::").partition(".")
                op = getattr(getattr(aten, packet), overload or "default")
                if not (composed and (op.is_view or torch.Tag.inplace_view in op.tags)):
                    found.append(op)
    return found


def _below_autograd(op, args, kwargs):
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return op(*args, **kwargs)


class Kernels:
    def __init__(self, memory):
        self.memory = memory
        self.generator = torch.Generator()
        self.graph = None
        """The one that is being captured."""
        self.refusing_waits = False
        self.captures = self.replays = 0

    @contextmanager
    def registered(self):
        with torch.library._scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings(action="ignore"):  # A CUDA build's own kernels are overridden.
                for op in operations():
                    describes = op.is_view or op.overloadpacket is aten.set_
                    kernel = partial(op.redispatch, _CPU) if describes else partial(self._launch, op)
                    library.m.impl(op.name(), torch._C.DispatchKey.CUDA, kernel, False)
            yield

    def wait(self):
        """The host waits for the device, which a graph cannot hold."""
        if self.graph is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.refusing_waits:
            raise RuntimeError("called a synchronizing CUDA operation")

    def run(self, op, args, kwargs):
        """On host tensors, with the device's own random generator."""
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return _below_autograd(op, args, kwargs)
        own = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            return _below_autograd(op, args, kwargs)
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(own)

    def _launch(self, op, /, *args, **kwargs):
        given = tensors_in([*args, *kwargs.values()])
        ours = [tensor for tensor in given if tensor.is_cuda]
        destination = kwargs.get("device") or (args[0].device if op in _TRANSFERS else None)
        to_device = destination is None or destination.type == "cuda"
        self._check(op, args, given, len(ours) < len(given), to_device)
        if "device" in kwargs:
            kwargs["device"] = HOST
        recording = self.graph is not None and to_device
        recorded = self.graph.describe([args, kwargs]) if recording else None
        with as_host(ours):
            result = self.run(op, args, kwargs)
        if to_device:
            made = tensors_in([result])
            relabel(made, True)
            for tensor in made:
                if not tensor._is_zerotensor():  # It has no memory.
                    self.memory.block(tensor)
            if recording:
                self.graph.note(op, *recorded, made)
        return result

    def _check(self, op, args, given, mixed, to_device):
        name = op.overloadpacket.__name__
        if op in _TRANSFERS:
            if mixed or not to_device:
                self.wait()
        elif name in _INDEXING and args[0].is_cuda:
            masked = any(index.dtype == torch.bool for index in tensors_in(args[1]))
            # A number that is written through a mask becomes masked_fill_.
            filling = masked and name != "index" and args[2].numel() == 1
            if (mixed or masked) and not filling:
                self.wait()
        elif torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
            self.wait()
        elif mixed and not name.endswith("_like") and not name.startswith("new_"):
            takes_scalars = torch.Tag.pointwise in op.tags or name in _TAKE_HOST_SCALARS
            written = tensors_in(args[:1]) if op._schema.is_mutable else []
            host = [tensor for tensor in given if not tensor.is_cuda]
            if not takes_scalars or any(each.dim() for each in host) or not all(t.is_cuda for t in written):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"cuda:0 and cpu! (in {op})"
                )
