"""Choosing the folder that a job writes to, and taking it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cycletrain.recipes import Recipe
from cycletrain.runs.checkpoint import write_checkpoint
from cycletrain.runs.compose import Request
from cycletrain.runs.folder import RunFolder, writing
from cycletrain.runs.settings import Settings
from cycletrain.runs.start import Start


class Destination:
    def __init__(self, request: Request, settings: Settings, sweep_folder: Path | None) -> None:
        """Refuses a folder that is taken, and writes nothing."""
        self._folder = RunFolder(sweep_folder or Path(settings.run_dir))
        self.sweep = sweep_folder.parent.name if sweep_folder else None
        self._resumed = RunFolder(Path(settings.resume)) if settings.resume else None
        self.in_place = (
            self._resumed is not None and self._resumed.path.resolve() == self._folder.path.resolve()
        )
        self._named = self.in_place or sweep_folder is not None or request.chose("run_dir")
        if self._named:
            self._folder.require_idle()
            if not self.in_place:
                self._folder.require_unused()

    @contextmanager
    def claimed(self, start: Start, recipe: Recipe) -> Iterator[RunFolder]:
        """Locked, and holding the checkpoint that the run starts from."""
        folder = self._folder if self._named else self._folder.reserve_nearby()
        with folder.locked():
            if not self.in_place:
                folder.require_unused()  # Again: another process may have taken it in the meantime.
                if self._resumed is not None:
                    folder.copy_from(self._resumed)
            elif start.fell_back and folder.checkpoint.exists():
                # Out of the way, or the next save would keep it in place of the sound one.
                with writing(folder.checkpoint):
                    folder.checkpoint.replace(folder.path / "damaged.ckpt")
            if start.checkpoint is not None and not folder.checkpoint.exists():
                write_checkpoint(start.checkpoint, folder)
            try:
                yield folder
            except BaseException:
                if self._resumed is None and recipe.global_step == 0:
                    folder.discard()
                raise
