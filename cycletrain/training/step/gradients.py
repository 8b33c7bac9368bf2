"""Each loss term's own gradient, found now and then without changing the training."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from cycletrain.distributed.averaging import withholding_averages
from cycletrain.engine.fast.capture import Step
from cycletrain.engine.fast.undo import Snapshot
from cycletrain.engine.managed import Managed
from cycletrain.engine.meter import PREFIX, GradientMeter
from cycletrain.engine.tally import Tally
from cycletrain.errors import first_line
from cycletrain.losses.whole_batch import batch_is_split
from cycletrain.patching import replaced
from cycletrain.recipes import Recipe

logger = logging.getLogger(__name__)


@contextmanager
def metering(recipe: Recipe, meter: GradientMeter) -> Iterator[GradientMeter]:
    with replaced(recipe, "term_hook", meter.see), replaced(recipe.updater, "meter", meter):
        yield meter


class TermGradients:
    def __init__(self, recipe: Recipe, plain: Step, every: int | None) -> None:
        self._recipe, self._plain, self._every = recipe, plain, every
        self._managed = Managed(recipe.updater)
        self._period = math.lcm(
            *(term.every for each in recipe.network_setups.values() for term in each.terms)
        )

    def is_due(self, step: int) -> bool:
        """For the batch that follows `step` finished ones. It waits for one that has every lazy term."""
        if self._every is None or step % self._period:
            return False
        return step == 0 or (step + 1) % self._every < min(self._period, step + 1)

    def step(self) -> object:
        """The plain step, measured on its own graph."""
        with self._metering() as meter:
            result = self._plain()
        if meter.error is not None:
            self._give_up(meter.error)
        return result

    def rehearse(self) -> None:
        """Measure a plain step and undo it. A compiled step has no graph to measure, and rounds otherwise."""
        recipe, managed = self._recipe, self._managed
        buffers = Snapshot(recipe.buffers, on_host=False)
        try:
            with (
                self._metering() as meter,
                managed.withholding_steps(managed.abandon),
                replaced(recipe, "tally", Tally()),
            ):
                self._plain()
        finally:
            managed.abandon()
            buffers.restore()
        if meter.error is not None:
            raise meter.error

    def attempt(self, rehearsal: Step) -> None:
        try:
            rehearsal()
        except Exception as error:  # If it is the step's own, the step is about to raise it too.
            self._give_up(error)

    def not_finite(self) -> list[str]:
        """Each network/term whose gradient on the last batch is not finite. No other rank takes part."""
        with suppress(Exception), withholding_averages(), batch_is_split(None):
            self.rehearse()
        found: dict[str, None] = {}
        for name, count in self._recipe.tally.take().items():
            owner, is_norm, term = name.removeprefix(PREFIX).partition("/norm/")
            if is_norm and count.finite < count.seen:
                found[term.replace(".", "/") if "." in term else f"{owner}/{term}"] = None
        return list(found)

    def _metering(self) -> AbstractContextManager[GradientMeter]:
        recipe = self._recipe
        return metering(recipe, GradientMeter(recipe.updater, self._managed.parameters(), recipe.tally.add))

    def _give_up(self, error: Exception) -> None:
        self._every = None
        reason = first_line(error)
        logger.warning("The terms' gradients cannot be measured, so training goes on without: %s", reason)
