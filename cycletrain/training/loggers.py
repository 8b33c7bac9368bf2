"""metrics.csv and the wandb run, as Lightning loggers."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

import wandb
from lightning.pytorch.loggers import Logger

from cycletrain.config.monitor import summary_key
from cycletrain.config.settings import Settings, WandbSettings
from cycletrain.errors import Refusal
from cycletrain.evaluation.samples import sample_strip
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.metrics_file import MetricsFile, Row
from cycletrain.runs.wandb_record import WandbRecord
from cycletrain.training.validator import Validation, Validator

logger = logging.getLogger(__name__)


Mode: TypeAlias = Literal["online", "offline", "disabled"]


class RowLogger(Logger):
    """Gathers what is logged into one row for each logged step. This base class writes nothing."""

    comes_with_the_run = True
    """Keeps it out of a recipe's `self.logger`, which is the first of the user's."""

    def __init__(self, run_dir: str) -> None:
        self._run_dir, self._row = run_dir, dict[str, float]()

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return self._run_dir

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run has stored its config already."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._row |= {
            name: value if isinstance(value, int) else float(value) for name, value in metrics.items()
        }

    def end_row(self, step: int) -> None:
        row, self._row = self._row, {}
        self.write(step, row)

    def write(self, step: int, row: Row) -> None:
        pass


class MetricsLogger(RowLogger):
    """Writes metrics.csv, after dropping the rows beyond `kept_step`."""

    def __init__(self, folder: RunFolder, kept_step: int) -> None:
        super().__init__(str(folder.path))
        self._file = MetricsFile(folder.metrics, kept_step)

    def write(self, step: int, row: Row) -> None:
        self._file.append(step, row)


def choose_mode(settings: WandbSettings) -> Mode:
    if settings.mode in ("offline", "disabled"):
        return settings.mode
    if settings.mode == "auto":
        # `wandb offline` and WANDB_MODE are the user's word as well.
        try:
            preferred = os.environ.get("WANDB_MODE") or wandb.setup().settings.mode
        except Exception:  # The tracker will meet the same fault, and report it.
            return "offline"
        if preferred == "disabled":
            return "disabled"
        return "online" if preferred not in ("offline", "dryrun") and _logged_in() else "offline"
    if not _logged_in():
        raise Refusal("wandb.mode is online, but you are not logged in. Run `wandb login`, or use offline.")
    return "online"


def _logged_in() -> bool:
    try:
        return wandb.login(prompt=False, verify=False)
    except Exception:  # Its service, settings and credentials each fail in their own way.
        return False


class WandbRunLogger(RowLogger):
    """Logs to the run's wandb run. It never prompts, and its failures never end the training."""

    def __init__(
        self, settings: Settings, mode: Mode, record: WandbRecord, precision: str, validator: Validator
    ) -> None:
        super().__init__(settings.run_dir)
        self._validator = validator
        self._run: wandb.Run | None = None
        self._settings, self._folder, self._record = settings, RunFolder(Path(settings.run_dir)), record
        self._failed_to: set[str] = set()
        self._step = record.finished_at
        self._uploaded: set[object] = set()
        attempts: dict[Mode, tuple[Mode, ...]] = {"online": ("online", "offline"), "offline": ("offline",)}
        for attempt in attempts.get(mode, ()):
            with self._tolerating(f"start {attempt}"):
                run = self._run = self._start(attempt, precision)
                given = {
                    key: getattr(run, key) or None for key in ("id", "name", "project", "entity", "group")
                }
                self._record = record.model_copy(update=given)
                self._record.write(self._folder)
                run.define_metric(settings.monitor, summary=settings.judge.mode)
                offline = f"offline. To upload, run `wandb sync` in {record.dir or 'the run folder'}."
                logger.info("wandb: %s", run.url if attempt == "online" else offline)
            if self._run is not None:
                break

    @property
    def run_id(self) -> str:
        return self._record.id

    def _start(self, mode: Mode, precision: str) -> wandb.Run:
        record, session = self._record, wandb.setup().settings
        # Under an agent's variable, wandb would drop our id and project, and log a resumed run to another.
        agents_sweep, session.sweep_id = session.sweep_id, None
        try:
            return wandb.init(
                **record.model_dump(include={"id", "name", "project", "entity", "group", "notes"}),
                tags=record.tags or None,
                dir=record.dir or self._folder.path,
                resume="allow" if mode == "online" else None,
                config=self._settings.stored() | {"precision": precision, "choices": record.choices},
                mode=mode,
                # A caller's own run stays open, and stays the one that `wandb.log` writes to.
                reinit="default" if wandb.run is None else "create_new",
                # Its capture of the console would fill the log with the progress bar.
                settings=wandb.Settings(console="off", silent=True, sweep_id=record.sweep_id),
            )
        finally:
            session.sweep_id = agents_sweep

    def catch_up(self, rows: Mapping[int, Row]) -> None:
        """wandb writes in blocks, and a kill loses the last. metrics.csv has every row."""
        if self._run is None:
            return
        if self._step is None:
            self._step = self._record.finished_at = max(rows, default=-1)
        with self._tolerating("log"):
            first = max(self._step + 1, self._run.step)  # Online, the server says how far it got.
            for step, row in rows.items():
                if step >= first:
                    self._log(step, row, None)

    def upload(self, *, final: bool) -> None:
        """The saved weights and the best ones, each as a version of one artifact that serves as a MODEL."""
        wanted = self._settings.wandb.log_model
        if self._run is None or not (wanted == "all" or (wanted and final)):
            return
        last, best = self._folder, self._folder.best
        same = last.read_summary().get("steps") == best.read_summary().get("steps")
        for folder, aliases in ((best, ["best"]), (last, ["latest", *["best"] * same]))[same:]:
            summary = folder.read_summary()
            if summary and summary["steps"] not in self._uploaded:
                self._uploaded.add(summary["steps"])
                with self._tolerating("log the model"):
                    artifact = wandb.Artifact(f"model-{self._run.id}", "model", metadata=summary)
                    for path in (*folder.path.glob("*.safetensors"), folder.summary, last.config):
                        artifact.add_file(str(path))
                    self._run.log_artifact(artifact, aliases=aliases)

    def write(self, step: int, row: Row) -> None:
        validated = any(name.startswith("val/") for name in row)
        self._log(step, row, self._validator.latest if validated else None)

    def _log(self, step: int, values: Mapping[str, float], validation: Validation | None) -> None:
        if self._run is None:
            return
        with self._tolerating("log"):
            # The step is also given under the name that Lightning's users plot against.
            row: dict[str, object] = {"trainer/global_step": step, **values}
            if validation and self._settings.logs_images:
                samples = validation.samples.items()
                row["val/samples"] = [
                    wandb.Image(sample_strip(crops), caption=name) for name, crops in samples
                ]
                if validation.kernel:
                    row["val/kernel"] = wandb.Image(validation.kernel)
            self._run.log(row, step=step, commit=True)
            self._step = step

    def __enter__(self) -> "WandbRunLogger":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Without this, the next job of a sweep would log into the same run."""
        if self._run is not None:
            with self._tolerating("finish"):
                best, monitor = self._folder.best.read_summary(), self._settings.monitor
                # Over the whole run, of which an offline resumption has seen only a part.
                if (value := best.get(summary_key(monitor))) is not None:
                    self._run.summary.update(
                        {monitor: value, f"best/{monitor}": value, "best/step": best["steps"]}
                    )
                self._run.finish(exit_code=int(failure is not None))
                self._record.model_copy(update={"finished_at": self._step}).write(self._folder)

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self._failed_to:
                self._failed_to.add(action)
                logger.warning("wandb could not %s (%s). Training and metrics.csv go on.", action, error)
