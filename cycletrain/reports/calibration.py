"""A calibration, drawn: on a page of its own, or in a run's report."""

from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from cycletrain.calibration.family import departures
from cycletrain.calibration.record import Calibration
from cycletrain.calibration.words import cautions, facts, table
from cycletrain.evaluation.kernel import draw_kernel
from cycletrain.images.kernels import response
from cycletrain.reports.charts import Chart, chart
from cycletrain.reports.history import Curve
from cycletrain.reports.render import write_page


@dataclass(frozen=True)
class Drawn:
    facts: dict[str, str]
    cautions: list[str]
    table: list[list[str]]
    kernel: Image.Image | None
    charts: list[Chart | None]
    arrows: list[tuple[str, float, float]]
    """Each pair's name and shift, as shares of `longest`."""
    longest: float


def drawn(found: Calibration) -> Drawn:
    per_cent = torch.arange(0, min(100, 50 * found.scale) + 1, 2)

    def kept(kernel: Tensor) -> Curve:
        return list(
            zip(
                per_cent.tolist(),
                response(kernel, per_cent.double() / 100 / found.scale).tolist(),
                strict=True,
            )
        )

    blur = {"this camera": kept(found.taps), "bicubic": kept(found.bicubic)}
    if found.variation:
        family = sorted(
            map(kept, found.taps + departures(found)[:32]), key=lambda each: each[len(each) // 3][1]
        )
        blur |= {"the sharpest trained on": family[-1], "the softest": family[0]}
    black, white = found.noise.black**2, found.noise.white**2
    noise = [(level, (black + (white - black) * level / 255) ** 0.5) for level in range(0, 256, 5)]
    shifted = [each for each in found.pairs if each.residual is not None]
    longest = max([1.0, *(abs(by) for each in shifted for by in (each.shift_x, each.shift_y))])
    return Drawn(
        facts(found),
        cautions(found),
        table(found),
        draw_kernel(found.taps, found.scale),
        [
            chart("Contrast kept, by cycles per 100 LR pixels", blur),
            chart("Noise in grey levels, by brightness", {"sigma": noise}),
        ],
        [(each.name, each.shift_x / longest, each.shift_y / longest) for each in shifted],
        longest,
    )


def write_calibration(page: Path, found: Calibration) -> None:
    write_page(page, "calibration.html", calibration=drawn(found), scale=found.scale)
