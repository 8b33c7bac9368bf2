"""A kernel of any shape, by least squares on registered tiles, which keeps only what the pairs agree on."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cycletrain.calibration.record import kernel_side
from cycletrain.calibration.registration import CORRELATED, Registration
from cycletrain.images.kernels import lens_kernel, offsets, warp

# How far a kernel's middle is expected to be from a plain lens's, as a share of one tap of the block mean.
_PRIOR_SPREAD = 0.15
_LENS_SPREAD, _LENS_ROUNDS, _STEP = 0.4, 8, 1e-3
# An uneven part matters once it moves the LR by this share of what the fit leaves over.
_SLIGHT = 0.35


def fit_kernel(registered: Sequence[Registration], scale: int, count: int) -> tuple[Tensor, bool]:
    """The kernel, of `count` waves along each side, and whether it is the same when flipped or turned."""
    side = kernel_side(scale)
    ramp = torch.arange(1, side + 1, dtype=torch.float64)
    waves = (math.pi * ramp[:, None] * ramp[:count] / (side + 1)).sin() * (2 / (side + 1)) ** 0.5
    halves, pixels = _normal_equations(registered, waves, scale)
    gram, moments = (first + second for first, second in zip(*halves, strict=True))
    kernel, *apart = (_solve(*each, waves, scale) for each in ((gram, moments), *halves))

    def flat(part: Tensor) -> Tensor:
        return (waves.T @ part @ waves).flatten()

    even, *uneven = _by_symmetry(kernel)
    kept = torch.zeros_like(even)
    for part, *found in zip(uneven, *(_by_symmetry(each)[1:] for each in apart), strict=True):
        # The share of what each half found that serves the other best. A half without edges has little say.
        helps, moves = 0.0, 1e-12
        for theirs, (own_gram, own_moments) in zip(map(flat, reversed(found)), halves, strict=True):
            helps += float(theirs @ (own_moments - own_gram @ flat(kernel - part)))
            moves += float(theirs @ own_gram @ theirs)
        kept += min(max(helps / moves, 0), 1) ** 2 * part
    return even + kept, float(flat(kept) @ gram @ flat(kept)) * CORRELATED / pixels < _SLIGHT**2


def _normal_equations(
    registered: Sequence[Registration], waves: Tensor, scale: int
) -> tuple[list[tuple[Tensor, Tensor]], int]:
    """For two halves of the evidence: of the pairs, or of the tiles if one pair is all that has detail."""
    size = waves.shape[1] ** 2
    halves = [(waves.new_zeros(size, size), waves.new_zeros(size)) for _ in range(2)]
    detailed = [each for each in registered if each.match.verdict == "matches"]
    # A flat tile has a small residual, and would otherwise outvote those that show the blur.
    floor, pixels = torch.cat([each.variances for each in detailed]).median(), 0
    for number, each in enumerate(detailed):
        for place, (lr, hr) in enumerate(zip(each.match.lr, each.match.hr, strict=True)):
            down, across = (warp(len(waves), -each.shifts[place]) @ waves).float()
            rows = (hr - hr.mean()).unfold(1, len(waves), scale) @ across
            columns = (rows.unfold(0, len(waves), scale) @ down).mT.reshape(-1, size) * each.gain
            columns, wanted = (columns - columns.mean(0)).double(), (lr - lr.mean()).flatten().double()
            weight = 1 / (CORRELATED * float(each.variances[place].clamp(min=floor)))
            gram, moments = halves[(number if len(detailed) > 1 else place) % 2]
            gram += weight * columns.T @ columns
            moments += weight * columns.T @ wanted
            pixels += len(wanted)
    return halves, pixels


def _solve(gram: Tensor, moments: Tensor, waves: Tensor, scale: int) -> Tensor:
    """The nearest plain lens, plus the likeliest change that sums to zero. Far taps change less."""
    side, count = waves.shape
    basis = torch.kron(waves, waves)
    lens = _nearest_lens(gram, moments, basis, scale)
    squares = (offsets(side).square() + offsets(side)[:, None].square()).flatten() / (1.5 * scale) ** 2
    penalised = basis * (1 + squares[:, None]) * scale**2 / _PRIOR_SPREAD
    system, sums = gram + penalised.T @ penalised, basis.sum(0)
    wanted = moments - gram @ (basis.T @ lens.flatten())
    free, along = torch.linalg.solve(system, torch.stack([wanted, sums], dim=1)).unbind(1)
    change = free - along * (sums @ free) / (sums @ along)
    return lens + waves @ change.view(count, count) @ waves.T


def _nearest_lens(gram: Tensor, moments: Tensor, basis: Tensor, scale: int) -> Tensor:
    """Its four numbers carry what soft scenes show over to the frequencies that they lack."""
    side, eye = kernel_side(scale), torch.eye(4, dtype=torch.float64)
    shape = torch.zeros(4, dtype=torch.float64)
    for _ in range(_LENS_ROUNDS):
        here, *near = (
            lens_kernel(each, scale, side).flatten() @ basis for each in (shape, *shape + _STEP * eye)
        )
        slopes = (torch.stack(near) - here) / _STEP
        pull = slopes @ (moments - gram @ here) - shape / _LENS_SPREAD**2
        shape += torch.linalg.solve(slopes @ gram @ slopes.T + eye / _LENS_SPREAD**2, pull).clamp(-0.3, 0.3)
    return lens_kernel(shape, scale, side)


def _by_symmetry(kernel: Tensor) -> list[Tensor]:
    """The part that no flip or turn changes, the stretch or slant, and the lopsided rest."""
    centred = (kernel + kernel.flip(0, 1)) / 2
    upright = (centred + centred.flip(0)) / 2
    even = (upright + upright.T) / 2
    return [even, centred - even, kernel - centred]
