"""The doctor as a Lightning callback."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cycletrain.doctor.context import Doctor
from cycletrain.doctor.findings import Finding


class DoctorCallback(Callback):
    """Watches the first `steps` steps of a fit, prints a report, and lets the fit go on unwatched."""

    def __init__(self, steps: int = 20, *, ignore: Iterable[str] = (), quiet: bool = False) -> None:
        self._doctor = Doctor(steps, ignore=ignore, quiet=quiet)
        self._watching = False

    @property
    def findings(self) -> list[Finding]:
        return self._doctor.findings

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Before the optimisers are made, so that their lines are known.
        if stage == "fit" and trainer.is_global_zero:
            self._doctor.__enter__()
            self._watching = True

    def on_train_batch_end(self, *_: Any) -> None:
        if self._watching and self._doctor.has_seen_enough():
            self._doctor.stopped = True
            self._finish(None)

    def on_fit_end(self, *_: Any) -> None:
        self._finish(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None) -> None:
        if self._watching:
            self._watching = False
            self._doctor.__exit__(None if error is None else type(error), error, None)
