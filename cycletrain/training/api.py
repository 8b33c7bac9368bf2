"""`cycletrain.train`: the command, for scripts and notebooks."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path

import torch
from hydra.types import RunMode
from omegaconf import open_dict

from cycletrain.config.app import hydra_app
from cycletrain.config.compose import Request, compose
from cycletrain.errors import Refusal
from cycletrain.training.run import Result, run_job


def train(overrides: Sequence[str] = (), *, config_dir: str | os.PathLike[str] | None = None) -> Result:
    """Train as `cycletrain train OVERRIDES` does. What the command refuses raises a ValueError."""
    if not isinstance(overrides, list | tuple) or not all(isinstance(each, str) for each in overrides):
        raise TypeError("train takes a list of overrides, such as ['steps=100', 'scale=2'].")
    for flag in (each for each in overrides if each.startswith("-")):
        raise Refusal(
            f"{flag} is a flag of the command. Pass config_dir=..., and call train once for each job."
        )
    request = request_of(overrides, None if config_dir is None else Path(config_dir).expanduser())
    try:
        with torch.random.fork_rng(devices=[]):
            return run_job(request)
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None  # The run has been saved.
        raise


def request_of(overrides: Sequence[str], config_dir: Path | None) -> Request:
    with hydra_app(config_dir, "train", overrides) as app:
        config = compose(app, "train", list(overrides), multirun=False)
    if config.hydra.mode == RunMode.MULTIRUN:
        raise Refusal("This config is a sweep, which only `cycletrain train` runs.")
    with open_dict(config):
        hydra = config.pop("hydra")
    return Request.of_job(config, hydra)
