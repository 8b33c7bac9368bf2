"""Lightning's Trainer, set up to run our steps and leave the rest to us."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.io import CheckpointIO

from cycletrain.data.patches import Pair
from cycletrain.recipes import Recipe
from cycletrain.runs.checkpoint import read_checkpoint, write_checkpoint
from cycletrain.runs.hardware import Hardware


def fit(
    recipe: Recipe,
    batches: Iterator[Pair],
    hardware: Hardware,
    callback: Callback,
    steps: int,
    checkpoint: Path | None,
) -> None:
    """Train up to `steps` in one endless epoch: epoch ends are where Lightning's resume goes astray."""
    # One process, even inside a SLURM allocation, whose own signal handlers would requeue the job.
    plugins: list[Any] = [_SafeCheckpointIO(), LightningEnvironment()]
    if hardware.precision == "fp16":
        # As a plugin, because the `precision` argument turns fp16 into bf16 on a CPU.
        plugins.append(MixedPrecision("16-mixed", hardware.device.type, hardware.scaler))
    elif hardware.precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", hardware.device.type))
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        # The moving average is in eval mode on purpose, and Lightning trips a deprecation in torch.
        warnings.filterwarnings("ignore", ".*in eval mode at the start of training")
        warnings.filterwarnings("ignore", ".*LeafSpec")
        trainer = Trainer(
            accelerator=hardware.device.type,
            devices=1,
            plugins=plugins,
            callbacks=[callback],
            max_steps=steps,
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            benchmark=hardware.device.type == "cuda",
        )
        trainer.fit(recipe, batches, ckpt_path=checkpoint)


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
