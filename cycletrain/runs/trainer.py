"""Lightning's Trainer, set up to run our steps and leave the rest to us."""

import itertools
import logging
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy

from cycletrain.recipes import Recipe
from cycletrain.recipes.stepper import Stepper
from cycletrain.runs.allocator import release_memory, reusing_memory
from cycletrain.runs.checkpoint import read_checkpoint, write_checkpoint
from cycletrain.runs.hardware import Hardware


def fit(
    recipe: Recipe,
    stepper: Stepper,
    hardware: Hardware,
    callback: Callback,
    steps: range,
    checkpoint: Path | None,
) -> None:
    """Make `steps` in one endless epoch: epoch ends are where Lightning's resume goes astray."""
    # One process, even inside a SLURM allocation, whose own signal handlers would requeue the job.
    plugins: list[Any] = [_SafeCheckpointIO(), LightningEnvironment()]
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
        trainer = Trainer(
            accelerator=hardware.device.type,
            devices=1,
            strategy=_SteppingStrategy(stepper, hardware.device),
            plugins=plugins,
            callbacks=[callback],
            max_steps=steps.stop,
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            benchmark=hardware.device.type == "cuda",
        )
        trainer.fit(recipe, itertools.count(steps.start), ckpt_path=checkpoint)


class _SteppingStrategy(SingleDeviceStrategy):
    """Lightning's batches are step numbers here, because sampling is part of the step that gets captured."""

    def __init__(self, stepper: Stepper, device: torch.device) -> None:
        super().__init__(device)
        self._stepper = stepper

    def training_step(self, step: int) -> None:
        compiled = self._stepper.compiled
        self._stepper(step)
        if self._stepper.compiled != compiled:
            release_memory()  # Tracing and checking needed far more than the compiled step does.


class _SafeCheckpointIO(CheckpointIO):
    """Lightning's own saves through the temporary directory, where a full disk destroys the old file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
