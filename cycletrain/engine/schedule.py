"""Schedules for learning rates and loss weights."""

import math
from collections.abc import Callable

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


def _factor(shape: str, step: int, rising: int, steps: int) -> float:
    if step < rising:
        return (step + 1) / (rising + 1)
    return _SHAPES[shape]((step - rising) / (steps - rising))
