"""Prints each job's result as it ends, wherever it ran, and then the best one."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cycletrain.config.monitor import Monitor
from cycletrain.runs.jobs import JobRecord, read_jobs
from cycletrain.runs.yardstick import like_with_like

_SECONDS_BETWEEN_LOOKS = 1.0


class Board:
    """Follows the job records of one launch of a sweep."""

    def __init__(self, folder: Path, launch: str) -> None:
        self._folder, self._launch = folder, launch
        self._told: set[int] = set()
        self._lock = threading.Lock()

    def jobs(self) -> list[JobRecord]:
        return [job for job in read_jobs(self._folder) if job.launch == self._launch]

    def announce(self) -> None:
        """Print the result of each job that has ended since the last call."""
        with self._lock:
            for job in self.jobs():
                if job.state == "started" or job.number in self._told:
                    continue
                self._told.add(job.number)
                if job.failed:
                    print(f"{job.title} failed: {job.said}", file=sys.stderr, flush=True)
                else:
                    verb = "had finished already" if job.state == "skipped" else "finished"
                    print(f"{job.title} {verb}\n{job.said}", flush=True)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Announce jobs from a thread, because a launcher may keep their own output in files."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                self.announce()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.announce()

    def announce_the_best(self, jobs: list[JobRecord]) -> bool:
        """Print the best of each set of jobs whose scores compare. Return whether any has a score."""
        scored = [job for job in jobs if job.value is not None]
        yardsticks = {job.folder: job.yardstick(self._folder) for job in scored}
        for name, mode in dict.fromkeys((job.monitor, job.mode) for job in scored):
            judged = [job for job in scored if (job.monitor, job.mode) == (name, mode)]
            sets = like_with_like(judged, lambda job: yardsticks[job.folder])
            if len(sets) > 1:
                print(
                    f"These jobs were validated on different images, in {len(sets)} sets that do not compare."
                )
            for alike in sets:
                best = min(alike, key=lambda job: Monitor(name, mode).loss(job.value))
                among = f", among jobs {', '.join(str(job.number) for job in alike)}" * (len(sets) > 1)
                where = self._folder / best.folder
                if len(alike) > 1 or len(sets) == 1:
                    print(f"Best by {name}{among}: {best.value:.6g}. {best.title}, in {where}")
                else:
                    print(f"{best.title} has no other to be ranked with.")
        return bool(scored)
