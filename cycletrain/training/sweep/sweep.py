"""Runs a sweep: locks its folder, launches its jobs, and sums them up."""

import itertools
import logging
import os
import secrets
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from cycletrain.config.app import start
from cycletrain.config.defaults import default_config
from cycletrain.config.migrations import migrate_overrides
from cycletrain.config.overrides import key_of
from cycletrain.errors import Refusal, cause_of, refuse_all
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.jobs import JOBS, JobRecord, read_jobs
from cycletrain.training.sweep.board import Board
from cycletrain.training.sweep.job import JobFailed, StopFile, Task, defining_words
from cycletrain.training.sweep.plugins import (
    LOCAL_LAUNCHERS,
    class_of,
    configure_optuna,
    fit_joblib,
    is_end_of_grid,
    keep_seed,
    threads_for_each,
)

if TYPE_CHECKING:
    from cycletrain.config.app import Hydra
    from cycletrain.distributed.cluster import Cluster

logger = logging.getLogger(__name__)


def run_sweep(app: "Hydra", config: DictConfig, cluster: "Cluster | None") -> int:
    """Run or continue the sweep that `config` describes, and return the exit status."""
    sweeper, launcher = config.hydra.sweeper, config.hydra.launcher
    adaptive, here = class_of(sweeper) != "BasicSweeper", class_of(launcher) == "BasicLauncher"
    if cluster and not here:
        raise Refusal("Under torchrun or srun, a sweep's jobs run in turn. Drop hydra/launcher.")
    overrides = _overrides(app, config)
    swept = [override.key_or_group for override in overrides if override.is_sweep_override()]
    swept += list(sweeper.get("search_space") or ())
    planned = [] if adaptive else _grid(overrides)
    at_once = sweeper.get("n_jobs") or sweeper.get("max_batch_size") or len(planned) or 1

    folder = _take_folder(config)
    is_study = class_of(sweeper) == "OptunaSweeper"
    if is_study:
        configure_optuna(config, swept, folder.path)
    _require_the_same_sweep(folder, overrides, swept, planned)
    launch = secrets.token_hex(4)
    board, threads = (
        Board(folder.path, launch),
        threads_for_each(launcher, min(at_once, len(planned) or at_once)),
    )
    quiet = class_of(launcher) == "JoblibLauncher"
    if quiet:
        here = fit_joblib(launcher, at_once) == 1
    # Jobs in a cluster's queue are meant to outlive the command.
    nearby = not here and class_of(launcher) in LOCAL_LAUNCHERS
    # Hydra's own sweeper ends with the first batch in which a job has raised.
    raising = not sweeper.get("max_batch_size")
    task = Task(folder.path, swept, launch, adaptive, threads, quiet, cluster, board.announce, raising)
    task.workers_of, stop = os.getpid() if quiet else None, StopFile(folder.path, launch)
    with folder.locked():
        if is_study:
            keep_seed(config, folder.path)
        for job in read_jobs(folder.path):
            if not _has_begun(folder, job):
                job.path(folder.path).unlink()
        logger.info("Sweeping into %s. If it is cut off, launch it again with that run_dir.", folder.path)
        try:
            with nullcontext() if here else board.watching(), stop.on_a_signal() if nearby else nullcontext():
                start(app, config, task, sweep=True)
        except SystemExit:
            logger.info("The sweep has stopped. To continue, launch it again with run_dir=%s.", folder.path)
            raise
        except HydraException:
            raise
        except Exception as error:
            if isinstance(error, JobFailed) or _all_failed(board.jobs()):
                adaptive = False  # The search has not got over its failures.
            elif not is_end_of_grid(error):
                raise Refusal(f"The sweep was cut off by {cause_of(error)}") from error
        # A search that is launched again may propose other trials, and the earlier ones still count.
        return _sum_up(board, read_jobs(folder.path) if is_study else board.jobs(), adaptive)


def _overrides(app: "Hydra", config: DictConfig) -> list[Override]:
    """Parse `hydra.sweeper.params` and the command line's overrides, which take precedence."""
    params = config.hydra.sweeper.get("params") or {}
    given = OmegaConf.to_container(config.hydra.overrides.task) or ()
    words = [*(f"{key}={value}" for key, value in params.items()), *map(str, given)]
    parsed = OverridesParser.create(app.config_loader).parse_overrides(words)
    return list({override.get_key_element(): override for override in parsed}.values())


def _grid(overrides: list[Override]) -> list[list[str]]:
    """List each job's overrides, in the order in which Hydra's basic sweeper numbers the jobs."""
    axes = []
    for override in overrides:
        if not override.is_sweep_override():
            values = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            values = list(override.sweep_string_iterator())
        else:
            raise Refusal(
                f"{override.input_line} is a continuous range, which a grid cannot cover. List the values, "
                "or search it with hydra/sweeper=optuna."
            )
        axes.append([f"{override.get_key_element()}={value}" for value in values])
    return [list(job) for job in itertools.product(*axes)]


def _take_folder(config: DictConfig) -> RunFolder:
    """Return the sweep's folder, which must be new, empty, or that of an earlier launch."""
    folder = RunFolder(Path(config.hydra.sweep.dir).expanduser().absolute())
    unnamed = OmegaConf.masked_copy(config, "run_dir") == {"run_dir": default_config()["run_dir"]}
    if unnamed and folder.path == Path(config.run_dir).absolute() and folder.path.exists():
        folder = folder.reserve_nearby()
        config.hydra.sweep.dir = str(folder.path)
        quoted = QuotedString(str(folder.path), Quote.single).with_quotes()
        config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted}")
    if not any((folder.path / name).exists() for name in (JOBS, "multirun.yaml")):
        folder.require_unused()
    return folder


def _require_the_same_sweep(
    folder: RunFolder, overrides: list[Override], swept: list[str], planned: list[list[str]]
) -> None:
    """Refuse a folder whose jobs began with other overrides. More jobs may follow those."""
    fixed = [
        f"{override.get_key_element()}={override.get_value_element_as_str()}"
        for override in overrides
        if not override.is_sweep_override()
    ]
    for job in read_jobs(folder.path):
        stored = migrate_overrides(job.words)
        if planned:
            now = planned[job.number] if job.number < len(planned) else stored
        else:
            now = [*fixed, *(word for word in stored if key_of(word) in swept)]
        if _has_begun(folder, job) and (differing := set(defining_words(now, swept)) ^ set(stored)):
            raise Refusal(
                f"{folder.path} is not an empty folder: it holds another sweep, whose job {job.number} "
                f"differs in {', '.join(sorted(set(map(key_of, differing))))}. Choose another run_dir."
            )


def _has_begun(folder: RunFolder, job: JobRecord) -> bool:
    return RunFolder(folder.path / job.folder).config.exists()


def _all_failed(jobs: list[JobRecord]) -> bool:
    return bool(jobs) and all(job.failed for job in jobs)


def _sum_up(board: Board, candidates: list[JobRecord], searching: bool) -> int:
    """Print the best job and the failures, and return the exit status. A search may lose some trials."""
    has_a_best, failed = board.announce_the_best(candidates), [job for job in board.jobs() if job.failed]
    if failed and searching and has_a_best:
        logger.warning("These trials failed: %s.", ", ".join(str(job.number) for job in failed))
        return 0
    try:
        refuse_all("The sweep", [f"{job.title}: {job.cause}" for job in failed])
    except Refusal as refusal:
        if all(job.state == "refused" for job in failed):
            raise
        logger.error("%s", refusal)
    return int(bool(failed))
