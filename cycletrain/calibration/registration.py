"""One pair's sub-pixel shifts and gain, under a given kernel.

It moves the kernel, not the pictures. Resampling blurs a picture, and that would be taken for the camera's.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.calibration.matching import Match
from cycletrain.calibration.tiles import local_mean
from cycletrain.images.kernels import warped

CORRELATED = 8
"""Neighbouring residuals are alike, so about this many count as one."""
ROUNDING = 1 / 12
# Standard deviations, in LR pixels: of a tile's shift from its pair's, and of that from the match's.
_LOCAL_SHIFT, _PAIRS_SHIFT = 0.1, 0.25
_GAIN_SPREAD = 0.2
_STEP = 0.02


@dataclass(frozen=True)
class Registration:
    match: Match
    shifts: Tensor
    """Of each tile: HR pixels down and across by which LR's scene lies beyond `match.whole`."""
    shift: Tensor
    """Of the pair."""
    gain: float
    offset: float
    predicted: Tensor
    """The LR tiles as the kernel makes them, each at its true brightness."""
    variances: Tensor
    """Of each tile's residual."""
    widths: Tensor
    """The logarithm of each tile's blur over the kernel's."""
    width_variances: Tensor
    edges: Tensor
    """At each pixel, the mean square by which its neighbours would change with that logarithm."""


def register(match: Match, kernel: Tensor, scale: int, earlier: Registration | None) -> Registration:
    lr, pixels = match.lr.double(), match.lr[0].numel()
    shifts = earlier.shifts if earlier else torch.zeros(len(lr), 2, dtype=torch.float64)
    eye = torch.eye(2, dtype=torch.float64)
    local, overall = ((each * scale) ** -2 * eye for each in (_LOCAL_SHIFT, _PAIRS_SHIFT))
    for last in (False, False, True):
        made, *slopes, widening = _responses(match.hr, kernel, shifts, scale)
        gain, offset = _tone(made, lr)
        residual = _centred(lr - gain * made)
        variances = residual.square().mean((1, 2)) + ROUNDING
        if last:
            break
        # One Gauss-Newton step, for the pair's shift and each tile's departure from it together.
        jacobian = gain * torch.stack([_centred(each).flatten(1) for each in slopes], dim=1)
        weighted = jacobian / (CORRELATED * variances[:, None, None])
        certainty = weighted @ jacobian.mT
        pull = certainty @ shifts[..., None] + weighted @ residual.flatten(1)[..., None]
        freedom = torch.linalg.inv(certainty + local)
        shift = torch.linalg.solve(
            (local @ freedom @ certainty).sum(0) + overall, (local @ freedom @ pull).sum(0)
        )
        shifts = (freedom @ (pull + local @ shift))[..., 0].clamp(-scale, scale)

    widening = gain * _centred(widening)
    energy = widening.square().mean((1, 2)) + 1e-9
    widths = (widening * residual).mean((1, 2)) / energy
    doubt = CORRELATED * variances / (pixels * energy)
    edges, made = local_mean(widening.square(), 3), lr - residual
    return Registration(match, shifts, shift[:, 0], gain, offset, made, variances, widths, doubt, edges)


def _responses(hr: Tensor, kernel: Tensor, shifts: Tensor, scale: int) -> list[Tensor]:
    """Each tile's LR, and how that changes with a shift down, a shift across, and the width's logarithm."""
    centre = warped(kernel, -shifts)
    steps = _STEP * torch.eye(2, dtype=torch.float64)
    others = [*(warped(kernel, -shifts - step) for step in steps), warped(kernel, -shifts, 1 + _STEP)]
    kernels = torch.stack([centre, *((each - centre) / _STEP for each in others)], dim=1).flatten(0, 1)
    blocks, weights = (F.pixel_unshuffle(each, scale) for each in (hr[None], kernels[:, None].float()))
    return list(F.conv2d(blocks, weights, groups=len(hr))[0].unflatten(0, (len(hr), 4)).double().unbind(1))


def _tone(made: Tensor, lr: Tensor) -> tuple[float, float]:
    """Gain and offset. Clipped pixels have no say, and a flat picture has a gain of 1."""
    inside = (lr > 1) & (lr < 254) & (made > 1) & (made < 254)
    x, y = (made[inside], lr[inside]) if inside.sum() > 16 else (made.flatten(), lr.flatten())
    dx, dy = x - x.mean(), y - y.mean()
    prior = CORRELATED * ((dy - dx).square().mean() + ROUNDING) / _GAIN_SPREAD**2
    gain = float((dx @ dy + prior) / (dx @ dx + prior))
    return gain, float(y.mean() - gain * x.mean())


def _centred(tiles: Tensor) -> Tensor:
    return tiles - tiles.mean((1, 2), keepdim=True)
