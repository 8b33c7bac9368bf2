"""The wandb run. It never prompts, and its failures never end the training."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

import wandb

from cycletrain.errors import Refusal
from cycletrain.evaluation.samples import sample_strip
from cycletrain.runs.settings import Settings, WandbSettings
from cycletrain.runs.validation import Validation

logger = logging.getLogger(__name__)

Mode: TypeAlias = Literal["online", "offline", "disabled"]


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


def run_id_for(folder: Path) -> str:
    """A new id, unless the run has logged already and was killed before its first checkpoint."""
    started = sorted(folder.glob("wandb/*run-*-*"))
    return started[0].name.rpartition("-")[2] if started else secrets.token_hex(4)


def _logged_in() -> bool:
    try:
        return wandb.login(prompt=False, verify=False)
    except Exception:  # Its service, settings and credentials each fail in their own way.
        return False


class Tracker:
    def __init__(self, settings: Settings, mode: Mode, run_id: str, group: str | None) -> None:
        self._run: wandb.Run | None = None
        self._failed_to: set[str] = set()
        attempts: dict[Mode, tuple[Mode, ...]] = {"online": ("online", "offline"), "offline": ("offline",)}
        folder = Path(settings.run_dir)
        for attempt in attempts.get(mode, ()):
            with self._tolerating(f"start {attempt}"):
                self._run = wandb.init(
                    dir=folder,
                    project=settings.wandb.project,
                    name=folder.name if group is None else f"{group}/{folder.name}",
                    group=group,
                    id=run_id,
                    resume="allow" if attempt == "online" else None,
                    config=settings.model_dump(),
                    mode=attempt,
                    # Its capture of the console would fill the log with the progress bar.
                    settings=wandb.Settings(console="off", silent=True),
                )
                offline = "offline. To upload, run `wandb sync` in the run folder."
                logger.info("wandb: %s", self._run.url if attempt == "online" else offline)
                break

    def log(self, step: int, values: Mapping[str, float], validation: Validation | None) -> None:
        if self._run is None:
            return
        with self._tolerating("log"):
            # The step is also given under the name that Lightning's users plot against.
            row: dict[str, object] = {"trainer/global_step": step, **values}
            if validation:
                samples = validation.samples.items()
                row["val/samples"] = [
                    wandb.Image(sample_strip(crops), caption=name) for name, crops in samples
                ]
                if validation.kernel:
                    row["val/kernel"] = wandb.Image(validation.kernel)
            self._run.log(row, step=step, commit=True)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Without this, the next job of a sweep would log into the same run."""
        if self._run is not None:
            with self._tolerating("finish"):
                self._run.finish(exit_code=int(failure is not None))

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self._failed_to:
                self._failed_to.add(action)
                logger.warning("wandb could not %s (%s). Training and metrics.csv go on.", action, error)
