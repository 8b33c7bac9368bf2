"""Schedules for learning rates and loss weights."""

import math
import warnings
from array import array
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cycletrain.errors import Refusal

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "halving": lambda progress: 0.5 ** sum(progress >= mark for mark in (0.5, 0.75, 0.9, 0.95)),
}


class Schedule:
    """The factor on a learning rate: a linear warm-up over a fraction of the run, then a decay.

    It keeps no state, so a resumed run needs none restored, and an extended run follows the longer schedule.
    """

    def __init__(self, shape: str = "linear", warmup: float = 0.0) -> None:
        if shape not in _SHAPES:
            raise Refusal(f"shape is {shape!r}, but must be one of {', '.join(_SHAPES)}.")
        if not isinstance(warmup, int | float) or not 0 <= warmup < 1:
            raise Refusal(f"warmup is {warmup!r}, but must be a fraction of the run, from 0 to below 1.")
        self.shape, self.warmup = shape, warmup

    def __call__(self, step: int, steps: int) -> float:
        """The factor for the batch that follows `step` finished ones, in a run of `steps`."""
        return _factor(self.shape, step, int(self.warmup * steps), steps)


class WeightSchedule:
    """A loss term's weight: 0 for the first `delay` of the run, then up to `peak` over `warmup` of it."""

    def __init__(
        self, peak: float = 1.0, delay: float = 0.0, warmup: float = 0.0, shape: str = "constant"
    ) -> None:
        Schedule(shape, warmup)  # It refuses what is wrong with those two.
        if isinstance(peak, bool) or not isinstance(peak, int | float) or not peak > 0:
            raise Refusal(f"peak is {peak!r}, but must be a number above 0.")
        if not isinstance(delay, int | float) or not 0 <= delay < 1 - warmup:
            raise Refusal(f"delay is {delay!r}, but must be a fraction of the run, and with warmup below 1.")
        self.peak, self.delay, self.warmup, self.shape = peak, delay, warmup, shape

    def __call__(self, step: int, steps: int) -> float:
        """The weight in the batch that follows `step` finished ones, in a run of `steps`."""
        waiting = int(self.delay * steps)
        factor = _factor(self.shape, step - waiting, int(self.warmup * steps), steps - waiting)
        return self.peak * factor if step >= waiting else 0.0


class SchedulerTable:
    """The rates and momenta that a scheduler of torch gives at each step, when stepped once per batch.

    The scheduler drives a spare optimiser, and what it sets there is noted. That makes it a function of the
    step, like `Schedule`: a checkpoint needs none of its state, and every rank gets the same values.
    """

    def __init__(self, spare: Optimizer, attach: Callable[[], LRScheduler], name: str) -> None:
        """`attach` makes the scheduler for `spare`, and `name` is for messages."""
        self._groups, self._name = spare.param_groups, name
        self._scheduler = attach()
        self._values = array("d", self._read())
        self._steps = 1
        self._fixed = self._other_settings()
        self._require_sound_rates(0)

    def settings_at(self, step: int) -> list[dict[str, Any]]:
        """For each parameter group, what to set for the batch that follows `step` finished ones."""
        if step >= self._steps:
            self._extend_to(step)
        width = 2 * len(self._groups)
        row = self._values[step * width : (step + 1) * width]
        found = []
        for place, group in enumerate(self._groups):
            rate, momentum = row[2 * place : 2 * place + 2]
            settings: dict[str, Any] = {"lr": rate}
            # OneCycleLR and CyclicLR leave this key if they cycle the momentum. Else that is the user's.
            if "max_momentum" in group:
                if "betas" in group:
                    settings["betas"] = (momentum, *group["betas"][1:])
                else:
                    settings["momentum"] = momentum
            found.append(settings)
        return found

    def _read(self) -> Iterator[float]:
        for group in self._groups:
            yield float(group["lr"])
            yield float(group["betas"][0] if "betas" in group else group.get("momentum") or 0)

    def _extend_to(self, step: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            while self._steps <= step:
                try:
                    self._scheduler.step()
                except Exception as error:
                    raise Refusal(f"{self._name} fails after step {self._steps}: {error}") from error
                self._require_sound_rates(self._steps)
                self._values.extend(self._read())
                self._steps += 1
        for (place, key), value in self._other_settings().items():
            if self._fixed.get((place, key), value) != value:
                raise Refusal(f"{self._name} changes {key}, but a schedule may change only the rate.")

    def _other_settings(self) -> dict[tuple[int, str], object]:
        return {
            (place, key): value
            for place, group in enumerate(self._groups)
            for key, value in group.items()
            if key not in ("params", "lr") and not (key in ("betas", "momentum") and "max_momentum" in group)
        }

    def _require_sound_rates(self, step: int) -> None:
        for group in self._groups:
            if not 0 <= group["lr"] < math.inf:
                raise Refusal(
                    f"{self._name} gives the rate {group['lr']} after step {step}, but it must be finite, "
                    "and not below 0."
                )


def _factor(shape: str, step: int, rising: int, steps: int) -> float:
    if step < rising:
        return (step + 1) / (rising + 1)
    return _SHAPES[shape]((step - rising) / (steps - rising))
