"""Reading and writing `last.ckpt`: Lightning's checkpoint, with our own record under one key."""

import io
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any, TypedDict

import torch

from cycletrain.errors import Refusal
from cycletrain.runs.folder import replacing
from cycletrain.runs.formats import require_known_format
from cycletrain.runs.keys import Config

RECORD_KEY = "cycletrain"


class Record(TypedDict):
    format_version: int
    config: Config
    training_images: str
    """A digest of their names and sizes."""
    wandb_id: str
    timed_steps: int
    timed_seconds: float


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path) and path.suffix != ".ckpt":
        raise Refusal(f"{path} is not a model. Give a run folder, a .safetensors file or a checkpoint.")
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Refusal(
            f"{path} is damaged, or holds objects other than tensors and plain values. It was not loaded."
        ) from error
    except Exception as error:  # Damage shows as any of a dozen errors from the zip and pickle readers.
        raise Refusal(f"{path} is damaged, or is not a checkpoint or a safetensors file.") from error
    record = checkpoint.get(RECORD_KEY) if isinstance(checkpoint, dict) else None
    require_known_format(record.get("format_version") if isinstance(record, dict) else None, path)
    return checkpoint


def is_our_checkpoint(path: Path) -> bool:
    try:
        read_checkpoint(path)
    except Refusal:
        return False
    return True


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    # Through memory, because torch.save turns a full disk into an error that does not say so.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with replacing(path) as file:
        file.write(buffer.getbuffer())
