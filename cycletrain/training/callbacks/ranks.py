"""Lets rank 0 validate, log and save for all ranks."""

from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from cycletrain.engine.tally import Count
from cycletrain.recipes import ImageHistory
from cycletrain.training.build.job import Job
from cycletrain.training.callbacks.metrics import is_logged
from cycletrain.training.callbacks.prepare import PrepareStep


class ServeRankZero(Callback):
    """Brings the other ranks' sums to rank 0 before it logs or saves, and has them wait for the outcome.

    If rank 0 is refused meanwhile, all are, so that they can go on to a sweep's next job together.
    """

    def __init__(self, job: Job, prepare: PrepareStep) -> None:
        self._job, self._prepare = job, prepare
        self.last_step = job.start.settings.steps
        self.waiting = ExitStack()
        """Open while rank 0 writes. It must also be left by an exception, so `fit` is called inside it."""
        self._writes = self._validated = True  # At the start, rank 0 may run a sanity check.

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, settings = trainer.global_step, self._job.start.settings
        self._validated = step == self.last_step or step % settings.validate_every == 0
        saving = self._validated or step % settings.checkpoint_every == 0
        if saving or settings.keeps(step) or is_logged(trainer, self._prepare.runner):
            self.pool(saving=saving)

    def on_train_batch_start(self, *_: Any) -> None:
        if self._writes:
            self._writes = False
            self.waiting.enter_context(self._job.cluster.together())

    def on_train_epoch_end(self, *_: Any) -> None:
        self.on_train_batch_start()

    def wait_for_rank_zero(self) -> None:
        self.waiting.close()
        if self._validated and self._job.cluster.size > 1:
            self._share_rates()
        self._validated = False

    def pool(self, *, saving: bool) -> None:
        """Adds up the logged sums on rank 0. For `saving`, also the image histories of a GAN."""
        job, self._writes = self._job, True
        cluster, tally = job.cluster, job.recipe.tally
        if saving:
            self._prepare.runner.release_graphs()  # On every rank, because they capture together.
        if cluster.size == 1:
            return
        others = cluster.gather(tally.take() if cluster.rank else {})[1:]
        for counts in () if cluster.rank else others:
            tally.absorb({name: Count(*count) for name, count in counts.items()}, job.hardware.device)
        own = cluster.places(job.start.settings.batch_size)
        for module in job.recipe.modules() if saving else ():
            for buffer in module.buffers() if isinstance(module, ImageHistory) else ():
                buffer[: own.start].zero_()
                buffer[own.stop :].zero_()
                dist.all_reduce(buffer)

    def _share_rates(self) -> None:
        """A validation hook may have set a learning rate, and those run on rank 0 alone."""
        optimizers = self._job.recipe.owned_optimizers.values()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        first, *_ = self._job.cluster.gather([float(group["lr"]) for group in groups])
        for group, rate in zip(groups, first, strict=True):
            group["lr"] = rate
