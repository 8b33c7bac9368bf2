"""Access to an Updater's inner state, so that a trial or a compiled graph can stand in for its calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn, TypeAlias, cast

import torch
from torch import Tensor

from cycletrain.engine import internals
from cycletrain.engine.fast.fallback import FallbackReason
from cycletrain.engine.updater import StepReport, Updater
from cycletrain.patching import replaced

Gradients: TypeAlias = dict[str, list[Tensor | None]]
"""For each pending owner, the still scaled gradient of each parameter."""


class _NoReport:
    def __getattr__(self, name: str) -> NoReturn:
        raise FallbackReason(f"it reads {name} from the report of updater.step()", "Leave the report unread.")


class UpdaterControl:
    def __init__(self, updater: Updater) -> None:
        self.updater, self.optimizers = updater, updater._optimizers
        self._pending, self._scaler, self._parameters = updater._pending, updater._scaler, updater._parameters

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    def parameters(self) -> dict[str, list[Tensor]]:
        return {owner: self._parameters(owner) for owner in self.optimizers}

    @contextmanager
    def withholding_steps(
        self, instead: Callable[[], None], report: StepReport | None = None
    ) -> Iterator[None]:
        def step() -> StepReport:
            # As a real step does, so that a backward through an earlier forward fails here too.
            torch.autograd.graph.increment_version([p for o in self._pending for p in self._parameters(o)])
            instead()
            return report or cast(StepReport, _NoReport())

        with replaced(self.updater, "_instead_of_step", step):
            yield

    def pretending_to_step(self) -> AbstractContextManager[None]:
        """Inside, `updater.step()` moves nothing, and gives a report that can be read."""
        norms = {owner: owned[0].new_zeros(()) for owner, owned in self.parameters().items()}
        return self.withholding_steps(self.abandon, StepReport(next(iter(norms.values())) == 0, norms))

    def take_gradients(self) -> Gradients:
        owners = [owner for owner in self.optimizers if owner in self._pending]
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
        for owner in self.optimizers:
            for parameter in self._parameters(owner):
                parameter.grad = None
        self._pending.clear()
        if self._scaler is not None:
            internals.forget_unscaling(self._scaler)

    def scale_state(self) -> list[Tensor]:
        """The loss scale and its count of clean steps, or nothing without a scaler."""
        if self._scaler is None:
            return []
        return internals.scale_state(self._scaler, self._parameters(next(iter(self.optimizers)))[0].device)
