"""Handing `cycletrain train` to Hydra, so that its launchers and sweepers work as in any Hydra app."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast
from unittest.mock import patch

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cycletrain.cli.overrides import allow_saved_keys, explain, quote_paths, starts_from_saved
from cycletrain.errors import Refusal, refuse_all
from cycletrain.runs.compose import CONF_DIR, Request
from cycletrain.runs.folder import RunFolder

if TYPE_CHECKING:
    from cycletrain.runs.ranks.cluster import Cluster

# The run folder is ours to make, after the checks. Hydra writes nothing but a sweep's multirun.yaml.
_HYDRA_SETTINGS = (
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra.sweep.dir='${path:${run_dir}}'",
)


def launch(arguments: argparse.Namespace, cluster: "Cluster | None") -> None:
    overrides = quote_paths(arguments.overrides, sweep=arguments.multirun)
    from_saved = starts_from_saved(overrides)
    if from_saved:
        overrides = allow_saved_keys(overrides)
    # Hydra would print the defaults, not the saved config that stands in their place.
    only_printing = from_saved and arguments.cfg == "job"
    flags = [] if only_printing else _output_flags(arguments)
    flags += _search_flags(arguments)
    if arguments.multirun:
        for override in arguments.overrides:
            if override.startswith("run_dir="):
                RunFolder(Path(override.removeprefix("run_dir=")).expanduser()).require_unused()
    refusals: list[str] = []

    @hydra.main(config_path=str(CONF_DIR), config_name="train", version_base="1.3")
    def job(config: DictConfig) -> float | None:
        from cycletrain.runs.start import find_start
        from cycletrain.runs.train import train

        settings = HydraConfig.get()
        words = cast(list[str], OmegaConf.to_container(settings.overrides.task, resolve=False))
        sweep_folder = Path(settings.runtime.output_dir) if settings.mode == RunMode.MULTIRUN else None
        try:
            request = Request.of_job(config, words)
            if only_printing:
                print(OmegaConf.to_yaml(find_start(request).settings.model_dump()), end="")
                return None
            return train(request, sweep_folder, cluster)
        except (Refusal, OSError) as refusal:
            if sweep_folder is None:
                refusals.append(str(refusal))  # Raised from here, Hydra would add a line of its own.
                return None
            # A sweeper must learn that the job failed. Hydra runs the rest, then raises only the first error.
            refusals.append(f"Job {settings.job.num}: {refusal}")
            raise

    try:
        with _command_line([*flags, *_HYDRA_SETTINGS, *overrides]), _headers_after_a_bom():
            job()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise Refusal(explain(error)) from error
    except UnicodeDecodeError as error:
        if arguments.config_dir is None:
            raise
        raise Refusal(
            f"A config in {arguments.config_dir} is not UTF-8. Save it in that encoding."
        ) from error
    except (Refusal, OSError):
        if not refusals:
            raise
    refuse_all("The sweep", refusals)


def _output_flags(arguments: argparse.Namespace) -> list[str]:
    if arguments.cfg is None:
        if arguments.resolve:
            raise Refusal("--resolve goes with --cfg.")
        return ["--multirun"] if arguments.multirun else []
    if arguments.multirun:
        raise Refusal("--cfg prints one job's config, so it cannot go with --multirun.")
    return [f"--cfg={arguments.cfg}", *(["--resolve"] if arguments.resolve else [])]


def _search_flags(arguments: argparse.Namespace) -> list[str]:
    if arguments.config_dir is not None:
        _refuse_shadowed_files(arguments.config_dir)
    values = {"config-dir": arguments.config_dir, "config-name": arguments.config_name}
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _refuse_shadowed_files(folder: Path) -> None:
    """Hydra would silently prefer our file to the user's of the same name."""
    problems = []
    for packaged in sorted(CONF_DIR.rglob("*.yaml")):
        own = folder / packaged.relative_to(CONF_DIR)
        if own.is_file() and own.read_bytes() != packaged.read_bytes():
            problems.append(
                f"{own} would be ignored, because cycletrain has a config of that name. Rename it."
            )
    refuse_all(str(folder), problems)


def _headers_after_a_bom() -> AbstractContextManager[object]:
    """Windows editors start a file with a mark, behind which Hydra silently misses `# @package`.

    No public hook sees a file's text.
    """
    read = ConfigSource._get_header_dict
    return patch.object(
        ConfigSource, "_get_header_dict", staticmethod(lambda text: read(text.removeprefix("\ufeff")))
    )


@contextmanager
def _command_line(words: list[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`, and without this variable prints errors itself and exits with status 1."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [argv[0], *words], "1"
    try:
        yield
    finally:
        sys.argv = argv
        if full_error is None:
            del os.environ["HYDRA_FULL_ERROR"]
        else:
            os.environ["HYDRA_FULL_ERROR"] = full_error
