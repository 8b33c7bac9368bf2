"""A function that can be run forwards and backwards, again and again, on copies of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cycletrain.doctor.functions.isolation import reseed
from cycletrain.doctor.tensors import tensors_in


class Forward(NamedTuple):
    leaves: list[Tensor]
    outputs: list[Tensor]


class Probe:
    """In float64 if the function allows it. Random numbers are the same in every run.

    It differentiates the arguments that require a gradient. `heads` are a custom backward's own arguments;
    without them, head gradients are random.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], heads: Sequence[Any] | None = None
    ) -> None:
        self._function, self._given_heads = function, heads
        self.indices = [
            i for i, each in enumerate(arguments) if isinstance(each, Tensor) and each.requires_grad
        ]
        self._generator = torch.Generator().manual_seed(0)
        try:
            self._prepare(arguments, widened=True)
            self.gradients(self.forward(), self.heads)
        except Exception:
            self._prepare(arguments, widened=False)

    def forward(self, values: Sequence[Tensor] | None = None) -> Forward:
        reseed(0)
        arguments = [each.detach().clone() if isinstance(each, Tensor) else each for each in self._arguments]
        with torch.enable_grad():
            leaves = [value.detach().clone().requires_grad_() for value in values or self.values]
            for index, leaf in zip(self.indices, leaves, strict=True):
                arguments[index] = leaf.clone() if self._copies else leaf
            outputs = tensors_in(self._function(*arguments))
        return Forward(leaves, [output for output in outputs if output.requires_grad])

    def gradients(
        self, forward: Forward, heads: Sequence[Tensor], *, live: bool = False, raw: bool = False
    ) -> list[Tensor]:
        """The graph is retained. `raw` passes the very heads given, and `live` gives the results a graph."""
        reseed(1)
        with torch.enable_grad():
            grads = torch.autograd.grad(
                forward.outputs,
                forward.leaves,
                heads if live or raw else [head.detach().clone() for head in heads],
                retain_graph=True,
                create_graph=live,
                allow_unused=True,
            )
        found = zip(grads, forward.leaves, strict=True)
        dense = [torch.zeros_like(leaf) if grad is None else grad.to_dense() for grad, leaf in found]
        return dense if live else [grad.detach().clone() for grad in dense]

    def random_like(self, tensor: Tensor) -> Tensor:
        dtype = torch.complex128 if tensor.is_complex() else torch.float64
        return torch.randn(tensor.shape, generator=self._generator, dtype=dtype).to(tensor)

    def _prepare(self, arguments: Sequence[Any], *, widened: bool) -> None:
        self._arguments = [_wide(each) if widened else each for each in arguments]
        self.values = [self._arguments[index].detach() for index in self.indices]
        try:
            self._copies = False
            outputs = self.forward().outputs
        except RuntimeError:  # A function that works in place cannot be given leaves.
            self._copies = True
            outputs = self.forward().outputs
        if self._given_heads is None:
            self.heads = [self.random_like(output) for output in outputs]
        else:
            given = [self._given_heads[output.output_nr] for output in outputs]
            self.heads = [
                torch.zeros_like(output) if head is None else head.detach().to(output)
                for head, output in zip(given, outputs, strict=True)
            ]
        self.epsilon = max(torch.finfo(each.dtype).eps for each in (*self.values, *outputs))
        """The rounding error of the coarsest type that goes in or comes out."""


def _wide(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_mps:
        return value
    if value.is_complex():
        return value.to(torch.complex128)
    return value.double() if value.is_floating_point() else value
