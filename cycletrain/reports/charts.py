"""Line charts, as the positions that `chart.html` draws. Their text is HTML, so it fits any width."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from cycletrain.reports.history import Curve

_MOST_POINTS = 300
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7f7f7f")
_DASHES = ("none", "6 3", "2 3")


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    dashes: str
    points: list[tuple[float, float]]
    """In per cent of the plot, from its top left."""
    last: float


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[float]
    logarithmic: bool
    best: float | None


def style(place: int) -> tuple[str, str]:
    return _COLOURS[place % len(_COLOURS)], _DASHES[place // len(_COLOURS) % len(_DASHES)]


def chart(
    title: str,
    curves: Mapping[str, Curve | None],
    *,
    log: bool = False,
    marks: Sequence[int] = (),
    best: int | None = None,
) -> Chart | None:
    """A curve's place decides its colour, even if it is missing. `log` holds only where values suit it."""
    drawn = {label: _thinned(curve) for label, curve in curves.items() if curve}
    if not drawn:
        return None
    values = [value for curve in drawn.values() for _, value in curve]
    log = log and min(values) > 0 and max(values) > 10 * min(values)
    height: Callable[[float], float] = math.log10 if log else float
    low, high = height(min(values)), height(max(values))
    room = 0.06 * (high - low) if high - low > 1e-9 * abs(high) else 0.05 * abs(high) or 1
    low, high = low - room, high + room
    end = max(max(curve[-1][0] for curve in curves.values() if curve), 1)

    def y(level: float) -> float:
        return round(100 * (high - level) / (high - low), 2)

    lines = []
    for place, (label, curve) in enumerate(curves.items()):
        if curve:
            points = [(round(100 * step / end, 2), y(height(value))) for step, value in drawn[label]]
            lines.append(Line(label, *style(place), points, curve[-1][1]))
    levels = _log_ticks(low, high) if log else _ticks(low, high)
    return Chart(
        title,
        lines,
        [(100 * step / end, _step_text(step)) for step in _ticks(0, end, least=1)],
        [(y(level), f"{10**level if log else level:.5g}") for level in levels],
        sorted({round(100 * step / end, 1) for step in marks}),
        log,
        None if best is None or best > end else round(100 * best / end, 1),
    )


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    size = math.ceil(len(curve) / _MOST_POINTS)
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough), least)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high - low > 2.5:
        return _ticks(low, high, least=1)
    levels = (
        power + math.log10(factor) for power in range(math.floor(low), math.ceil(high)) for factor in (1, 3)
    )
    return [level for level in levels if low <= level <= high]


def _step_text(step: float) -> str:
    return f"{step / 1000:g}k" if step >= 10_000 else f"{step:g}"
