"""Lightning's Trainer, set up to run our steps and leave the rest to us."""

import itertools
import logging
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy

from cycletrain.losses.whole_batch import batch_is_split
from cycletrain.recipes.stepper import Stepper
from cycletrain.runs.allocator import release_memory, reusing_memory
from cycletrain.runs.checkpoint import write_checkpoint
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.job import Job
from cycletrain.runs.ranks.strategy import UnwrappedDDP


def fit(job: Job, callback: Callback) -> None:
    """Make the steps in one endless epoch: epoch ends are where Lightning's resume goes astray."""
    hardware, cluster, start = job.hardware, job.cluster, job.start
    plugins: list[Any] = [_SafeCheckpointIO(start.checkpoint)]
    strategy: _Alone | _Together
    if cluster.size > 1:
        strategy = _Together(cluster, hardware.device)
    else:
        strategy = _Alone(hardware.device)
        # Even inside a SLURM allocation, whose own signal handlers would requeue the job.
        plugins.append(LightningEnvironment())
    strategy.stepper = job.stepper
    if hardware.precision == "fp16":
        # As a plugin, because the `precision` argument turns fp16 into bf16 on a CPU.
        plugins.append(MixedPrecision("16-mixed", hardware.device.type, hardware.scaler))
    elif hardware.precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", hardware.device.type))
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings(), reusing_memory() if hardware.fast else nullcontext():
        # The moving average is in eval mode on purpose, and Lightning trips a deprecation in torch.
        warnings.filterwarnings("ignore", ".*in eval mode at the start of training")
        warnings.filterwarnings("ignore", ".*LeafSpec")
        warnings.filterwarnings("ignore", ".*`srun` command is available")
        trainer = Trainer(
            accelerator=hardware.device.type,
            devices=1,
            strategy=strategy,
            plugins=plugins,
            callbacks=[callback],
            max_steps=start.settings.steps,
            use_distributed_sampler=False,
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            benchmark=hardware.device.type == "cuda",
        )
        with batch_is_split(cluster.size > 1):
            trainer.fit(
                job.recipe, itertools.count(start.step), ckpt_path="in memory" if start.checkpoint else None
            )


class _Stepping:
    """Lightning's batches are step numbers here, because sampling is part of the step that gets captured."""

    stepper: Stepper

    def training_step(self, step: int) -> None:
        compiled = self.stepper.compiled
        self.stepper(step)
        if self.stepper.compiled != compiled:
            release_memory()  # Tracing and checking needed far more than the compiled step does.


class _Alone(_Stepping, SingleDeviceStrategy):
    pass


class _Together(_Stepping, UnwrappedDDP):
    pass


class _SafeCheckpointIO(CheckpointIO):
    """Lightning's own saves through the temporary directory, where a full disk destroys the old file."""

    def __init__(self, checkpoint: dict[str, Any] | None) -> None:
        self._checkpoint = checkpoint

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, RunFolder(Path(path).parent))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        """It has been read and checked already, by the leader alone."""
        assert self._checkpoint is not None
        return self._checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
