"""The leader's work between steps: logging, validating and saving."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from cycletrain.config.references import interpolations
from cycletrain.config.settings import Settings, seconds_of
from cycletrain.engine.meter import PREFIX as GRADIENTS
from cycletrain.files import replacing
from cycletrain.recipes.base.recipe import USERS
from cycletrain.reports.report import write_report
from cycletrain.reports.verdict import MADE_LR, compare_with_baselines
from cycletrain.runs.checkpoint import RECORD_KEY, Record
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.metrics_file import MetricsFile, read_rows
from cycletrain.training.build.job import Job
from cycletrain.training.build.plugins import IN_VALIDATION, written
from cycletrain.training.callbacks.health import CriticWatch, OmissionWatch, SkipWatch
from cycletrain.training.callbacks.progress import ProgressBar, Stopwatch
from cycletrain.training.loggers import WandbRunLogger
from cycletrain.training.results import (
    Patience,
    beats_best,
    describe_scores,
    needs_its_monitor,
    require_monitor,
    write_results,
)
from cycletrain.training.step.runner import StepRunner
from cycletrain.training.validator import Validation, Validator
from cycletrain.training.watch import user_validation

logger = logging.getLogger(__name__)

_MANY_PIXELS = 5 * 10**6


class Recorder:
    def __init__(
        self,
        job: Job,
        settings: Settings,
        validator: Validator,
        tracker: WandbRunLogger,
        loggers: list[Logger],
        record: Record,
    ) -> None:
        self._job, self._recipe, self._hardware, self.loggers = job, job.recipe, job.hardware, loggers
        self.settings, self._validator, self._tracker, self._record = settings, validator, tracker, record
        self._folder = RunFolder(Path(settings.run_dir))
        # The copy that Lightning gives to loggers. It has no public setter.
        self._hide_variables(vars(job.recipe).get("_hparams_initial", {}))
        kept = job.start.step if job.start.checkpoint else -1
        self._metrics = MetricsFile(self._folder.metrics, kept)
        self._errors = MetricsFile(self._folder.gradient_errors, kept) if settings.bug else None
        tracker.catch_up(rows := read_rows(self._folder.metrics))
        self.patience = Patience(settings, rows)
        self.stopped_by = "patience" if self.patience.at_an_end else None
        """What has ended the run before its last step, if not a signal."""
        self._deadline = time.monotonic() + seconds_of(settings.max_time) if settings.max_time else None
        self._stopwatch = Stopwatch(job.hardware.device, record["timed_steps"], record["timed_seconds"])
        self._progress: ProgressBar | None = None
        self._stepper: StepRunner | None = None
        self.omissions = OmissionWatch(job.recipe, settings, job.start.step)
        self.scores: dict[str, float] = {}
        """Of the weights that were saved last."""

    def begin(self, trainer: Trainer, stepper: StepRunner) -> None:
        step, steps, self._stepper = trainer.global_step, self.settings.steps, stepper
        self._skips = SkipWatch(self._recipe, stepper.terms_with_broken_gradients, step, steps)
        self._critic = CriticWatch(step)
        for each in self.loggers:
            each.log_hyperparams(self.settings.stored())
        self._progress = ProgressBar(step, steps)
        self._stopwatch.start(steps - step)

    def validate_the_start(self, trainer: Trainer) -> None:
        """So that the given weights compete for `best/`, and a faulty hook or monitor shows now."""
        settings, fresh = self.settings, trainer.global_step == 0
        tuning = fresh and (settings.init_from or settings.weights)
        hooked = fresh and written([self._recipe], IN_VALIDATION)
        if (
            tuning
            or hooked
            or (needs_its_monitor(settings) and settings.monitor not in self._validator.names)
        ):
            validation = self.validate(trainer, sanity_check=not tuning)
            require_monitor(settings, validation.scores)
            if tuning and validation.scores:
                self.log(trainer, {}, validation)

    def is_out_of_time(self) -> bool:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self.stopped_by = "max_time"
        return self.stopped_by is not None

    def count_step(self, step: int) -> None:
        assert self._progress is not None and self._stepper is not None
        if self._errors and self._stepper.errors:
            self._errors.append(step, self._stepper.errors)
        self._stopwatch.count_step()
        self._progress.advance()

    def training_values(self, step: int) -> dict[str, float]:
        """Since the last row. It stops a run whose steps keep being skipped."""
        assert self._progress is not None
        counts, loss_scale = self._recipe.tally.take(), self._hardware.loss_scale()
        means = {name: count.mean for name, count in sorted(counts.items())}
        own = {name.removeprefix(USERS): means.pop(name) for name in list(means) if name.startswith(USERS)}
        values = {
            name if name.startswith(GRADIENTS) else f"train/{name}": mean for name, mean in means.items()
        }
        for name, rate in self._recipe.updater.rates_used.items():
            values[f"train/{name}/learning_rate"] = rate
        values["train/loss_scale"] = loss_scale or 1.0
        values["train/skipped_steps"] = int(self._recipe.skipped_steps)
        for name, mean in own.items():
            name = name.removeprefix("train/")
            values[f"train/own/{name}" if f"train/{name}" in values else f"train/{name}"] = mean
        user_validation.show_to_callbacks(self._recipe.trainer, values | own)
        self._progress.show(values)
        self._critic.check(step, counts)
        self.omissions.see_row(counts)
        try:
            self._skips.check(step, counts, loss_scale)
        except Exception:
            self.log(self._recipe.trainer, values, None)
            raise
        return values

    def validate(self, trainer: Trainer, *, sanity_check: bool = False) -> Validation:
        with self._stopwatch.paused():
            self.omissions.before_validation(trainer.global_step)
            ours = self._validator.validate(self._recipe.results())
            own = user_validation.validate(
                trainer, self._recipe, self._job.data.validation_batches, ours.scores, sanity_check
            )
            return replace(ours, scores=ours.scores | own)

    def log(self, trainer: Trainer, row: dict[str, float], validation: Validation | None) -> None:
        step, row = trainer.global_step, row | (validation.scores if validation else {})
        self._metrics.append(step, row)
        for each in self.loggers:
            each.log_metrics(row, step)
        if validation is None:
            self._tracker.log(step, row, None)
            return
        with self._stopwatch.paused():
            self._tracker.log(step, row, validation)
            made_lr = self._job.data.learned_validation
            logger.info(
                "Step %d: %s", step, describe_scores(validation.scores, self.settings.monitor, made_lr)
            )
            # Scores on made LR rise as the degenerator blurs less, so they do not say which step is best.
            if made_lr or beats_best(self.settings, self._folder, step, validation.scores):
                write_results(
                    self._folder.best, self._recipe, self.settings, validation.scores, self._facts(step)
                )
            self._show(step, validation)
        self.patience.see(step, validation.scores)
        if self.patience.at_an_end:
            self.stopped_by, trainer.should_stop = "patience", True

    def save(self, trainer: Trainer, validation: Validation | None) -> None:
        with self._stopwatch.paused():
            if trainer.should_stop and not self.stopped_by:
                self.stopped_by = "callback"
            trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
            self.publish(trainer.global_step, validation)
            for each in self.loggers:
                each.save()

    def save_before_a_long_validation(self, trainer: Trainer) -> None:
        if self._job.data.validation.pixels > _MANY_PIXELS:
            with self._stopwatch.paused():
                trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)

    def sign(self, checkpoint: dict[str, Any]) -> None:
        timing = {"timed_steps": self._stopwatch.steps, "timed_seconds": self._stopwatch.seconds}
        checkpoint[RECORD_KEY] = {**self._record, **timing}
        self._hide_variables(checkpoint.get("hyper_parameters", {}))
        checkpoint["tally"] = self._recipe.tally.state_dict()

    def publish(self, step: int, validation: Validation | None = None) -> None:
        """Write the weights as they are now, and their scores."""
        if validation is None:
            validation = self._validator.validate(self._recipe.results())
            # What only `validation_step` computes is kept, if these are the weights that it was for.
            row = read_rows(self._folder.metrics).get(step, {})
            logged = {name: value for name, value in row.items() if name.startswith("val/")}
            validation = replace(validation, scores=logged | validation.scores)
            self._show(step, validation)
        self.scores = validation.scores
        stopped_by = self.stopped_by if step < self.settings.steps else None
        facts = self._facts(step) | ({"stopped_by": stopped_by} if stopped_by else {})
        write_results(self._folder, self._recipe, self.settings, self.scores, facts)
        self._tracker.upload(final=step == self.settings.steps or stopped_by is not None)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()

    def _hide_variables(self, hyperparameters: dict[str, Any]) -> None:
        """A recipe that calls `save_hyperparameters` has kept the values of its arguments' references."""
        arguments = self._record["config"]["recipe"]
        for name in {place[0] for place, _ in interpolations(arguments)} & hyperparameters.keys():
            hyperparameters[name] = arguments[name]

    def _facts(self, step: int) -> dict[str, object]:
        return {
            "steps": step,
            "skipped_steps": int(self._recipe.skipped_steps),
            "loss_scale": self._hardware.loss_scale() or 1.0,
            "steps_per_second": self._stopwatch.steps_per_second,
            "device": self._hardware.name,
            "precision": self._hardware.precision,
            "compiled": bool(self._stepper and self._stepper.compiled),
            "captured": bool(self._stepper and self._stepper.captured),
            **({"made_lr": True} if self._job.data.learned_validation else {}),
        }

    def _show(self, step: int, validation: Validation) -> None:
        networks = list(self._recipe.owned_optimizers)
        shown = validation.scores, validation.images, validation.samples, validation.kernel
        data = self._job.data
        warning = compare_with_baselines(validation.scores, self.settings)
        caution = " ".join(filter(None, (warning, MADE_LR * data.learned_validation)))
        write_report(self.settings, networks, step, *shown, calibration=data.calibration, caution=caution)
        if validation.kernel:
            with replacing(self._folder.kernel) as file:
                validation.kernel.save(file, "PNG")
