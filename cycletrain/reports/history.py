"""A run's metrics, read back as curves."""

import math
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

from cycletrain.runs.metrics_file import read_rows

Curve: TypeAlias = list[tuple[int, float]]


def read_curves(metrics: Path) -> dict[str, Curve]:
    """Each column's finite values by step."""
    curves: dict[str, Curve] = defaultdict(list)
    for step, row in read_rows(metrics).items():
        for name, value in row.items():
            if math.isfinite(value):
                curves[name].append((step, value))
    return dict(curves)


def latest(curves: dict[str, Curve], name: str) -> float | None:
    return curves[name][-1][1] if name in curves else None
