"""The leader's work between steps: logging, validating and saving."""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from cycletrain.engine.meter import PREFIX as GRADIENTS
from cycletrain.runs.checkpoint import RECORD_KEY, Record
from cycletrain.runs.folder import RunFolder, replacing
from cycletrain.runs.job import Job
from cycletrain.runs.metrics_file import MetricsFile
from cycletrain.runs.pages.report import write_report
from cycletrain.runs.progress import ProgressBar, Stopwatch
from cycletrain.runs.referee import Referee
from cycletrain.runs.results import beats_best, write_results
from cycletrain.runs.settings import Settings
from cycletrain.runs.tracking import Tracker
from cycletrain.runs.validation import Validation, Validator
from cycletrain.runs.watchdog import Watchdog

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self, job: Job, settings: Settings, validator: Validator, tracker: Tracker, record: Record
    ) -> None:
        self._recipe, self._stepper, self._hardware = job.recipe, job.stepper, job.hardware
        self.settings, self._validator, self._tracker, self._record = settings, validator, tracker, record
        self._folder = RunFolder(Path(settings.run_dir))
        self._metrics = MetricsFile(self._folder.metrics, job.start.step)
        self._stopwatch = Stopwatch(job.hardware.device, record["timed_steps"], record["timed_seconds"])
        self._progress: ProgressBar | None = None
        self.scores: dict[str, float] = {}
        """Of the weights that were saved last."""

    def begin(self, step: int) -> None:
        steps = self.settings.steps
        self._watchdog = Watchdog(self._recipe, self._stepper.plain, step, steps)
        self._referee = Referee(step)
        self._progress = ProgressBar(step, steps)
        self._stopwatch.start(steps - step)

    def count_step(self) -> None:
        assert self._progress is not None
        self._stopwatch.count_step()
        self._progress.advance()

    def attend(self, trainer: Trainer, *, logging: bool, validating: bool, saving: bool) -> None:
        """In this order, so that all that a checkpoint's step has to show is written before it is."""
        assert self._progress is not None
        step, validation = trainer.global_step, None
        if logging:
            row = self._training_values(step)
            self._progress.show(row)
            if validating:
                with self._stopwatch.paused():
                    validation = self._validator.validate(self._recipe.results())
                    self._log(step, row | validation.scores, validation)
                    if beats_best(self._folder, validation.scores):
                        write_results(
                            self._folder.best,
                            self._recipe,
                            self.settings,
                            validation.scores,
                            self._facts(step),
                        )
            else:
                self._log(step, row, None)
        if saving:
            with self._stopwatch.paused():
                trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
                self.publish(step, validation)

    def sign(self, checkpoint: dict[str, Any]) -> None:
        timing = {"timed_steps": self._stopwatch.steps, "timed_seconds": self._stopwatch.seconds}
        checkpoint[RECORD_KEY] = {**self._record, **timing}

    def publish(self, step: int, validation: Validation | None = None) -> None:
        """Write the weights as they are now, and their scores."""
        if validation is None:
            validation = self._validator.validate(self._recipe.results())
            self._show(step, validation)
        self.scores = validation.scores
        write_results(self._folder, self._recipe, self.settings, self.scores, self._facts(step))

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()

    def _facts(self, step: int) -> dict[str, object]:
        return {
            "steps": step,
            "skipped_steps": int(self._recipe.skipped_steps),
            "loss_scale": self._hardware.loss_scale() or 1.0,
            "steps_per_second": self._stopwatch.steps_per_second,
            "device": self._hardware.name,
            "precision": self._hardware.precision,
            "compiled": self._stepper.compiled,
            "captured": self._stepper.captured,
        }

    def _training_values(self, step: int) -> dict[str, float]:
        counts, loss_scale = self._recipe.tally.take(), self._hardware.loss_scale()
        values = {
            name if name.startswith(GRADIENTS) else f"train/{name}": count.mean
            for name, count in sorted(counts.items())
        }
        self._referee.check(step, counts)
        for name, learner in self._recipe.learners.items():
            values[f"train/{name}/learning_rate"] = learner.learning_rate(step - 1)
        values["train/loss_scale"] = loss_scale or 1.0
        values["train/skipped_steps"] = int(self._recipe.skipped_steps)
        try:
            self._watchdog.check(step, counts, loss_scale)
        except Exception:
            self._log(step, values, None)
            raise
        return values

    def _log(self, step: int, row: dict[str, float], validation: Validation | None) -> None:
        self._metrics.append(step, row)
        self._tracker.log(step, row, validation)
        if validation:
            self._show(step, validation)
            logger.info("Step %d: %s", step, describe_scores(validation.scores))

    def _show(self, step: int, validation: Validation) -> None:
        write_report(self.settings, list(self._recipe.learners), step, validation)
        if validation.kernel:
            with replacing(self._folder.kernel) as file:
                validation.kernel.save(file, "PNG")


def describe_scores(scores: dict[str, float]) -> str:
    return (
        f"PSNR {scores['val/psnr']:.2f} dB, SSIM {scores['val/ssim']:.4f} "
        f"(bicubic: {scores['val/bicubic_psnr']:.2f} dB, {scores['val/bicubic_ssim']:.4f})"
    )
