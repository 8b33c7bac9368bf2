"""The Updater as our own trainer drives it. None of this is public."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from cycletrain.engine import internals
from cycletrain.engine.meter import GradientMeter
from cycletrain.engine.updater import StepReport, Updater

Gradients: TypeAlias = dict[str, list[Tensor | None]]
"""For each pending owner, the still scaled gradient of each parameter."""


class ManagedUpdater(Updater):
    """Reports every step, and lets a compiled graph stand in for the backward calls."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        after_step: Callable[[StepReport], None],
        *,
        scaler: GradScaler | None,
        max_norm: float | None,
    ) -> None:
        super().__init__(optimizers, scaler=scaler, max_norm=max_norm)
        self._after_step = after_step
        self._instead_of_step: Callable[[], None] | None = None
        self.meter: GradientMeter | None = None

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        if self.meter is not None:
            self.meter.measure(loss, owners)
        super().backward(loss, *owners, retain_graph=retain_graph)

    def step(self) -> StepReport:
        if self.meter is not None:
            self.meter.report()
        if self._instead_of_step is not None:
            # As a real step does, so that a backward through an earlier forward fails here too.
            torch.autograd.graph.increment_version([p for o in self._pending for p in self._parameters(o)])
            self._instead_of_step()
            return None  # type: ignore[return-value]  # A step that reads its report fails, and is not traced.
        report = super().step()
        self._after_step(report)
        return report

    @contextmanager
    def withholding_steps(self, instead: Callable[[], None]) -> Iterator[None]:
        self._instead_of_step = instead
        try:
            yield
        finally:
            self._instead_of_step = None

    def take_gradients(self) -> Gradients:
        owners = [owner for owner in self._optimizers if owner in self._pending]
        gradients = {owner: [parameter.grad for parameter in self._parameters(owner)] for owner in owners}
        self.abandon()
        return gradients

    def give_gradients(self, gradients: Gradients) -> None:
        """As if backward calls had left these."""
        given: set[int] = set()
        for owner, grads in gradients.items():
            for parameter, grad in zip(self._parameters(owner), grads, strict=True):
                if grad is not None:
                    # Fused optimisers pair elements by memory order, and a compiler may hand out one tensor
                    # for two equal gradients, which would then be unscaled twice.
                    if grad.stride() != parameter.stride() or grad.data_ptr() in given:
                        grad = torch.empty_like(parameter).copy_(grad)
                    given.add(grad.data_ptr())
                parameter.grad = grad
        self._pending.update(gradients)

    def abandon(self) -> None:
        """Forget a step that was begun."""
        for owner in self._optimizers:
            for parameter in self._parameters(owner):
                parameter.grad = None
        self._pending.clear()
        if self._scaler is not None:
            internals.forget_unscaling(self._scaler)

    def scale_state(self) -> list[Tensor]:
        """The loss scale and its count of clean steps, or nothing without a scaler."""
        if self._scaler is None:
            return []
        return internals.scale_state(self._scaler, self._parameters(next(iter(self._optimizers)))[0].device)
