"""Choosing the device, and saying so when a GPU is there but cannot be used."""

import gc
import logging
import os
import subprocess
import warnings
from functools import cache

import torch

from cycletrain.errors import first_line

logger = logging.getLogger(__name__)


def best_device() -> torch.device:
    with warnings.catch_warnings(record=True, action="always") as caught:
        available = torch.cuda.is_available()
    if available:
        return torch.device("cuda", torch.cuda.current_device())
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        _explain_the_cpu(str(caught[0].message).partition(" (Triggered")[0].rstrip(".") if caught else None)
    return torch.device("cpu")


def free_device_memory() -> None:
    """Between jobs. A trainer and its networks refer to each other, so they wait for the collector."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


_explained = False


def _explain_the_cpu(complaint: str | None) -> None:
    """PyTorch complains only to its first caller, and a build without CUDA never does."""
    global _explained
    if _explained or not (complaint or _listed_card()):
        return
    _explained = True
    if complaint is None and torch.version.cuda is None:
        cause, remedy = f"torch {torch.__version__} is built without CUDA", "Install a build that has it"
    else:
        cause = f"PyTorch cannot start CUDA: {complaint or _failure_to_start()}"
        remedy = "Update the NVIDIA driver, or install a torch for the CUDA version that nvidia-smi shows"
    logger.warning(
        "Running on the CPU, not on %s, because %s. %s. Or set CUDA_VISIBLE_DEVICES='' to choose the CPU.",
        _listed_card() or "the GPU",
        cause,
        remedy,
    )


@cache
def _listed_card() -> str | None:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return listing.stdout.partition("\n")[0].strip()


def _failure_to_start() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "it finds no device"
