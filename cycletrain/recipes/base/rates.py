"""Who sets a network's learning rate: the config's schedule, until the user's own code does."""

import logging
from collections.abc import Callable

from torch.optim import Optimizer

logger = logging.getLogger(__name__)

# In a parameter group, so that a checkpoint holds it. It is None once the user's code has set the rate.
_LAST_SET = "scheduled_lr"


class ScheduledRates:
    """Sets each parameter group's rate to the one that it was made with, times the schedule's factor.

    A group is left alone for good once a scheduler is attached to it, or its rate has been changed between
    one step and the next.
    """

    def __init__(self, network: str, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        self._network, self._optimizer, self._factor = network, optimizer, factor
        self._peaks: list[float] = []
        self._note_new_groups()

    def follow_schedule(self, step: int) -> None:
        """Before the batch that follows `step` finished ones, and before its hooks."""
        self._note_new_groups()
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            last_set = group.get(_LAST_SET, group["lr"])  # An older checkpoint has none.
            # Every scheduler of torch leaves `initial_lr`, though it may not change the rate for a while.
            if last_set == group["lr"] and "initial_lr" not in group:
                group["lr"] = group[_LAST_SET] = peak * self._factor(step)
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
        return [peak * self._factor(step) for peak in self._peaks]

    def _note_new_groups(self) -> None:
        for group in self._optimizer.param_groups[len(self._peaks) :]:
            self._peaks.append(float(group["lr"]))
            group.setdefault(_LAST_SET, group["lr"])
