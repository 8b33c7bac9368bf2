"""The order of a step: draw, prepare, update, measure, log, validate, save.

Every rank follows it, and only the leader has a recorder. A user's hooks run between its three parts.
"""

from lightning.pytorch import Trainer

from cycletrain.training.build.job import Job
from cycletrain.training.interruption import Interruption
from cycletrain.training.step.runner import StepRunner
from cycletrain.training.watch.pooling import pool
from cycletrain.training.watch.recorder import Recorder


class Loop:
    def __init__(self, job: Job, recorder: Recorder | None, interruption: Interruption | None = None) -> None:
        self.job, self.recorder, self.interruption = job, recorder, interruption or Interruption()
        self.stepper: StepRunner
        self._enough = False
        self.signal = 0
        """The one that stopped the run, on whichever rank it arrived."""

    def begin(self, trainer: Trainer) -> None:
        with self.job.cluster.together():
            if self.recorder:
                self.recorder.begin(trainer, self.stepper)
                self.recorder.validate_the_start(trainer)
        if self.job.cluster.size > 1:
            self._share_rates()
        # A callback's wish is heard after the first step, which saves. Patience may have ended already.
        self._enough = trainer.should_stop
        trainer.should_stop = self.job.cluster.highest(bool(self.recorder and self.recorder.stopped_by)) > 0

    def before_step(self, step: int) -> None:
        self.job.data.batches.seek(step)  # Draw.
        self.job.recipe.prepare(step)  # Prepare the learning rates and the random state.

    def make_step(self, step: int) -> object:
        for rates in self.job.recipe.scheduled_rates.values():
            rates.keep_for_one_step()
        return self.stepper(step)  # Update, and now and then measure each term's gradient.

    def after_step(self, trainer: Trainer) -> None:
        cluster, recorder, step, settings = (
            self.job.cluster,
            self.recorder,
            trainer.global_step,
            self.job.start.settings,
        )
        trainer.should_stop |= self._enough
        enough = trainer.should_stop or bool(recorder and recorder.is_out_of_time())
        wish = cluster.highest(2 * self.interruption.received() + enough)
        self.signal, last = wish // 2, step == settings.steps or wish == 1
        validating = last or step % settings.validate_every == 0
        logging = (
            validating
            or step == 1
            or step % settings.log_every == 0
            or self.stepper.gradients.is_due(step - 1)
        )
        saving = wish > 0 or last or step % settings.checkpoint_every == 0

        if recorder:
            recorder.count_step(step)
        if validating or saving:
            self.stepper.release_graphs()
        if logging or saving:
            pool(self.job, histories=validating or saving)
            with cluster.together():
                if recorder:
                    if validating:
                        recorder.save_before_a_long_validation(trainer)
                    row = recorder.training_values(step) if logging else {}
                    validation = recorder.validate(trainer) if validating else None
                    if logging:
                        recorder.log(trainer, row, validation)
                    # Last, so that all that a checkpoint's step has to show is written before it is.
                    if saving or trainer.should_stop:
                        recorder.save(trainer, validation)
        if validating and cluster.size > 1:
            self._share_rates()
        # Patience or a callback may have seen the scores, and had enough.
        trainer.should_stop = wish > 0 or (validating and cluster.highest(trainer.should_stop) > 0)

    def _share_rates(self) -> None:
        """The leader validates alone, and a hook may have set a learning rate there."""
        optimizers = self.job.recipe.owned_optimizers.values()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        leaders, *_ = self.job.cluster.gather([float(group["lr"]) for group in groups])
        for group, rate in zip(groups, leaders, strict=True):
            group["lr"] = rate
