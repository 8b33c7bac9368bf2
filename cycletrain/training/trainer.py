"""Lightning's Trainer, set up to follow our `Loop` and to call the user's hooks in between."""

import itertools
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from cycletrain.config.settings import OWN_KEYS
from cycletrain.distributed.averaging import average_
from cycletrain.distributed.strategy import UnwrappedDDP
from cycletrain.engine.allocator import reusing_memory
from cycletrain.engine.internals import tree_map_only
from cycletrain.errors import Refusal, refuse_all
from cycletrain.losses.whole_batch import batch_is_split
from cycletrain.runs.checkpoint import write_checkpoint
from cycletrain.training.build.job import Job
from cycletrain.training.build.plugins import AROUND_THE_STEP, INSIDE_THE_STEP, written
from cycletrain.training.build.recipe import untrained_parts
from cycletrain.training.loop import Loop
from cycletrain.training.step.faulty import FaultyRunner
from cycletrain.training.step.runner import StepRunner
from cycletrain.training.watch.user_validation import call_hook

# The moving average is in eval mode on purpose, Lightning trips a deprecation in torch, and we validate.
_NEEDLESS_WARNINGS = (
    "in eval mode at the start of training|LeafSpec|`srun` command is available|have no `val_dataloader`"
)
_OF_A_LOGGER = (
    *("experiment", "log_dir", "save_dir", "watch"),
    *("log_metrics", "log_hyperparams", "log_graph", "log_image", "log_text", "log_table"),
)


