"""Several runs side by side: a table for the terminal, and a page with their curves."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cycletrain.errors import Refusal, refuse_all
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.keys import Config
from cycletrain.runs.pages.charts import chart, style
from cycletrain.runs.pages.differences import differing
from cycletrain.runs.pages.history import Curve, latest, read_curves
from cycletrain.runs.pages.render import number, write_page
from cycletrain.runs.settings import check_settings
from cycletrain.runs.weights import ROLES

logger = logging.getLogger(__name__)

_CHARTS = {
    "val/psnr": "Validation PSNR, dB",
    "val/ssim": "Validation SSIM",
    "train/generator/psnr": "Training PSNR, dB",
    "train/generator/ssim": "Training SSIM",
    "train/generator/loss": "The generator's loss",
    "train/degenerator/loss": "The degenerator's loss",
    "train/critic/loss": "The critic's loss",
}
_HEADINGS = ("rank", "run", "PSNR", "SSIM", "over bicubic", "at step")


@dataclass(frozen=True)
class _Run:
    path: Path
    config: Config
    curves: dict[str, Curve]
    step: int | None
    psnr: float | None
    ssim: float | None
    bicubic: float | None


def compare(paths: Sequence[Path], page: Path) -> str:
    """Write the page, and return the table."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output is {page}, but must be an .html file.")
    runs = sorted(_read_all(paths), key=lambda run: (run.psnr is None, -(run.psnr or 0)))
    names = _names([run.path for run in runs])
    settings = differing([run.config for run in runs])
    rows = [
        [*_scores(rank, names[rank - 1], run), *(values[rank - 1] for values in settings.values())]
        for rank, run in enumerate(runs, start=1)
    ]
    caution = None
    if len({round(run.bicubic, 3) for run in runs if run.bicubic is not None}) > 1:
        caution = "These runs were validated on different images, so their scores do not compare directly."
        logger.warning("%s", caution)
    charts = [
        chart(
            title,
            {name: run.curves.get(key) for name, run in zip(names, runs, strict=True)},
            log="loss" in key,
        )
        for key, title in _CHARTS.items()
    ]
    headings = [*_HEADINGS, *settings]
    page.parent.mkdir(parents=True, exist_ok=True)
    styles = list(map(style, range(len(runs))))
    write_page(
        page, "compare.html", headings=headings, rows=rows, styles=styles, charts=charts, caution=caution
    )
    logger.info("Wrote %s", page)
    return _table([headings, *rows])


def _read_all(paths: Sequence[Path]) -> list[_Run]:
    runs: dict[Path, _Run] = {}
    problems = []
    for path in paths:
        inside = [] if RunFolder(path).config.exists() else sorted(path.glob("*/config.yaml"))
        for each in [config.parent for config in inside] or [path]:
            try:
                runs[each.resolve()] = _read(RunFolder(each))
            except Refusal as refusal:
                problems.append(str(refusal))
    refuse_all("The comparison", problems)
    return list(runs.values())


def _read(folder: RunFolder) -> _Run:
    config, curves = folder.read_config(), read_curves(folder.metrics)
    with suppress(Refusal):  # An older run gets the defaults of newer keys, so that they do not differ.
        config = check_settings(config).model_dump()
    step = curves["val/psnr"][-1][0] if "val/psnr" in curves else None
    scores = [latest(curves, f"val/{name}") for name in ("psnr", "ssim", "bicubic_psnr")]
    # The summary scores the saved weights. A run that has saved nothing yet has only its curves.
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads(folder.summary.read_bytes())
        saved = [
            None if summary[name] is None else float(summary[name])
            for name in ("psnr", "ssim", "bicubic_psnr")
        ]
        step, scores = int(summary["steps"]), saved
    if folder.weights("generator").exists():
        untrained = {role: None for role in ROLES if not folder.weights(role).exists()}
        config |= untrained
        if isinstance(config.get("optim"), dict):
            config["optim"] |= untrained
    return _Run(folder.path, config, curves, step, *scores)


def _names(paths: list[Path]) -> list[str]:
    """From the folder that holds them all."""
    whole = [path.resolve() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in whole]))
    root = root.parent if all(path.name.isdecimal() for path in whole) else root
    return [str(path.relative_to(root)) for path in whole]


def _scores(rank: int, name: str, run: _Run) -> list[str]:
    gain = None if run.psnr is None or run.bicubic is None else run.psnr - run.bicubic
    place = "-" if run.psnr is None else str(rank)
    return [
        place,
        name,
        number(run.psnr, ".3f"),
        number(run.ssim, ".4f"),
        number(gain, "+.3f"),
        number(run.step, "d"),
    ]


def _table(rows: list[list[str]]) -> str:
    # A stranger's run could otherwise send control codes to the terminal.
    rows = [["".join(c if c.isprintable() else ascii(c)[1:-1] for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
