"""`metrics.csv`: one row per logged step."""

import csv
import io
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from cycletrain.files import replacing, writing

Row: TypeAlias = Mapping[str, float]


def read_rows(path: Path) -> dict[int, dict[str, float]]:
    """By step. A live run's last line may be half written, and is left out."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    rows: dict[int, dict[str, float]] = {}
    for row in csv.DictReader(text[: text.rfind("\n") + 1].splitlines()):
        for name, cell in row.items():
            if cell and name != "step":
                with suppress(ValueError, TypeError, KeyError):
                    rows.setdefault(int(row["step"]), {})[name] = float(cell)
    return rows


class MetricsFile:
    """Lightning's CSVLogger deletes the file when a run resumes, and splits one step over several rows."""

    def __init__(self, path: Path, step: int) -> None:
        """Rows after `step` are dropped: a killed run logged them, and its resumption will again."""
        self._path = path
        self._columns = ["step"]
        self._rewrite(up_to=step)

    def append(self, step: int, values: Mapping[str, float]) -> None:
        new = [name for name in values if name not in self._columns]
        if new:
            self._rewrite(step, new)
        with writing(self._path), self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow({"step": step, **values})

    def _rewrite(self, up_to: int, new_columns: list[str] | None = None) -> None:
        text = self._path.read_text(encoding="utf-8-sig") if self._path.exists() else ""
        # A kill can leave half a line at the end.
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        rows = [row for row in reader if row.get("step", "").isdecimal() and int(row["step"]) <= up_to]
        self._columns = list(dict.fromkeys(["step", *(reader.fieldnames or ()), *(new_columns or ())]))
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, self._columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
        with replacing(self._path) as file:
            file.write(buffer.getvalue().encode())
