"""Taking out of a pair what its calibration explains, so that a generator does not learn it."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.calibration.record import USUAL_CONTRAST, Calibration, PairFit
from cycletrain.images.arrays import Pixels
from cycletrain.images.kernels import warp
from cycletrain.images.pixels import to_pixels, to_tensor

_TAPS = 13
# In HR pixels. Resampling costs more sharpness than a smaller shift does.
_LEAST_SHIFT = 0.25


def shift_of(fit: PairFit, calibration: Calibration) -> tuple[float, float]:
    """Down and across, beyond the camera's own."""
    down, across = fit.shift_y - calibration.shift_y, fit.shift_x - calibration.shift_x
    return (down, across) if math.hypot(down, across) >= _LEAST_SHIFT else (0, 0)


def corrected(hr: Pixels, lr: Pixels, fit: PairFit, calibration: Calibration) -> tuple[Pixels, Pixels]:
    """HR is moved onto LR, whose noise and aliasing must stay as they are. LR is given HR's tones."""
    scale = calibration.scale
    for axis, shift in enumerate(shift_of(fit, calibration)):
        whole = round(shift)
        first, last = max(-(-whole // scale), 0), lr.shape[axis] + min(whole // scale, 0)
        if shift != whole:
            hr = to_pixels(_moved(_values(hr), shift - whole, axis), hr.dtype)
        lr = lr.take(range(first, last), axis)
        hr = hr.take(range(first * scale - whole, last * scale - whole), axis)
    values = (_values(lr) - fit.offset / 255) / fit.gain
    # A camera that sharpens gives its LR more contrast, and the generator must learn to take that away.
    own = min(max(fit.gain - 1, 0), calibration.variation)
    own += (1 - calibration.agreement) * (USUAL_CONTRAST * calibration.irregularity - own)
    return hr, to_pixels(values + own * (values - values.mean((2, 3), keepdim=True)), np.dtype(np.uint16))


def _values(pixels: Pixels) -> Tensor:
    return to_tensor(pixels, "rgb")[:, : pixels.shape[2]]


def _moved(image: Tensor, shift: float, axis: int) -> Tensor:
    taps = warp(_TAPS, torch.tensor(shift, dtype=torch.float64))[_TAPS // 2]
    taps = (taps / taps.sum()).float().view((1, 1, -1, 1) if axis == 0 else (1, 1, 1, -1))
    padding = [0, 0, _TAPS // 2, _TAPS // 2] if axis == 0 else [_TAPS // 2, _TAPS // 2, 0, 0]
    return F.conv2d(F.pad(image, padding, mode="replicate").transpose(0, 1), taps).transpose(0, 1)
