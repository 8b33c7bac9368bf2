"""Configures Hydra's launcher and sweeper from the run's own settings."""

import os
import zlib
from contextlib import suppress
from enum import Enum
from pathlib import Path

from omegaconf import DictConfig

from cycletrain.config.monitor import DEFAULT_MONITOR, directions
from cycletrain.config.overrides import key_of
from cycletrain.errors import Refusal, nearest
from cycletrain.files import replacing
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.jobs import JOBS, read_jobs

LOCAL_LAUNCHERS = ("JoblibLauncher", "LocalLauncher")
_SEED = "seed"


def class_of(plugin: DictConfig) -> str:
    return str(plugin._target_).rpartition(".")[2]


def configure_optuna(config: DictConfig, swept: list[str], folder: Path) -> None:
    """Set the study's direction from the monitor, let trials fail, and seed the sampler."""
    sweeper, monitor, mode = (
        config.hydra.sweeper,
        config.get("monitor", DEFAULT_MONITOR),
        config.get("monitor_mode"),
    )
    if {"monitor", "monitor_mode"} & set(swept):
        raise Refusal("A study compares its trials by one monitor, so that cannot be searched.")
    known = directions(config.data.get("val_sets") or ())
    if mode is None and monitor not in known:
        raise Refusal(
            f"monitor is {monitor}, which has no known direction. The nearest that has is "
            f"{nearest(str(monitor), known)}. For your own, add monitor_mode=min or monitor_mode=max."
        )
    direction = "minimize" if (mode or known[monitor]) == "min" else "maximize"
    # The plugin's default is an enum, and what a user writes is text.
    if not isinstance(sweeper.direction, Enum) and sweeper.direction not in (direction, [direction]):
        raise Refusal(
            f"hydra.sweeper.direction is {sweeper.direction}, but each job returns {monitor}, which is to "
            f"{direction}. Drop the key: monitor and monitor_mode decide it."
        )
    sweeper.direction = direction
    named = set(map(key_of, config.hydra.overrides.hydra))
    if sweeper.get("max_failure_rate") == 0 and "hydra.sweeper.max_failure_rate" not in named:
        sweeper.max_failure_rate = 1.0
    # Launched again, it then proposes the same trials, and finds their results waiting.
    if sweeper.sampler.get("seed", 0) is None:
        sweeper.sampler.seed = _seed_of(folder)


def keep_seed(config: DictConfig, folder: Path) -> None:
    """Store the sampler's seed, so that the study proposes the same trials if its folder is moved."""
    if isinstance(seed := config.hydra.sweeper.sampler.get("seed"), int):
        RunFolder(folder / JOBS).make()
        with replacing(folder / JOBS / _SEED) as file:
            file.write(b"%d\n" % seed)


def _seed_of(folder: Path) -> int:
    with suppress(OSError, ValueError):
        return int((folder / JOBS / _SEED).read_bytes())
    # It comes from the path at which the study began, which an older study's first trial has stored.
    for job in read_jobs(folder):
        with suppress(Refusal, KeyError):
            first = Path(RunFolder(folder / job.folder).read_config()["run_dir"])
            return zlib.crc32(os.fsencode(first.parents[len(Path(job.folder).parts) - 1]))
    return zlib.crc32(os.fsencode(folder))


def is_end_of_grid(error: Exception) -> bool:
    """Whether this is the error that Optuna's grid sampler raises when its last trial has failed."""
    return isinstance(error, RuntimeError) and "`Study.stop`" in str(error)


def fit_joblib(launcher: DictConfig, jobs_at_once: int) -> int:
    """Limit joblib's workers to the jobs, since one that gets no job would die at a signal.

    Return their number. With 1, joblib runs the jobs in this process.
    """
    from joblib import effective_n_jobs  # type: ignore[import-untyped]

    launcher.n_jobs = min(effective_n_jobs(launcher.n_jobs), max(jobs_at_once, 2))
    return launcher.n_jobs


def threads_for_each(launcher: DictConfig, jobs_at_once: int) -> int | None:
    """Divide the cores among parallel jobs. None if they run elsewhere or OMP_NUM_THREADS is set."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if "OMP_NUM_THREADS" in os.environ or class_of(launcher) not in LOCAL_LAUNCHERS:
        return None
    workers = launcher.get("n_jobs", jobs_at_once)
    return max(cores // max(min(jobs_at_once, workers if workers > 0 else cores + 1 + workers), 1), 1)
