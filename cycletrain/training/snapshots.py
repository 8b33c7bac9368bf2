"""`keep_every`: weights that are kept for good, in `snapshots/<step>/`."""

import itertools
import logging
import shutil
from collections.abc import Callable

from cycletrain.errors import Refusal
from cycletrain.files import writing
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.weights import read_model

logger = logging.getLogger(__name__)


def keep_snapshot(run: RunFolder, step: int, write: Callable[[RunFolder], None]) -> None:
    """Have `write` fill a folder, which becomes the snapshot of `step` once it is whole.

    A run that resumed from an earlier checkpoint passes a step twice. If it then has other weights, the
    earlier snapshot is moved aside.
    """
    target, fresh = run.snapshot(step), RunFolder(run.snapshots / ".partial")
    shutil.rmtree(fresh.path, ignore_errors=True)
    try:
        write(fresh)
        with writing(target.path):
            if _same_weights(target, fresh):
                if len(fresh.read_summary()) > len(target.read_summary()):  # It has been scored since.
                    fresh.summary.replace(target.summary)
                return
            if target.path.exists():
                names = (run.snapshots / f"{step}-earlier-{number}" for number in itertools.count(1))
                aside = target.path.rename(next(path for path in names if not path.exists()))
                logger.info("Step %d had a snapshot with other weights, which is now %s.", step, aside)
            fresh.path.rename(target.path)
    finally:
        shutil.rmtree(fresh.path, ignore_errors=True)


def _same_weights(earlier: RunFolder, fresh: RunFolder) -> bool:
    try:
        old, new = (
            {
                (role, key): tensor
                for role, network in read_model(folder.path).items()
                for key, tensor in network.state.items()
            }
            for folder in (earlier, fresh)
        )
    except Refusal:
        return False
    return old.keys() == new.keys() and all(tensor.equal(old[key]) for key, tensor in new.items())
