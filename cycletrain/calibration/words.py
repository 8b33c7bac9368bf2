"""A calibration, told in sentences and a table."""

import torch

from cycletrain.calibration.compression import UNCOMPRESSED
from cycletrain.calibration.matching import MOST_SHIFT
from cycletrain.calibration.record import Calibration, PairFit
from cycletrain.images.kernels import response

_MOST_NAMED = 20
_VERDICTS = {"matches": "", "flat": "too flat or small to tell", "mismatch": "does not match"}
MISMATCH = (
    f"They show different scenes, are turned or zoomed differently, or lie over {MOST_SHIFT} LR pixels apart."
)


def facts(found: Calibration) -> dict[str, str]:
    frequency = torch.tensor([3 / 8 / found.scale], dtype=torch.float64)
    kept, usual = (float(response(each, frequency)) for each in (found.taps, found.bicubic))
    compressed = [each for each in found.jpeg if each < UNCOMPRESSED]
    quality = " to ".join(map(str, dict.fromkeys(compressed[:1] + compressed[-1:])))
    sigma, black, white = found.noise.sigma, found.noise.black, found.noise.white
    misfit = f", and edges differ as much as {found.misfit:.0%} would make them" * bool(found.pairs)
    agreement = f"{found.agreement:.0%} with the estimate that needs no pairs"
    return {
        "Blur": f"keeps {kept:.0%} of the contrast at 3/8 cycle per LR pixel (bicubic: {usual:.0%})",
        "Spread": f"{found.spread:.0%} of the blur's width{misfit}",
        "Noise": f"sigma {sigma:.2f} grey levels ({black:.2f} at black, {white:.2f} at white)",
        "JPEG": f"quality {quality}" if compressed else "none",
        **({"Agreement": agreement} if found.agreement < 1 else {}),
    }


def headline(found: Calibration) -> str:
    used = sum(each.verdict != "mismatch" for each in found.pairs)
    source = f"on {used} pair{'s' * (used != 1)}" if found.pairs else "without pairs"
    return f"Calibrated {source}. " + " ".join(f"{name}: {fact}." for name, fact in facts(found).items())


def cautions(found: Calibration) -> list[str]:
    said = []
    if wrong := mismatched(found):
        names = ", ".join(wrong[:_MOST_NAMED]) + ", ..." * (len(wrong) > _MOST_NAMED)
        said.append(
            f"{len(wrong)} of {len(found.pairs)} pairs do not match, and are left out: {names}. {MISMATCH}"
        )
    if found.weak:
        said.append(
            f"The evidence is weak: {found.weak}. So the blur stays near bicubic, the safe assumption."
        )
    return said


def mismatched(found: Calibration) -> list[str]:
    return [each.name for each in found.pairs if each.verdict == "mismatch"]


def table(found: Calibration) -> list[list[str]]:
    headings = ["pair", "shift x", "shift y", "gain", "offset", "width", "residual", "correlation", ""]
    return [headings, *map(_row, found.pairs)]


def _row(fit: PairFit) -> list[str]:
    cells = [
        f"{fit.shift_x:+z.2f}",
        f"{fit.shift_y:+z.2f}",
        f"{fit.gain:.3f}",
        f"{fit.offset:+z.1f}",
        f"{fit.width:.2f}",
    ]
    measured = ["-"] * 6 if fit.residual is None else [*cells, f"{fit.residual:.2f}"]
    correlation = "-" if fit.correlation is None else f"{fit.correlation:.2f}"
    return [fit.name, *measured, correlation, _VERDICTS[fit.verdict]]
