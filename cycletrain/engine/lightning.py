"""The Updater inside a LightningModule."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.amp import GradScaler
from torch.optim import Optimizer

from cycletrain.engine.updater import Updater
from cycletrain.patching import replaced


def lightning_updater(
    module: LightningModule, optimizers: Mapping[str, Optimizer], *, max_norm: float | None = None
) -> Updater:
    """An Updater that uses the trainer's loss scale, and makes `global_step` count batches.

    Call it in `configure_optimizers`, and return the same optimisers so that checkpoints hold them.
    """
    scaler = join_trainer(module)
    # Lightning's wrapper would update the loss scale at each optimiser's step.
    raw = {
        owner: optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        for owner, optimizer in optimizers.items()
    }
    return Updater(raw, scaler=scaler, max_norm=max_norm)


def join_trainer(module: LightningModule) -> GradScaler | None:
    """Make the module's trainer count batches, and return its loss scale if it has one."""
    if module.automatic_optimization:
        raise ValueError(
            f"{type(module).__name__} uses automatic optimisation, so Lightning would step as well. "
            "Set self.automatic_optimization = False in its __init__."
        )
    try:
        trainer = module.trainer
    except RuntimeError as error:
        raise ValueError(
            "The module has no trainer yet. Make the Updater in configure_optimizers."
        ) from error

    # It goes first, because callbacks ahead of it would see the previous count.
    callbacks = callbacks_of(trainer)
    if not any(isinstance(callback, _CountBatches) for callback in callbacks):
        callbacks.insert(0, _CountBatches())
    return getattr(trainer.precision_plugin, "scaler", None)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The list itself, which Lightning documents but does not declare."""
    return vars(trainer)["callbacks"]


def place_after_step(checkpoint: dict[str, Any]) -> None:
    """Sets the loop counters in a checkpoint to just after its last step, in an epoch that goes on.

    Lightning resumes by where in its loop the checkpoint was saved: it may repeat a validation, count a batch
    twice, or begin a new epoch. The counters have no public names.
    """
    if loop := checkpoint.get("loops", {}).get("fit_loop"):
        step = checkpoint["global_step"]
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
        for name, count in (("epoch_loop.batch_progress", step), ("epoch_loop.val_loop.batch_progress", 0)):
            loop[name] = {span: dict.fromkeys(loop[name][span], count) for span in ("total", "current")}
            loop[name]["is_last_batch"] = False
        begun = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
        loop["epoch_progress"], checkpoint["epoch"] = {"total": begun, "current": dict(begun)}, 0


@contextmanager
def standing_at(module: LightningModule, step: int) -> Iterator[None]:
    """Inside, `global_step` is `step`."""
    counter = module.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    with replaced(counter, "completed", step):
        yield


class _CountBatches(Callback):
    """Advances `global_step` once per batch.

    Lightning counts the steps of wrapped optimisers, so raw ones would leave it at 0, and `max_steps` and
    periodic checkpoints would never fire. The counter has no public name.
    """

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        progress.increment_ready()
        progress.increment_completed()
