"""A whole step as one compiled graph: sampling, forwards, losses and every backward.

Compiling networks one by one gains little, and breaks on retained graphs. Here autograd runs while the step
is traced, so the compiler sees only plain arithmetic, and no gradient that nobody asked for.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from cycletrain.engine.managed import Gradients, ManagedUpdater
from cycletrain.engine.trial import Declined

_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


class TracedStep:
    """Everything that `step` does before `updater.step()`, which must be its last act and its only update.

    `state` is every tensor that the step changes or differentiates. Tracing runs the step once, for real.
    """

    def __init__(self, step: Callable[[], None], updater: ManagedUpdater, state: list[Tensor]) -> None:
        self._state = state
        self._counts: dict[str, int] = {}

        def traced(*_: Tensor) -> list[Tensor | None]:
            updates: list[int] = []
            with updater.withholding_steps(lambda: updates.append(_nodes_so_far())):
                step()
            if updates != [_nodes_so_far()]:
                raise Declined("the step does not end with its one and only update")
            gradients = updater.take_gradients()
            self._counts = {owner: len(grads) for owner, grads in gradients.items()}
            return [grad for grads in gradients.values() for grad in grads]

        self._graph = make_fx(traced)(*state)
        self._graph.graph.eliminate_dead_code()
        self._graph.recompile()
        self._run: Callable[..., Any] = self._graph

    def cost(self) -> tuple[int, int]:
        """The operations that a compiler could fuse, and the bytes that they write."""
        values = [
            node.meta.get("val")
            for node in self._graph.graph.nodes
            if node.op == "call_function" and node.target not in _CONVOLUTIONS and not _is_view(node.target)
        ]
        return len(values), sum(value.nbytes for value in values if isinstance(value, Tensor))

    def compile(self) -> None:
        """The work happens at the next call."""
        # With eager random numbers, dropout draws what the plain step would.
        self._run = torch.compile(
            self._graph, fullgraph=True, dynamic=False, options={"fallback_random": True}
        )

    def __call__(self) -> Gradients:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler's advice is about its own internals.
            grads = iter(self._run(*self._state))
        return {owner: [next(grads) for _ in range(count)] for owner, count in self._counts.items()}


def _is_view(target: Any) -> bool:
    return getattr(target, "is_view", True)


def _nodes_so_far() -> int:
    mode = get_proxy_mode()
    assert mode is not None
    return len(mode.tracer.graph.nodes)
