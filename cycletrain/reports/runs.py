"""Reading run folders for a comparison."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cycletrain.config.keys import Config
from cycletrain.config.monitor import OUR_SCORES, summary_key
from cycletrain.config.settings import OWN_KEYS, check_settings
from cycletrain.errors import Refusal, refuse_all
from cycletrain.reports.history import Curve, read_curves
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.jobs import read_jobs
from cycletrain.runs.yardstick import Yardstick


@dataclass(frozen=True)
class Run:
    path: Path
    config: Config
    curves: dict[str, Curve]
    step: int | None
    values: dict[str, float | None]
    """By logged name: the scores of its saved weights, and all else as it was last logged."""
    finished: bool
    failure: str
    made_lr: bool = False

    def yardstick(self, metric: str) -> Yardstick:
        return Yardstick.of(self.values, self.config, made_lr=self.made_lr, by=metric)


def read_runs(paths: Sequence[Path]) -> tuple[list[Run], dict[Path, str]]:
    """The runs in these folders, and why each of the others failed."""
    runs: dict[Path, Run] = {}
    failures: dict[Path, str] = {}
    problems = []
    for path in paths:
        jobs = {(path / job.folder).resolve(): job for job in read_jobs(path)}
        failed = {folder: f"{job.title}: {job.cause}" for folder, job in jobs.items() if job.failed}
        inside = (
            []
            if RunFolder(path).config.exists()
            else [each.parent for each in sorted(path.glob("*/config.yaml"))]
        )
        inside += [folder for folder in jobs if RunFolder(folder).config.exists()]
        for each in inside or ([] if failed else [path]):
            try:
                runs[each.resolve()] = read_run(RunFolder(each))
            except Refusal as refusal:
                problems.append(str(refusal))
        # A job may have been resumed by hand since.
        failures |= {
            folder: why
            for folder, why in failed.items()
            if folder not in runs
            or not runs[folder].finished
            or runs[folder].values.get(jobs[folder].monitor, 0) is None
        }
    refuse_all("The comparison", problems)
    failures = {path: run.failure for path, run in runs.items() if run.failure} | failures
    return [run for path, run in runs.items() if path not in failures], dict(sorted(failures.items()))


def read_run(folder: RunFolder) -> Run:
    config, curves = folder.read_config(), read_curves(folder.metrics)
    with suppress(Refusal):  # An older run gets the defaults of newer keys, so that they do not differ.
        config = check_settings(config, resolve=False).stored()
    values: dict[str, float | None] = {name: curve[-1][1] for name, curve in curves.items()}
    step = max((curve[-1][0] for name, curve in curves.items() if name.startswith("val/")), default=None)
    # A run that has saved nothing yet has only its curves.
    last, summary = folder.read_summary(), folder.read_result(early_stopping=bool(config.get("patience")))
    for name in (*OUR_SCORES, *(name for name in curves if name.startswith("val/"))):
        if isinstance(value := summary.get(summary_key(name), ""), int | float | None):
            values[name] = value
    step = summary["steps"] if isinstance(summary.get("steps"), int) else step
    if folder.weights("generator").exists():
        untrained = {name: None for name in OWN_KEYS if not folder.weights(name).exists()}
        config |= untrained
        if isinstance(config.get("optim"), dict):
            config["optim"] |= untrained
    finished = last.get("steps") == config.get("steps") or "stopped_by" in last
    return Run(
        folder.path, config, curves, step, values, finished, folder.read_failure(), bool(last.get("made_lr"))
    )


def short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """From the folder that holds them all."""
    whole = [path.resolve() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in whole]))
    root = (
        root.parent
        if all(path.name.partition("-")[0].isdecimal() and len(path.name) < 8 for path in whole)
        else root
    )
    return {path: str(each.relative_to(root)) for path, each in zip(paths, whole, strict=True)}
