"""Reading and writing `last.ckpt`: Lightning's checkpoint, with our own record under one key."""

import io
import logging
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any, TypedDict

import torch

from cycletrain.errors import Refusal
from cycletrain.runs.folder import RunFolder, replacing
from cycletrain.runs.formats import require_known_format
from cycletrain.runs.keys import Config

logger = logging.getLogger(__name__)

RECORD_KEY = "cycletrain"


class Record(TypedDict):
    format_version: int
    config: Config
    training_images: str
    """A digest of their names and sizes."""
    wandb_id: str
    timed_steps: int
    timed_seconds: float


class Damaged(Refusal):
    pass


def read_latest(folder: RunFolder) -> tuple[dict[str, Any] | None, bool]:
    """The newest whole checkpoint if there is any, and whether that is last.ckpt."""
    last, previous = folder.checkpoint, folder.previous_checkpoint
    fault = f"{last} is missing."
    if last.exists():
        try:
            return read_checkpoint(last), True
        except Damaged as damage:
            if not previous.exists():
                raise
            fault = str(damage)
    if not previous.exists():
        return None, False
    try:
        checkpoint = read_checkpoint(previous)
    except Damaged as damage:
        raise Refusal(
            f"{fault} {damage} Start a new run from the weights, with init_from={folder.path}."
        ) from damage
    logger.warning("%s Falling back to %s, of step %d.", fault, previous.name, checkpoint["global_step"])
    return checkpoint, False


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path) and path.suffix != ".ckpt":
        raise Refusal(f"{path} is not a model. Give a run folder, a .safetensors file or a checkpoint.")
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        # torch writes checksums but does not read them, and a flipped bit in a weight would pass.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
    except pickle.UnpicklingError as error:
        raise Damaged(
            f"{path} is damaged, or holds objects other than tensors and plain values. It was not loaded."
        ) from error
    except Exception as error:  # Damage shows as any of a dozen errors from the zip and pickle readers.
        raise Damaged(f"{path} is damaged, or is not a checkpoint or a safetensors file.") from error
    record = checkpoint.get(RECORD_KEY) if isinstance(checkpoint, dict) else None
    require_known_format(record.get("format_version") if isinstance(record, dict) else None, path)
    return checkpoint


def is_our_checkpoint(path: Path) -> bool:
    try:
        read_checkpoint(path)
    except Refusal:
        return False
    return True


def write_checkpoint(checkpoint: dict[str, Any], folder: RunFolder) -> None:
    # Through memory, because torch.save turns a full disk into an error that does not say so.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with replacing(folder.checkpoint, keep_as=folder.previous_checkpoint) as file:
        file.write(buffer.getbuffer())
