"""Checks on how a run is going: skipped steps, a critic that has won, and work that a step leaves undone."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from cycletrain.config.settings import Settings
from cycletrain.engine.tally import Count
from cycletrain.engine.updater import MIN_LOSS_SCALE
from cycletrain.errors import Refusal
from cycletrain.recipes.base.recipe import USERS, Recipe
from cycletrain.training.build.job import Job
from cycletrain.training.build.recipe import untrained_parts
from cycletrain.training.callbacks.after_step import AfterStepCallback
from cycletrain.training.callbacks.metrics import LogMetrics
from cycletrain.training.callbacks.prepare import PrepareStep
from cycletrain.training.callbacks.validation import ScoreValidation
from cycletrain.training.hardware import loss_scale

logger = logging.getLogger(__name__)


class CheckHealth(AfterStepCallback):
    """Reads each logged row. It warns of what looks wrong, and stops a run whose steps keep being skipped."""

    def __init__(self, job: Job, prepare: PrepareStep, metrics: LogMetrics, scoring: ScoreValidation) -> None:
        self._job, self._prepare, self._metrics, self._scoring = job, prepare, metrics, scoring
        self._omissions: OmissionWatch | None = None

    def before_first_step(self, trainer: Trainer) -> None:
        recipe, step = self._job.recipe, trainer.global_step
        self._skips = SkipWatch(
            recipe, self._prepare.runner.terms_with_broken_gradients, step, trainer.max_steps
        )
        self._critic = CriticWatch(step)
        self._omissions = OmissionWatch(recipe, self._job.start.settings, step)

    def after_step(self, trainer: Trainer) -> None:
        assert self._omissions is not None
        if row := self._metrics.row_of(trainer.global_step):
            self._critic.check(row.step, row.counts)
            self._omissions.see_row(row.counts)
            self._skips.check(row.step, row.counts, loss_scale(trainer))
            if self._scoring.result:
                self._omissions.at_validation(row.step)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._omissions and self._scoring.result and trainer.state.fn == "fit":
            self._omissions.after_the_last_row()


# Above the 16 overflows that take a new fp16 loss scale from 65,536 down to 1.
MOST_SKIPPED = 25


class SkipWatch:
    """Stops a run whose gradients are not finite. It judges whole rows, so it never waits for the device."""

    def __init__(
        self, recipe: Recipe, broken_gradients: Callable[[], list[str]], step: int, steps: int
    ) -> None:
        self._recipe, self._broken_gradients, self._steps = recipe, broken_gradients, steps
        self._terms = {
            f"{name}/{term.name}": term for name, each in recipe.network_setups.items() for term in each.terms
        }
        self._step, self._skipped = step, int(recipe.skipped_steps)
        self._recently_skipped = 0
        self._warned: set[str] = set()

    def check(self, step: int, counts: Mapping[str, Count], loss_scale: float | None) -> None:
        total = int(self._recipe.skipped_steps)
        elapsed, skipped = step - self._step, total - self._skipped
        self._step, self._skipped = step, total
        self._recently_skipped = self._recently_skipped + skipped if 2 * skipped >= elapsed else 0
        broken = [name for name in self._terms if name in counts and counts[name].finite < counts[name].seen]

        # A short fp16 run may be spent on finding its loss scale. Any other that mostly skipped has failed.
        wasted = step == self._steps and 2 * total > step and (broken or loss_scale is None)
        collapsed = loss_scale is not None and loss_scale <= MIN_LOSS_SCALE
        if self._recently_skipped >= MOST_SKIPPED or wasted or collapsed:
            raise Refusal(
                f"Training stopped at step {step}, with {total} steps skipped: {self._cause(broken)} "
                "No skipped step changed the weights."
            )
        for name in broken:
            if name not in self._warned:
                self._warned.add(name)
                logger.warning("The loss term %s was not finite in some batch up to step %d.", name, step)

    def _cause(self, broken: list[str]) -> str:
        # Our own losses are finite for any images that a sound network gives.
        if any(type(self._terms[name].loss).__module__.startswith("cycletrain.") for name in broken):
            return (
                f"{_list_terms(broken)} not finite, because a network's output has blown up. "
                "Lower the learning rate, or if this is fp16, use precision=bf16 or fp32."
            )
        if broken:
            return f"{_list_terms(broken)} not finite. Mend that loss, or set its weight to 0."
        if steep := self._broken_gradients():
            return (
                f"{_list_terms(steep)} finite, but the gradient is not. "
                "Look for a square root, a fractional power or a logarithm at zero."
            )
        return "the loss terms are finite, but the gradients are not. Try precision=bf16 or fp32."


def _list_terms(names: list[str]) -> str:
    return f"the loss term {names[0]} is" if len(names) == 1 else f"the loss terms {', '.join(names)} are"


class OmissionWatch:
    """Warns, once each, of loss terms that are never computed and of networks that never move."""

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

    def at_validation(self, step: int) -> None:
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


PATIENCE = 200
"""Steps. A sound game passes through both states briefly."""
_WINNING_ACCURACY = 0.99
_LEAST_SPREAD = 1e-3

_ADVICE = {
    "won": "it tells real from fake without fail. Lower optim.critic.learning_rate, raise the weight of its "
    "penalty or of the adversarial term, or start from a better model with init_from.",
    "collapsed": "it gives every image the same score. Lower the weight of its penalty, or change "
    "optim.critic.learning_rate.",
}


class CriticWatch:
    """Warns of a critic that has won or collapsed, and so no longer teaches the generator."""

    def __init__(self, step: int) -> None:
        self._last_absent = dict.fromkeys(_ADVICE, step)

    def check(self, step: int, counts: Mapping[str, Count]) -> None:
        if "critic/accuracy" not in counts:
            return
        collapsed = counts["critic/spread"].mean < _LEAST_SPREAD
        states = {"collapsed": collapsed, "won": counts["critic/accuracy"].mean > _WINNING_ACCURACY}
        for state, since in list(self._last_absent.items()):
            if not states[state]:
                self._last_absent[state] = step
            elif step - since >= PATIENCE:
                logger.warning("The critic has %s: since step %d %s", state, since, _ADVICE[state])
                del self._last_absent[state]
