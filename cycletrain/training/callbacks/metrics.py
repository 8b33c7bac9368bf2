"""Gives the Trainer's loggers one row for each logged step, with its training and validation metrics."""

from typing import NamedTuple

from lightning.pytorch import LightningModule, Trainer

from cycletrain.engine.meter import PREFIX as GRADIENTS
from cycletrain.engine.tally import Count
from cycletrain.recipes.base.recipe import USERS
from cycletrain.training.build.job import Job
from cycletrain.training.callbacks.after_step import AfterStepCallback
from cycletrain.training.callbacks.prepare import PrepareStep
from cycletrain.training.callbacks.validation import ScoreValidation, show_to_callbacks
from cycletrain.training.hardware import loss_scale
from cycletrain.training.loggers import RowLogger
from cycletrain.training.results import starts_from_weights
from cycletrain.training.step.runner import StepRunner


class TrainingRow(NamedTuple):
    step: int
    values: dict[str, float]
    counts: dict[str, Count]
    """What the values are the means of."""


def is_logged(trainer: Trainer, runner: StepRunner) -> bool:
    """Whether the step just made gets a row, even if it is not validated."""
    step, every = trainer.global_step, vars(trainer)["log_every_n_steps"]
    return step == 1 or bool(every and step % every == 0) or runner.gradients.is_due(step - 1)


class LogMetrics(AfterStepCallback):
    """Logs the means of all steps since the last row. They stay on the device until then."""

    def __init__(self, job: Job, prepare: PrepareStep, scoring: ScoreValidation) -> None:
        self._recipe, self._settings = job.recipe, job.start.settings
        self._prepare, self._scoring = prepare, scoring
        self._row: TrainingRow | None = None

    def row_of(self, step: int) -> TrainingRow | None:
        return self._row if self._row and self._row.step == step else None

    def before_first_step(self, trainer: Trainer) -> None:
        self._row = None
        for logger in trainer.loggers:
            logger.log_hyperparams(self._settings.stored())
        validation = self._scoring.result
        if validation and validation.scores and starts_from_weights(self._settings):
            _log(trainer, validation.scores)

    def on_validation_start(self, trainer: Trainer, _: LightningModule) -> None:
        if self._stepped and trainer.state.fn == "fit":  # A callback may monitor a training metric.
            self._take_row(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if is_logged(trainer, self._prepare.runner) and not self.row_of(trainer.global_step):
            self._take_row(trainer)
        if row := self.row_of(trainer.global_step):
            _log(trainer, row.values | (self._scoring.result.scores if self._scoring.result else {}))

    def _take_row(self, trainer: Trainer) -> None:
        counts = self._recipe.tally.take()
        means = {name: count.mean for name, count in sorted(counts.items())}
        own = {name.removeprefix(USERS): means.pop(name) for name in list(means) if name.startswith(USERS)}
        values = {
            name if name.startswith(GRADIENTS) else f"train/{name}": mean for name, mean in means.items()
        }
        for name, rate in self._recipe.updater.rates_used.items():
            values[f"train/{name}/learning_rate"] = rate
        values["train/loss_scale"] = loss_scale(trainer) or 1.0
        values["train/skipped_steps"] = int(self._recipe.skipped_steps)
        for name, mean in own.items():
            name = name.removeprefix("train/")
            values[f"train/own/{name}" if f"train/{name}" in values else f"train/{name}"] = mean
        show_to_callbacks(trainer, values | own)
        self._row = TrainingRow(trainer.global_step, values, counts)


def _log(trainer: Trainer, values: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(values, trainer.global_step)
        if isinstance(logger, RowLogger):
            logger.end_row(trainer.global_step)
