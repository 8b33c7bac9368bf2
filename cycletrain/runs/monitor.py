"""What happens between steps: logging, validating, saving and stopping, each at its interval."""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cycletrain.engine.meter import PREFIX as GRADIENTS
from cycletrain.recipes import Recipe
from cycletrain.recipes.stepper import Stepper
from cycletrain.runs.checkpoint import RECORD_KEY, Record
from cycletrain.runs.folder import RunFolder, replacing
from cycletrain.runs.hardware import Hardware
from cycletrain.runs.interruption import Interruption
from cycletrain.runs.metrics_file import MetricsFile
from cycletrain.runs.pages.report import write_report
from cycletrain.runs.progress import ProgressBar, Stopwatch
from cycletrain.runs.referee import Referee
from cycletrain.runs.results import write_results
from cycletrain.runs.settings import Settings
from cycletrain.runs.tracking import Tracker
from cycletrain.runs.validation import Validation, Validator
from cycletrain.runs.watchdog import Watchdog

logger = logging.getLogger(__name__)


class Monitor(Callback):
    """One callback, because the order matters: a checkpoint must follow the row of its step."""

    def __init__(
        self,
        recipe: Recipe,
        stepper: Stepper,
        settings: Settings,
        hardware: Hardware,
        validator: Validator,
        tracker: Tracker,
        record: Record,
        step: int,
    ) -> None:
        self._recipe, self._settings, self._hardware = recipe, settings, hardware
        self._validator, self._tracker, self._record = validator, tracker, record
        self._stepper = stepper
        self._folder = RunFolder(Path(settings.run_dir))
        self._metrics = MetricsFile(self._folder.metrics, step)
        self._stopwatch = Stopwatch(hardware.device, record["timed_steps"], record["timed_seconds"])
        self._progress: ProgressBar | None = None
        self.interruption = Interruption()
        self.scores: dict[str, float] = {}
        """Of the weights that were saved last."""

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        step, steps = trainer.global_step, self._settings.steps
        self._watchdog = Watchdog(self._recipe, self._stepper.plain, step, steps)
        self._referee = Referee(step)
        self._progress = ProgressBar(step, steps)
        self._stopwatch.start(steps - step)
        # Here, after Lightning has installed its own handlers.
        self.interruption.listen()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        assert self._progress is not None
        step, settings = trainer.global_step, self._settings
        self._stopwatch.count_step()
        self._progress.advance()
        stopping = self.interruption.signal is not None
        last = step == settings.steps
        validating = last or step % settings.validate_every == 0

        validation = None
        if (
            validating
            or step == 1
            or step % settings.log_every == 0
            or self._stepper.measuring.is_due(step - 1)
        ):
            row = self._training_values(step)
            self._progress.show(row)
            if validating:
                with self._stopwatch.paused():
                    validation = self._validator.validate(self._recipe.results())
                    self._log(step, row | validation.scores, validation)
            else:
                self._log(step, row, None)
        if stopping or last or step % settings.checkpoint_every == 0:
            with self._stopwatch.paused():
                trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
                self.publish(step, validation)
        if stopping:
            trainer.should_stop = True

    def on_save_checkpoint(self, _: Trainer, __: LightningModule, checkpoint: dict[str, Any]) -> None:
        timing = {"timed_steps": self._stopwatch.steps, "timed_seconds": self._stopwatch.seconds}
        checkpoint[RECORD_KEY] = {**self._record, **timing}

    def on_train_end(self, *_: Any) -> None:
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    def publish(self, step: int, validation: Validation | None = None) -> None:
        """Write the weights as they are now, and their scores."""
        if validation is None:
            validation = self._validator.validate(self._recipe.results())
            self._show(step, validation)
        self.scores = validation.scores
        facts = {
            "steps": step,
            "skipped_steps": int(self._recipe.skipped_steps),
            "loss_scale": self._hardware.loss_scale() or 1.0,
            "steps_per_second": self._stopwatch.steps_per_second,
            "device": self._hardware.name,
            "precision": self._hardware.precision,
            "compiled": self._stepper.compiled,
            "captured": self._stepper.captured,
        }
        write_results(self._recipe, self._settings, self.scores, facts)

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
        write_report(self._settings, list(self._recipe.learners), step, validation)
        if validation.kernel:
            with replacing(self._folder.kernel) as file:
                validation.kernel.save(file, "PNG")

    def _close(self) -> None:
        self.interruption.stop_listening()
        if self._progress is not None:
            self._progress.close()


def describe_scores(scores: dict[str, float]) -> str:
    return (
        f"PSNR {scores['val/psnr']:.2f} dB, SSIM {scores['val/ssim']:.4f} "
        f"(bicubic: {scores['val/bicubic_psnr']:.2f} dB, {scores['val/bicubic_ssim']:.4f})"
    )
