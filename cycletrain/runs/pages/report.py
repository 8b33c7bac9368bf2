"""`report.html`: one run at a glance."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from cycletrain.engine.meter import PREFIX
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.keys import leaves
from cycletrain.runs.pages.charts import Chart, chart
from cycletrain.runs.pages.history import Curve, latest, read_curves
from cycletrain.runs.pages.render import write_page
from cycletrain.runs.settings import Settings, TermSettings
from cycletrain.runs.validation import Validation

_SCORES = {
    "val/": "Generator",
    "val/bicubic_": "Bicubic",
    "val/round_trip/": "Generator, on the degenerator's LR",
    "val/degenerator/": "Degenerator, against LR",
}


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


def write_report(settings: Settings, roles: list[str], step: int, validation: Validation) -> None:
    folder = RunFolder(Path(settings.run_dir))
    curves, scores = read_curves(folder.metrics), validation.scores
    write_page(
        folder.report,
        "report.html",
        name=folder.path.name,
        settings=settings,
        step=step,
        scores={
            label: (scores[f"{prefix}psnr"], scores[f"{prefix}ssim"])
            for prefix, label in _SCORES.items()
            if f"{prefix}psnr" in scores
        },
        skipped=int(latest(curves, "train/skipped_steps") or 0),
        samples=validation.samples,
        kernel=validation.kernel,
        sigma=latest(curves, "train/noise/sigma"),
        charts=_overview(curves),
        networks=[_network(settings, role, curves) for role in roles],
        config={
            key: value for key, value in leaves(settings.model_dump()).items() if value not in (None, {})
        },
    )


def _overview(curves: dict[str, Curve]) -> list[Chart | None]:
    def lines(**names: str) -> dict[str, Curve | None]:
        return {label: curves.get(name) for label, name in names.items()}

    skips = [(0, 0.0), *curves.get("train/skipped_steps", [])]
    marks = [step for (_, before), (step, after) in pairwise(skips) if after > before]
    return [
        chart("Validation PSNR, dB", lines(generator="val/psnr", bicubic="val/bicubic_psnr")),
        chart("Validation SSIM", lines(generator="val/ssim", bicubic="val/bicubic_ssim")),
        chart(
            "Training PSNR, dB", lines(generator="train/generator/psnr", degenerator="train/degenerator/psnr")
        ),
        chart("Training SSIM", lines(generator="train/generator/ssim", degenerator="train/degenerator/ssim")),
        chart(
            "Loss scale, with skipped steps in red", lines(scale="train/loss_scale"), log=True, marks=marks
        ),
        chart("The critic's scores", lines(real="train/critic/real_score", fake="train/critic/fake_score")),
        chart("Learned noise, 8-bit levels", lines(sigma="train/noise/sigma")),
    ]


def _network(settings: Settings, role: str, curves: dict[str, Curve]) -> _Network:
    """Its own terms, and those of other networks that were measured to reach it."""
    own = [name for name, term in getattr(settings.losses, role).items() if term.weight]
    own = [name for name in own if f"train/{role}/{name}" in curves]
    prefix = f"{PREFIX}{role}/norm/"
    norms = {name.removeprefix(prefix): curve for name, curve in curves.items() if name.startswith(prefix)}
    names = list(dict.fromkeys([*own, *norms]))

    def cosine(first: str, second: str) -> float | None:
        found = (
            latest(curves, f"{PREFIX}{role}/cosine/{a}/{b}") for a, b in ((first, second), (second, first))
        )
        return next((value for value in found if value is not None), None)

    terms, values = [], {}
    for name in names:
        network, _, term = name.rpartition(".")
        key = f"train/{network or role}/{term}"
        values[name] = curves.get(key)
        described = getattr(settings.losses, network or role, {}).get(term)
        cosines = [cosine(name, other) for other in names]
        terms.append(_Term(name, described, latest(curves, key), latest(norms, name), cosines))
    charts = [
        chart("Loss terms, before their weights", values, log=True),
        chart("Gradient norms", {name: norms.get(name) for name in names}, log=True),
    ]
    return _Network(role, terms, max((curve[-1][0] for curve in norms.values()), default=None), charts)
