"""A recipe's Updater. It passes over frozen networks, and also serves loops in Lightning's own words."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from cycletrain.distributed.averaging import average_gradients
from cycletrain.engine import internals
from cycletrain.engine.gradients import separately
from cycletrain.engine.meter import GradientMeter
from cycletrain.engine.schedule import SchedulerTable
from cycletrain.engine.updater import StepReport, Updater, update_scale, without_autocast
from cycletrain.errors import Refusal
from cycletrain.patching import replaced

logger = logging.getLogger(__name__)

_AUTO_NORM = 0.1


class RecipeUpdater(Updater):
    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        frozen: Collection[str],
        after_step: Callable[[StepReport], None],
        *,
        scaler: GradScaler | None,
        max_norm: float | Literal["auto"] | None,
    ) -> None:
        super().__init__(optimizers, scaler=scaler, max_norm=_AUTO_NORM if max_norm == "auto" else max_norm)
        # A loop in Lightning's own words trains as it would there, unless the user has set a limit.
        self._max_norm_by_hand = None if max_norm == "auto" else max_norm
        self._frozen, self._after_step = frozen, after_step
        self._passed_over = self._scaled_by_hand = False
        self.meter: GradientMeter | None = None
        self.call_hook: Callable[..., None] = lambda name, *arguments: None
        """Calls one of Lightning's hooks, if anyone listens."""
        self.used = self.by_hand = False
        """Whether any loss has been differentiated, and whether an optimiser was ever stepped directly."""
        self.in_parts = False
        """Whether a batch was ever split."""
        self.parts = 1
        """How many micro-batches are being served. Each backward counts for its part of the batch."""
        self.awaits_backward = False
        """Whether a micro-batch's total has been computed since the last backward."""
        self.rates_used: dict[str, float] = {}
        """Each owner's learning rate in its last update."""

    @property
    def pending_scaled(self) -> bool:
        return bool(self._pending) and self._scaler is not None

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        learning = [owner for owner in owners if not (isinstance(owner, str) and owner in self._frozen)]
        self.used, self.awaits_backward = True, False
        if owners and not learning:
            self._passed_over = True
            return
        loss = self._of_a_part(loss)
        if self.meter is not None:
            self.meter.measure(loss, learning, retain_graph)
            if self.meter.alone:
                return
        self.call_hook("on_before_backward", loss)
        super().backward(loss, *learning, retain_graph=retain_graph)
        self.call_hook("on_after_backward")

    def step(self) -> StepReport:
        if self.meter is not None:
            self.meter.report()
        passed_over, self._passed_over = self._passed_over, False
        if self.meter is not None and self.meter.alone:
            nothing = {owner: self._parameters(owner)[0].new_zeros(()) for owner in self._optimizers}
            return StepReport(torch.zeros((), dtype=torch.bool), nothing)
        if passed_over and not self._pending:
            return StepReport(torch.ones((), dtype=torch.bool), {})
        return super().step()

    def backward_to_all(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """As `loss.backward()`, under the loss scale. It leaves true gradients, which may then be clipped."""
        self._refuse_shares()
        self.awaits_backward = False
        if self._frozen and not loss.requires_grad:
            return
        loss = self._of_a_part(loss)
        parameters = [parameter for owner in self._optimizers for parameter in self._parameters(owner)]
        self.call_hook("on_before_backward", loss)
        with without_autocast(loss), separately(parameters):
            self._scale(loss).backward(*args, **kwargs)
            grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
            if self._scaler is not None and grads:
                self._scaled_by_hand = True
                with torch.no_grad():
                    internals.foreach_mul_(grads, internals.loss_scale(self._scaler).reciprocal())
        with torch.no_grad():
            average_gradients(parameters)
        self.call_hook("on_after_backward")

    def step_alone(self, owner: str) -> None:
        """Move one network, if its own gradients are finite. The loss scale waits for `end_batch`."""
        self._refuse_shares()
        self.used = self.by_hand = True
        if self.pending_scaled:
            raise RuntimeError(
                "After updater.backward, gradients are scaled, and only updater.step() may apply them."
            )
        if owner not in self._frozen:
            self._pending.clear()
            self._pending.add(owner)
            with replaced(self, "_max_norm", self._max_norm_by_hand):
                self._step(None)

    def end_batch(self, overflowed: Tensor) -> None:
        if self._scaled_by_hand and self._scaler is not None:
            # A scaler learns of an overflow only by unscaling an optimiser's gradients.
            witness = torch.zeros((), device=overflowed.device, requires_grad=True)
            witness.grad = torch.where(overflowed, torch.inf, 0.0)
            self._scaler.unscale_(torch.optim.SGD([witness]))
            update_scale(self._scaler)
        self._scaled_by_hand = False

    def refuse_unused_loss(self, returned: object) -> None:
        """Refuses a `training_step` that returns its loss, as under automatic optimisation."""
        if isinstance(returned, Tensor | Mapping) and not self.used:
            raise Refusal(
                "training_step returned a loss and moved no network. A recipe steps for itself: call "
                "self.updater.backward(loss, 'generator'), and then self.updater.step()."
            )

    def note_rates(self, optimizers: Collection[Optimizer]) -> None:
        """A captured step runs no Python, so the trainer calls this too, just before each step."""
        for owner, optimizer in self._optimizers.items():
            # While a graph is captured, the rate is a tensor that cannot be read.
            if optimizer in optimizers and not isinstance(rate := optimizer.param_groups[0]["lr"], Tensor):
                self.rates_used[owner] = float(rate)

    def _of_a_part(self, loss: Tensor) -> Tensor:
        return loss * (1 / self.parts) if self.parts > 1 and isinstance(loss, Tensor) else loss

    def _refuse_shares(self) -> None:
        if self.meter is not None and self.meter.alone:
            raise Refusal(
                "A loss term has a share, which needs a step that is written with self.updater.backward and "
                "self.updater.step. This one uses manual_backward or self.optimizers()."
            )

    def _before_moving(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self.call_hook("on_before_optimizer_step", optimizer)
        self.note_rates(optimizers)

    def _after_moving(self, optimizers: list[Optimizer], report: StepReport) -> None:
        for optimizer in optimizers:
            self.call_hook("on_before_zero_grad", optimizer)
        self._after_step(report)


class SteppedByHand:
    """What `self.optimizers()` gives. Lightning's own would count a step and update the scale for each."""

    def __init__(self, updater: RecipeUpdater, owner: str, optimizer: Optimizer) -> None:
        self._updater, self._owner, self.optimizer = updater, owner, optimizer

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = None if closure is None else closure()
        self._updater.step_alone(self._owner)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)


# In a parameter group, so that a checkpoint holds it. It is None once the user's code has set the rate.
_LAST_SET = "scheduled_lr"


class ScheduledRates:
    """Sets each parameter group's rate to the one that it was made with, times the schedule's factor.

    A `SchedulerTable` gives the rates themselves, and may give momenta too.

    A group is left alone for good once a scheduler is attached to it, or its rate has been changed between
    one step and the next.
    """

    def __init__(
        self, network: str, optimizer: Optimizer, schedule: Callable[[int], float] | SchedulerTable
    ) -> None:
        self._network, self._optimizer, self._schedule = network, optimizer, schedule
        self._peaks: list[float] = []
        self._note_new_groups()

    def follow_schedule(self, step: int) -> None:
        """Before the batch that follows `step` finished ones, and before its hooks."""
        self._note_new_groups()
        for group, settings in zip(self._optimizer.param_groups, self._settings_at(step), strict=True):
            last_set = group.get(_LAST_SET, group["lr"])  # An older checkpoint has none.
            # Every scheduler of torch leaves `initial_lr`, though it may not change the rate for a while.
            if last_set == group["lr"] and "initial_lr" not in group:
                group.update(settings | {_LAST_SET: settings["lr"]})
            elif last_set is not None:
                group[_LAST_SET] = None
                logger.info(
                    "From step %d on, your own code sets the %s's learning rate, in place of its schedule.",
                    step + 1,
                    self._network,
                )

    def keep_for_one_step(self) -> None:
        """After `on_train_batch_start`, which is shown the scheduled rate, and may adjust it for its step."""
        for group in self._optimizer.param_groups:
            if group.get(_LAST_SET) is not None:
                group[_LAST_SET] = group["lr"]

    def scheduled(self, step: int) -> list[float]:
        return [settings["lr"] for settings in self._settings_at(step)]

    def _settings_at(self, step: int) -> list[dict[str, Any]]:
        if isinstance(self._schedule, SchedulerTable):
            known = self._schedule.settings_at(step)
            # A group that a hook has added since keeps its ratio to the first.
            factor = known[0]["lr"] / self._peaks[0] if self._peaks[0] else 1.0
        else:
            known, factor = [], self._schedule(step)
        return known + [{"lr": peak * factor} for peak in self._peaks[len(known) :]]

    def _note_new_groups(self) -> None:
        for group in self._optimizer.param_groups[len(self._peaks) :]:
            self._peaks.append(float(group["lr"]))
            group.setdefault(_LAST_SET, group["lr"])
