"""Warnings about what a recipe's step leaves undone, which shows only once it has run."""

import logging
from collections.abc import Mapping

from cycletrain.config.settings import Settings
from cycletrain.engine.tally import Count
from cycletrain.recipes.base.recipe import USERS, Recipe
from cycletrain.training.build.recipe import untrained_parts

logger = logging.getLogger(__name__)


class OmissionWatch:
    """It says each thing once."""

    def __init__(self, recipe: Recipe, settings: Settings, first_step: int) -> None:
        self._recipe, self._settings, self._first_step = recipe, settings, first_step
        setups = recipe.network_setups.items()
        self._uncomputed = {f"{name}/{term.name}": term.every for name, each in setups for term in each.terms}
        self._unmoved = [name for name, each in setups if each.optimization]
        self._said: set[str] = set()

    def see_row(self, counts: Mapping[str, Count]) -> None:
        recipe, accumulate = self._recipe, self._settings.accumulate
        norms = {
            name: counts[key].mean for name in recipe.comparisons if (key := f"{name}/grad_norm") in counts
        }
        self._unmoved = [name for name in self._unmoved if norms.get(name, 0) == 0]
        for name in counts:
            self._uncomputed.pop(name, None)
        if accumulate > 1 and recipe.updater.used and not recipe.updater.in_parts:
            self._say(
                f"accumulate={accumulate} has no effect: the step does not loop over self.parts(batch)."
            )

    def before_validation(self, step: int) -> None:
        """Later than a row, because a step may take its networks in turns."""
        made = step - self._first_step
        for problem in untrained_parts(self._recipe):
            self._say(problem)
        if due := [name for name, every in self._uncomputed.items() if made >= every]:
            self._uncomputed = {name: every for name, every in self._uncomputed.items() if name not in due}
            logger.warning(
                "The step has not computed these terms under `losses`: %s. Pass their pairs to self.total, "
                "or set their weights to 0.",
                ", ".join(due),
            )
        if made > 1 and self._unmoved:
            logger.warning(
                "In %d steps, no gradient has moved these networks: %s. Each needs a backward and a step. "
                "To hold one still on purpose, name it in freeze.",
                made,
                ", ".join(self._unmoved),
            )
            self._unmoved = []

    def after_the_last_row(self) -> None:
        if late := [name.removeprefix(USERS) for name in self._recipe.tally.take() if name.startswith(USERS)]:
            self._say(
                f"These were logged after the last row, and are not kept: {', '.join(late)}. "
                "A run is one epoch, so on_train_epoch_end comes only at its end."
            )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)
