"""Ctrl-C and SIGTERM for a sweep whose jobs run in other processes: each saves, and no further one starts."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cycletrain.errors import Refusal
from cycletrain.files import replacing
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.jobs import JOBS, read_jobs
from cycletrain.training.watch.interruption import SIGNALS

_SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class StopFile:
    """A file, and no signal, because the launchers do not say in which process a job runs."""

    sweep: Path
    launch: str

    @property
    def _path(self) -> Path:
        return self.sweep / JOBS / f"{self.launch}.stop"

    def signal(self) -> int:
        """The number of the signal that has stopped the sweep, or 0."""
        with suppress(OSError, ValueError):
            return int(self._path.read_bytes())
        return 0

    @contextmanager
    def on_a_signal(self) -> Iterator[None]:
        """In the sweep's own process. It exits once the jobs have saved, or at a second signal."""

        def restore() -> None:
            for number, handler in handlers.items():
                signal.signal(number, handler)

        def stop(number: int, _: object) -> None:
            restore()
            RunFolder(self._path.parent).make()
            with replacing(self._path) as file:
                file.write(b"%d" % number)
            while self._is_any_training():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            raise SystemExit(128 + number)

        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, stop) for number in SIGNALS if is_main}
        try:
            yield
        finally:
            restore()

    def _is_any_training(self) -> bool:
        try:
            for job in read_jobs(self.sweep):
                RunFolder(self.sweep / job.folder).require_idle()
        except Refusal:
            return True
        return False
