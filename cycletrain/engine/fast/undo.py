"""Trying a step without keeping it, so that a fast way of making it can be checked against the plain way."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from cycletrain.engine.fast.agreement import Reading, flatten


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


@contextmanager
def attributes_restored(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards, attributes and buffers are the objects that they were. What a list has gained stays."""
    saved = [(module, vars(module) | dict(module.named_buffers(recurse=False))) for module in modules]
    try:
        yield
    finally:
        for module, attributes in saved:
            for name, value in attributes.items():
                if getattr(module, name, None) is not value:
                    setattr(module, name, value)
