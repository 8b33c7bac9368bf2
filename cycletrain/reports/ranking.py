"""Grouping runs that differ only in their seed, and ranking the groups."""

import logging
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from cycletrain.config.monitor import DEFAULT_MONITOR, Direction, Monitor, directions
from cycletrain.errors import Refusal, nearest
from cycletrain.reports.differences import settings_of
from cycletrain.reports.history import Curve
from cycletrain.reports.runs import Run
from cycletrain.runs.yardstick import like_with_like

logger = logging.getLogger(__name__)


class Spread(NamedTuple):
    mean: float | None
    std: float | None
    """Of a sample, with n - 1. None for one run."""


@dataclass(frozen=True)
class Group:
    runs: list[Run]
    validation_set: int | None = None
    """From 1. Groups of one set were scored on the same images. None if it has no score."""
    rank: int | None = None
    """Within its set. None if it has no score, or the other groups are all of other sets."""

    def spread(self, name: str, less: str | None = None) -> Spread:
        """Nothing if any run lacks the value: a mean of the survivors would flatter the group."""
        values = []
        for run in self.runs:
            value, baseline = run.values.get(name), run.values.get(less) if less else 0.0
            if value is None or baseline is None:
                return Spread(None, None)
            values.append(value - baseline)
        return Spread(fmean(values), stdev(values) if len(values) > 1 else None)

    def curve(self, name: str) -> Curve:
        """The mean, at the steps that all its runs have."""
        curves = [dict(run.curves.get(name, [])) for run in self.runs]
        steps = [step for step in curves[0] if all(step in each for each in curves)]
        return [(step, fmean(each[step] for each in curves)) for step in steps]


def rank(runs: list[Run], by: Monitor) -> list[Group]:
    """Set by set, the best first, and then those that have no score."""
    groups: list[Group] = []
    for run in runs:
        if group := next(
            (each for each in groups if all(_are_repeats(run, other, by.name) for other in each.runs)), None
        ):
            group.runs.append(run)
        else:
            groups.append(Group([run]))
    groups.sort(key=lambda group: by.loss(group.spread(by.name).mean))
    scored = [group for group in groups if group.spread(by.name).mean is not None]
    sets = like_with_like(scored, lambda group: group.runs[0].yardstick(by.name))
    return [
        Group(group.runs, number, place if len(alike) > 1 or len(sets) == 1 else None)
        for number, alike in enumerate(sets, 1)
        for place, group in enumerate(alike, 1)
    ] + [group for group in groups if group not in scored]


def choose_metric(runs: list[Run], name: str | None, mode: Direction | None) -> Monitor:
    monitors = {
        str(run.config.get("monitor", DEFAULT_MONITOR)): run.config.get("monitor_mode") for run in runs
    }
    logged = {each for run in runs for each in run.values}
    if name is None:
        if len(monitors) > 1:
            logger.warning(
                "These runs have different monitors, so they are ranked by val/psnr. --by chooses."
            )
        name = next(iter(monitors)) if len(monitors) == 1 else DEFAULT_MONITOR
    elif f"val/{name}" in logged:
        name = f"val/{name}"
    elif name not in logged and logged:
        raise Refusal(
            f"--by is {name}, which none of these runs has logged. The nearest is {nearest(name, logged)}."
        )
    sets = [set_name for run in runs for set_name in (run.config.get("data") or {}).get("val_sets") or ()]
    direction = mode or monitors.get(name) or directions(sets).get(name)
    if direction is None:
        raise Refusal(f"{name} has no known direction. Add --mode min or --mode max.")
    return Monitor(name, direction)


def _are_repeats(one: Run, other: Run, metric: str) -> bool:
    """An unfinished run stands alone."""
    ours, theirs = settings_of(one.config), settings_of(other.config)
    return (
        one.finished
        and other.finished
        and ours.pop("seed", None) != theirs.pop("seed", None)
        and ours == theirs
        and (one.yardstick(metric).is_like(other.yardstick(metric)) or (one.made_lr and other.made_lr))
    )
