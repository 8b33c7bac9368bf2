"""One page for a run with a bug and its right twin."""

from cycletrain.bugs import Bug
from cycletrain.reports.charts import chart
from cycletrain.reports.crops import shared_crops
from cycletrain.reports.history import read_curves
from cycletrain.reports.render import write_page
from cycletrain.reports.runs import read_run
from cycletrain.runs.folder import RunFolder

_CHARTS = {
    "val/ssim": "Validation SSIM",
    "train/generator/ssim": "Training SSIM",
    "val/psnr": "Validation PSNR, dB",
}


def write_twins_page(bug: Bug, root: RunFolder) -> None:
    twins = {name: read_run(RunFolder(root.path / name)) for name in ("fixed", "broken")}
    errors = read_curves(RunFolder(twins["broken"].path).gradient_errors)
    write_page(
        root.report,
        "twins.html",
        bug=bug,
        twins=twins,
        charts=[
            chart(title, {name: run.curves.get(key) for name, run in twins.items()})
            for key, title in _CHARTS.items()
        ],
        errors=[
            chart(f"The {name}'s gradient error, %", {name: [(step, 100 * error) for step, error in curve]})
            for name, curve in errors.items()
        ],
        crops=shared_crops({name: run.path for name, run in twins.items()}),
    )
