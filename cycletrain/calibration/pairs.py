"""Calibrating a camera from pairs, which may be misaligned and differ in brightness."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cycletrain.calibration.compression import jpeg_quality, qualities
from cycletrain.calibration.kernel import fit_kernel
from cycletrain.calibration.matching import Match, match
from cycletrain.calibration.noise import noise_of_pairs
from cycletrain.calibration.record import MOST_VARIATION, Calibration, Noise, PairFit, kernel_side
from cycletrain.calibration.registration import Registration, register
from cycletrain.images.arrays import ImagePair
from cycletrain.images.kernels import bicubic_kernel, warped

_TILES_IN_ALL, _MOST_TILES, _LEAST_TILES = 400, 64, 4
_MOST_FITTED = 100
_ROUNDS = 3
# The first reach twice the LR's highest frequency, which is more than lenses pass. Binned pixels need more.
_WAVES, _FINE_WAVES = 16, 28
_FINE_TILES, _MOST_FINE_MISFIT = 128, 0.12
# Standard deviations of the logarithm of a blur's width: among cameras, and of an estimate that says little.
_AMONG_CAMERAS, _WEAK = 0.3, 0.1
# A camera that is exactly one kernel shows this much spread and misfit, from the fit's own errors.
_EXACT = 0.025

Looked = tuple[Match, int]


def look_at(pair: ImagePair, scale: int, among: int) -> Looked:
    """All that is needed of one of `among` pairs, so that its pixels can be let go."""
    tiles = max(_LEAST_TILES, min(_MOST_TILES, _TILES_IN_ALL // among))
    return match(pair, scale, tiles), jpeg_quality(pair.lr)


def calibrate_pairs(looked: Sequence[Looked], scale: int) -> Calibration:
    matches = [each for each, _ in looked]
    bicubic = bicubic_kernel(scale, kernel_side(scale))
    kernel, symmetric = bicubic, True
    found = {place: register(each, kernel, scale, None) for place, each in enumerate(matches) if len(each.lr)}
    detailed = [place for place in found if matches[place].verdict == "matches"]
    for _ in range(_ROUNDS if detailed else 0):
        fitted = detailed[:: math.ceil(len(detailed) / _MOST_FITTED)]
        kernel, symmetric = fit_kernel([found[place] for place in fitted], scale, _WAVES)
        found = {place: register(each.match, kernel, scale, each) for place, each in found.items()}

    coarse = [found[place] for place in detailed]
    if _EXACT < (misfit := _misfit(coarse)) < _MOST_FINE_MISFIT:
        some = coarse[:: math.ceil(sum(len(each.shifts) for each in coarse) / _FINE_TILES)]
        fine = fit_kernel(some, scale, _FINE_WAVES)
        again = {place: register(each.match, fine[0], scale, each) for place, each in found.items()}
        if _misfit([again[place] for place in detailed]) < 0.6 * misfit:
            (kernel, symmetric), found = fine, again

    telling = [found[place] for place in detailed]
    spread, doubt = _spread(telling)
    misfit = _misfit(telling)
    kernel = torch.lerp(bicubic, kernel, _AMONG_CAMERAS**2 / (_AMONG_CAMERAS**2 + doubt**2))
    shift = _agreed_shift(telling, scale)
    tiles = [(each.match.lr.double(), each.predicted) for each in found.values()]
    return Calibration(
        scale=scale,
        kernel=warped(kernel, -shift).tolist(),
        spread=spread,
        misfit=misfit,
        variation=min(MOST_VARIATION, 4 * max(misfit - _EXACT, spread - _EXACT, 0)),
        noise=noise_of_pairs(tiles) if tiles else Noise(),
        jpeg=qualities([quality for _, quality in looked]),
        weak=_weakness(matches, doubt),
        pairs=[_describe(each, found.get(place), spread) for place, each in enumerate(matches)],
        shift_x=float(shift[1]),
        shift_y=float(shift[0]),
        symmetric=symmetric and float(shift.norm()) < scale / 16,
    )


def _spread(registered: Sequence[Registration]) -> tuple[float, float]:
    """How much more the tiles' widths differ than their errors explain, and the error of their mean."""
    if not registered:
        return 0, math.inf
    widths = torch.cat([each.widths for each in registered])
    errors = torch.cat([each.width_variances for each in registered])
    candidates = torch.linspace(0, 0.5, 101, dtype=torch.float64)[:, None]
    variances = errors + candidates**2
    # Student's t, so that one tile in which something has moved is no spread.
    best = int((variances.log() + 5 * (widths.square() / (4 * variances)).log1p()).sum(1).argmin())
    return float(candidates[best]), float((1 / variances[best]).sum() ** -0.5)


def _misfit(registered: Sequence[Registration]) -> float:
    """From how much more is left over at edges than elsewhere, so that noise drops out."""
    if not registered:
        return 0
    squares = torch.cat([(each.match.lr - each.predicted).square().flatten() for each in registered])
    edges = torch.cat([each.edges.flatten() for each in registered])
    strong = edges > edges.quantile(0.8)
    rise, run = (each[strong].mean() - each[~strong].mean() for each in (squares, edges))
    return float((rise / run).nan_to_num().clamp(min=0).sqrt())


def _agreed_shift(registered: Sequence[Registration], scale: int) -> Tensor:
    """The mean shift, as far as it stands out from how the pairs differ. Past an LR pixel it is chance."""
    if not registered:
        return torch.zeros(2, dtype=torch.float64)
    shifts = torch.stack([each.shift + torch.tensor(each.match.whole) for each in registered])
    mean = shifts.mean(0)
    if mean.norm() > max(scale, 2):
        return 0 * mean
    # One pair has nothing to agree with, but a shift that is as good as none costs nothing to keep.
    variance = shifts.var(0).sum() if len(shifts) > 1 else (scale / 16) ** 2
    return mean * (1 - 4 * variance / len(shifts) / (mean.square().sum() + 1e-12)).clamp(min=0)


def _weakness(matches: Sequence[Match], doubt: float) -> str | None:
    if all(each.verdict == "mismatch" for each in matches):
        return "no pair matches"
    return "the pairs have too little detail to show the blur" if doubt > _WEAK else None


def _describe(match: Match, found: Registration | None, spread: float) -> PairFit:
    if found is None:
        return PairFit(name=match.name, verdict=match.verdict, correlation=match.correlation)
    down, across = (found.shift + torch.tensor(match.whole)).tolist()
    weights = 1 / (found.width_variances + spread**2)
    return PairFit(
        name=match.name,
        verdict=match.verdict,
        correlation=match.correlation,
        shift_x=across,
        shift_y=down,
        gain=found.gain,
        offset=found.offset,
        width=math.exp(weights @ found.widths / (weights.sum() + _AMONG_CAMERAS**-2)),
        residual=float(found.variances.mean().sqrt()),
    )
