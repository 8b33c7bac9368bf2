"""What falls due between steps. Every rank follows it, and the leader's monitor does the work."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cycletrain.engine.tally import Count
from cycletrain.runs.interruption import Interruption
from cycletrain.runs.job import Job
from cycletrain.runs.monitor import Monitor


class Agenda(Callback):
    def __init__(self, job: Job, monitor: Monitor | None) -> None:
        self._job, self._monitor = job, monitor
        self._interruption = Interruption()
        self.signal = 0
        """The one that stopped the run, on whichever rank it arrived."""

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        if self._monitor:
            self._monitor.begin(trainer.global_step)
        else:
            self._job.recipe.tally.take()  # The checkpoint's sums are the leader's to carry on.
        # Here, after Lightning has installed its own handlers.
        self._interruption.listen()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        job, step, settings = self._job, trainer.global_step, self._job.start.settings
        self.signal = job.cluster.highest(self._interruption.signal or 0)
        last = step == settings.steps
        validating = last or step % settings.validate_every == 0
        logging = validating or step == 1 or step % settings.log_every == 0
        logging |= job.stepper.measuring.is_due(step - 1)
        saving = last or self.signal != 0 or step % settings.checkpoint_every == 0
        if self._monitor:
            self._monitor.count_step()
        if logging or saving:
            self._pool_tallies()
            with job.cluster.together():
                if self._monitor:
                    self._monitor.attend(trainer, logging=logging, validating=validating, saving=saving)
        trainer.should_stop = self.signal != 0

    def on_save_checkpoint(self, _: Trainer, __: LightningModule, checkpoint: dict[str, Any]) -> None:
        assert self._monitor is not None
        self._monitor.sign(checkpoint)

    def on_train_end(self, *_: Any) -> None:
        self._interruption.stop_listening()
        if self._monitor:
            self._monitor.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _pool_tallies(self) -> None:
        tally, device = self._job.recipe.tally, self._job.hardware.device
        others = self._job.cluster.gather({} if self._monitor else tally.take())[1:]
        for counts in others if self._monitor else ():
            tally.absorb({name: Count(*count) for name, count in counts.items()}, device)