def fit(loop: Loop) -> None:
    """Make the steps in one endless epoch: epoch ends are where Lightning's resume goes astray."""
    job, recorder = loop.job, loop.recorder
    hardware, cluster, start = job.hardware, job.cluster, job.start
    plugins: list[Any] = [_SafeCheckpointIO(start.checkpoint)]
    strategy = _Together(cluster, hardware.device) if cluster.size > 1 else _Alone(hardware.device)
    strategy.loop = loop
    if cluster.size == 1:
        # Even inside a SLURM allocation, whose own signal handlers would requeue the job.
        plugins.append(LightningEnvironment())
    if hardware.precision == "fp16":
        # As a plugin, because the `precision` argument turns fp16 into bf16 on a CPU.
        plugins.append(MixedPrecision("16-mixed", hardware.device.type, hardware.scaler))
    elif hardware.precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", hardware.device.type))
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # As in Lightning, `self.logger` may be used on every rank, and only the leader's writes.
    loggers = recorder.loggers if recorder else [DummyLogger() for _ in start.settings.loggers]
    _wrap_hooks(loop)
    with warnings.catch_warnings(), reusing_memory() if start.settings.fast else nullcontext():
        warnings.filterwarnings("ignore", f".*({_NEEDLESS_WARNINGS})")
        trainer = Trainer(
            accelerator=hardware.device.type,
            devices=1,
            strategy=strategy,
            plugins=plugins,
            callbacks=[_Following(loop), *job.callbacks],
            max_steps=start.settings.steps,
            use_distributed_sampler=False,
            max_epochs=-1,
            # Or stock callbacks would wait for the epoch's end, and not for validations.
            check_val_every_n_epoch=2,
            default_root_dir=(recorder.settings if recorder else start.settings).run_dir,
            logger=loggers or False,
            log_every_n_steps=start.settings.log_every,
            enable_checkpointing=any(isinstance(each, callbacks.Checkpoint) for each in job.callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            benchmark=hardware.device.type == "cuda",
        )
        try:
            with batch_is_split(average_ if cluster.size > 1 else None):
                trainer.fit(job.recipe, _batches(job), ckpt_path="in memory" if start.checkpoint else None)
        except AttributeError as error:
            if error.obj is None and error.name in _OF_A_LOGGER and not start.settings.loggers:
                raise Refusal(
                    f"self.logger.{error.name} needs a Lightning logger, and this run has none. Add one to "
                    "`loggers`, such as lightning.pytorch.loggers.TensorBoardLogger, or use self.log."
                ) from error
            if error.obj is not job.recipe or error.name not in OWN_KEYS:
                raise
            raise Refusal(
                f"The recipe uses self.{error.name}, which is not in its comparisons. To have it frozen, "
                f"add freeze=[{error.name}]."
            ) from error
        except MisconfigurationException as error:
            raise Refusal(f"Lightning refuses the recipe or a callback: {error}") from error


def _batches(job: Job) -> Iterator[Any]:
    """Sampling is part of the step that gets captured, so these are only for hooks to look at."""
    looked_at = written([job.recipe, *job.callbacks], AROUND_THE_STEP)
    for step in itertools.count(job.start.step):
        if looked_at:
            job.data.batches.seek(step)
        yield tree_map_only(Tensor, Tensor.clone, job.data.batches.current()) if looked_at else step


def _wrap_hooks(loop: Loop) -> None:
    """Lightning calls a module's hook after every callback's, so only this saves after them all."""
    recipe = loop.job.recipe
    start, end, optimizers = (
        recipe.on_train_batch_start,
        recipe.on_train_batch_end,
        recipe.configure_optimizers,
    )

    begin = recipe.on_train_start

    def on_train_start() -> None:
        begin()
        if loop.job.start.checkpoint is None:  # A stored run goes on, with a warning.
            refuse_all("The recipe", untrained_parts(recipe))
        loop.begin(recipe.trainer)

    def on_train_batch_start(*arguments: Any) -> None:
        if start(*arguments) == -1:
            raise Refusal(
                "on_train_batch_start returned -1, but a run has no epochs. Set trainer.should_stop."
            )

    def on_train_batch_end(*arguments: Any) -> None:
        end(*arguments)
        loop.after_step(recipe.trainer)

    def configure_optimizers() -> Any:
        found = optimizers()
        if "updater" not in vars(recipe) or found != list(recipe.owned_optimizers.values()):
            raise Refusal(
                f"{type(recipe).__name__} has its own configure_optimizers, but the config makes the "
                "optimisers. Remove it, and set optim.<network>.optimizer, learning_rate and schedule."
            )
        return found

    hooks = on_train_start, on_train_batch_start, on_train_batch_end, configure_optimizers
    vars(recipe).update({each.__name__: each for each in hooks})


class _Following(Callback):
    def __init__(self, loop: Loop) -> None:
        self._loop, self._job = loop, loop.job

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        job, loop = self._job, self._loop
        if job.start.checkpoint and loop.recorder:  # The checkpoint's sums are the leader's to carry on.
            job.recipe.tally.load_state_dict(job.start.checkpoint["tally"])
        job.recipe.tally.to(job.hardware.device)
        if written([job.recipe, *job.callbacks], INSIDE_THE_STEP):
            job.recipe.updater.call_hook = lambda name, *arguments: call_hook(trainer, name, *arguments)
        loop.stepper = (FaultyRunner if job.start.settings.bug else StepRunner)(job)

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        # Here, after Lightning has installed its own handlers.
        self._loop.interruption.listen()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._loop.before_step(trainer.global_step)

    def on_save_checkpoint(self, _: Trainer, __: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._loop.recorder:
            self._loop.recorder.sign(checkpoint)

    def on_train_end(self, *_: Any) -> None:
        self._loop.interruption.stop_listening()
        if "stepper" in vars(self._loop):
            self._loop.stepper.release_graphs()
        if self._loop.recorder:
            self._loop.recorder.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


class _Stepping:
    loop: Loop

    def training_step(self, *_: Any, **__: Any) -> Any:
        recipe = self.loop.job.recipe
        result = self.loop.make_step(recipe.global_step)
        recipe.updater.end_batch(recipe._batch_skipped)
        if not recipe.updater.used and isinstance(result, Tensor | Mapping):
            raise Refusal(
                "training_step returned a loss and moved no network. A recipe steps for itself: call "
                "self.updater.backward(loss, 'generator'), and then self.updater.step()."
            )
        return result if isinstance(result, Tensor | Mapping) else None


class _Alone(_Stepping, SingleDeviceStrategy):
    pass


class _Together(_Stepping, UnwrappedDDP):
    pass


class _SafeCheckpointIO(CheckpointIO):
    """Lightning's own saves through the temporary directory, where a full disk destroys the old file."""

    def __init__(self, checkpoint: dict[str, Any] | None) -> None:
        self._checkpoint = checkpoint
        self._saved: tuple[int, Any] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        saving = checkpoint["global_step"], path
        write_checkpoint(checkpoint, Path(path), again=saving == self._saved)
        self._saved = saving

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        """It has been read and checked already, by the leader alone."""
        assert self._checkpoint is not None
        return self._checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
