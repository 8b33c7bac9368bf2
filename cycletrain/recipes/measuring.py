"""Measuring each term's gradient now and then, without changing the training."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cycletrain.engine.capture import Step
from cycletrain.engine.meter import GradientMeter
from cycletrain.engine.tally import Tally
from cycletrain.errors import first_line
from cycletrain.recipes.base import Recipe

logger = logging.getLogger(__name__)


class Measuring:
    def __init__(self, recipe: Recipe, plain: Step, every: int | None) -> None:
        self._recipe, self._plain, self._every = recipe, plain, every
        self._period = math.lcm(*(term.every for each in recipe.learners.values() for term in each.terms))

    def is_due(self, step: int) -> bool:
        """For the batch that follows `step` finished ones. It waits for one that has every lazy term."""
        if self._every is None or step % self._period:
            return False
        return step == 0 or (step + 1) % self._every < min(self._period, step + 1)

    def step(self) -> None:
        """The plain step, measured on its own graph."""
        with self._metering():
            self._plain()

    def rehearse(self) -> None:
        """Measure a plain step and undo it. A compiled step has no graph to measure, and rounds otherwise."""
        recipe, tally = self._recipe, self._recipe.tally
        buffers = {buffer: buffer.clone() for buffer in recipe.buffers()}
        try:
            with self._metering(), recipe.updater.withholding_steps(recipe.updater.abandon):
                recipe.tally = Tally()
                self._plain()
        except torch.OutOfMemoryError as error:
            self._give_up(error)
        finally:
            recipe.tally = tally
            recipe.updater.abandon()
            with torch.no_grad():
                for buffer, value in buffers.items():
                    buffer.copy_(value)

    @contextmanager
    def _metering(self) -> Iterator[None]:
        recipe = self._recipe
        parameters = {
            owner: [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for owner, optimizer in recipe.owned_optimizers.items()
        }
        meter = GradientMeter(recipe.updater, parameters, recipe.tally.add)
        recipe.term_hook, recipe.updater.meter = meter.see, meter
        try:
            yield
        finally:
            recipe.term_hook = recipe.updater.meter = None
        if meter.error is not None:
            self._give_up(meter.error)

    def _give_up(self, error: Exception) -> None:
        self._every = None
        reason = first_line(error)
        logger.warning("The terms' gradients cannot be measured, so training goes on without: %s", reason)
