"""Learning-rate schedules."""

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
        rising = int(self.warmup * steps)
        if step < rising:
            return (step + 1) / (rising + 1)
        return _SHAPES[self.shape]((step - rising) / (steps - rising))
