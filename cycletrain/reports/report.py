"""`report.html`: one run at a glance."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from PIL import Image

from cycletrain.calibration.record import Calibration
from cycletrain.config.keys import leaves
from cycletrain.config.monitor import PERCEPTUAL, baseline_of, in_set, summary_key
from cycletrain.config.settings import Settings, TermSettings
from cycletrain.engine.meter import PREFIX
from cycletrain.evaluation.protocol import Score
from cycletrain.evaluation.samples import Crops
from cycletrain.reports.calibration import drawn
from cycletrain.reports.charts import Chart, chart
from cycletrain.reports.history import Curve, latest, read_curves
from cycletrain.reports.render import write_page
from cycletrain.reports.runs import short_names
from cycletrain.runs.folder import RunFolder

_SCORES = {
    "val/": "Generator",
    "val/bicubic_": "Bicubic",
    "val/rgb_": "Generator, in RGB",
    "val/bicubic_rgb_": "Bicubic, in RGB",
    "val/linear_": "A 9 x 9 linear filter",
    "val/round_trip/": "Generator, on the degenerator's LR",
    "val/degenerator/": "Degenerator, against LR",
}
# Any other name with one slash is a user's.
_OURS = (
    "val/psnr",
    "val/ssim",
    "val/bicubic_psnr",
    "val/bicubic_ssim",
    *(f"val/{of}rgb_{name}" for of in ("", "bicubic_") for name in ("psnr", "ssim")),
    "val/linear_psnr",
    "val/linear_ssim",
    *(f"val/bicubic_{name}" for name in PERCEPTUAL),
    "train/loss_scale",
    "train/skipped_steps",
)


@dataclass(frozen=True)
class _Term:
    name: str
    settings: TermSettings | None
    value: float | None
    norm: float | None
    cosines: list[float | None]


@dataclass(frozen=True)
class _Network:
    name: str
    terms: list[_Term]
    measured_at: int | None
    charts: list[Chart | None]


def write_report(
    settings: Settings,
    networks: list[str],
    step: int,
    scores: dict[str, float],
    images: list[tuple[str, Score, Score]],
    samples: dict[str, Crops],
    kernel: Image.Image | None,
    *,
    calibration: Calibration | None,
    caution: str | None,
) -> None:
    folder = RunFolder(Path(settings.run_dir))
    curves, best = read_curves(folder.metrics), folder.best.read_summary()
    write_page(
        folder.report,
        "report.html",
        name=short_names([folder.path])[folder.path],
        settings=settings,
        step=step,
        scores=_table(scores, _SCORES),
        sets={
            name: _table(scores, {in_set(prefix, name): label for prefix, label in _SCORES.items()})
            for name in settings.data.val_sets
        },
        skipped=int(latest(curves, "train/skipped_steps") or 0),
        best=best and (best.get("steps"), best.get(summary_key(settings.monitor))),
        images=images,
        samples=samples,
        kernel=kernel,
        calibration=calibration and drawn(calibration),
        caution=caution,
        sigma=latest(curves, "train/noise/sigma"),
        charts=_overview(curves, settings.monitor, best.get("steps"), list(settings.data.val_sets)),
        networks=[_network(settings, owner, curves) for owner in networks],
        config={
            key: value for key, value in leaves(settings.stored()).items() if value not in (None, {}, [])
        },
    )


def _table(scores: dict[str, float], labels: dict[str, str]) -> dict[str, tuple[float, float]]:
    """Return the PSNR and SSIM that are logged under each prefix, by its label."""
    return {
        label: (scores[f"{prefix}psnr"], scores[f"{prefix}ssim"])
        for prefix, label in labels.items()
        if f"{prefix}psnr" in scores
    }


def _overview(
    curves: dict[str, Curve], monitor: str, best: int | None, sets: list[str]
) -> list[Chart | None]:
    def lines(**names: str) -> dict[str, Curve | None]:
        return {label: curves.get(name) for label, name in names.items()}

    skips = [(0, 0.0), *curves.get("train/skipped_steps", [])]
    shown = {monitor, *(in_set("val/psnr", name) for name in sets)}
    marks = [step for (_, before), (step, after) in pairwise(skips) if after > before]
    return [
        chart(
            "Validation PSNR, dB",
            lines(generator="val/psnr", bicubic="val/bicubic_psnr", linear="val/linear_psnr"),
            best=best,
        ),
        chart(
            "Validation SSIM",
            lines(generator="val/ssim", bicubic="val/bicubic_ssim", linear="val/linear_ssim"),
            best=best,
        ),
        chart(
            "Training PSNR, dB", lines(generator="train/generator/psnr", degenerator="train/degenerator/psnr")
        ),
        chart("Training SSIM", lines(generator="train/generator/ssim", degenerator="train/degenerator/ssim")),
        chart(
            "Loss scale, with skipped steps in red", lines(scale="train/loss_scale"), log=True, marks=marks
        ),
        chart("The critic's scores", lines(real="train/critic/real_score", fake="train/critic/fake_score")),
        chart("Learned noise, 8-bit levels", lines(sigma="train/noise/sigma")),
        *(
            chart(
                name,
                {name: curve, "bicubic": curves.get(baseline_of(name))},
                best=best if name == monitor else None,
            )
            for name, curve in curves.items()
            if (name.count("/") == 1 or name in shown or name.endswith("/error"))
            and (name not in _OURS or (name == monitor and "rgb_" in name))
        ),
    ]


def _network(settings: Settings, owner: str, curves: dict[str, Curve]) -> _Network:
    """Its own terms, and those of other networks that were measured to reach it."""
    own = [name for name, term in settings.losses.get(owner, {}).items() if term.weight or term.share]
    own = [name for name in own if f"train/{owner}/{name}" in curves]
    prefix = f"{PREFIX}{owner}/norm/"
    norms = {name.removeprefix(prefix): curve for name, curve in curves.items() if name.startswith(prefix)}
    names = list(dict.fromkeys([*own, *norms]))

    def cosine(first: str, second: str) -> float | None:
        found = (
            latest(curves, f"{PREFIX}{owner}/cosine/{a}/{b}") for a, b in ((first, second), (second, first))
        )
        return next((value for value in found if value is not None), None)

    terms, values = [], {}
    for name in names:
        network, _, term = name.rpartition(".")
        key = f"train/{network or owner}/{term}"
        values[name] = curves.get(key)
        described = settings.losses.get(network or owner, {}).get(term)
        cosines = [cosine(name, other) for other in names]
        terms.append(_Term(name, described, latest(curves, key), latest(norms, name), cosines))
    charts = [
        chart("Loss terms, before their weights", values, log=True),
        chart("Gradient norms", {name: norms.get(name) for name in names}, log=True),
    ]
    return _Network(owner, terms, max((curve[-1][0] for curve in norms.values()), default=None), charts)
