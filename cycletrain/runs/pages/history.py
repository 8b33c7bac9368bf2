"""A run's metrics, read back as curves."""

import csv
import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

Curve: TypeAlias = list[tuple[int, float]]


def read_curves(metrics: Path) -> dict[str, Curve]:
    """Each column's finite values by step. A live run's last line may be half written, and is left out."""
    text = metrics.read_text(encoding="utf-8-sig", errors="replace") if metrics.exists() else ""
    curves: dict[str, Curve] = defaultdict(list)
    for row in csv.DictReader(text[: text.rfind("\n") + 1].splitlines()):
        for name, cell in row.items():
            if cell and name != "step":
                with suppress(ValueError, TypeError, KeyError):
                    if math.isfinite(value := float(cell)):
                        point = int(row["step"]), value
                        curves[name].append(point)
    return dict(curves)


def latest(curves: dict[str, Curve], name: str) -> float | None:
    return curves[name][-1][1] if name in curves else None
