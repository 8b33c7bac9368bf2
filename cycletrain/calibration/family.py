"""The cameras that a generator is trained on. One exact kernel is brittle, however well it is fitted."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.calibration.record import USUAL_CONTRAST, Calibration
from cycletrain.data.draws import Draws
from cycletrain.images.kernels import blur_and_shrink, offsets, warped
from cycletrain.images.pixels import standard_layout, trim

_MEMBERS = 128
# A kernel's shape is taken to vary too, towards bicubic's and away, this many times as far as its width.
_SHAPE = 2.0
# The rest are for a camera as irregular as real ones are. docs/real-camera.md says what each stands for.
_MOST_BLEED = 1.2
_CONTRAST_SPREAD = 0.1
_DOUBT = 0.2


def departures(calibration: Calibration) -> Tensor:
    """Differences from the calibrated kernel, which cover its variation evenly."""
    spread = calibration.variation
    evenly = torch.quasirandom.SobolEngine(2).draw(_MEMBERS, dtype=torch.float64)
    width, shape = (2 * evenly - 1 + 1 / _MEMBERS).T
    kernel, shift = calibration.taps, torch.tensor([calibration.shift_y, calibration.shift_x]).double()
    widened = warped(warped(kernel, shift), -shift.expand(_MEMBERS, 2), (spread * width).exp())
    bicubic = warped(calibration.bicubic, -shift)
    return torch.lerp(widened, bicubic, _SHAPE * spread * shape[:, None, None]) - kernel


class Family(nn.Module):
    """Gives each patch a camera of its own. It has no weights, and is made anew from the calibration."""

    departures: Tensor
    lens: Tensor

    def __init__(self, calibration: Calibration) -> None:
        super().__init__()
        self._scale, self._irregularity = calibration.scale, calibration.irregularity
        bell = (-2 * (offsets(3 * self._scale) / self._scale).square()).exp().float()
        self.register_buffer("departures", departures(calibration).float(), persistent=False)
        self.register_buffer("lens", torch.outer(bell, bell) / bell.sum() ** 2, persistent=False)

    def forward(self, lr: Tensor, hr: Tensor, margin: int, draws: Draws) -> tuple[Tensor, Tensor]:
        """Noiseless LR and the generator's target, from the usual LR and HR with a margin around it."""
        scale, amount = self._scale, self._irregularity
        member, bleed, contrast = draws.uniform("camera", 3, 1, 1, 1).unbind(1)
        kernels = self.departures[(member.flatten() * _MEMBERS).long()]
        # A lens blurs light, which is about the square of a pixel's value.
        light, plain = (blur_and_shrink(each, self.lens, scale) for each in (hr.square(), hr))
        change = blur_and_shrink(hr, kernels, scale) + amount * _MOST_BLEED * bleed * (light.sqrt() - plain)
        lr = lr + trim(change, margin)
        gain = amount * (USUAL_CONTRAST + _CONTRAST_SPREAD * (2 * contrast - 1))
        lr = standard_layout(lr + gain * (lr - lr.mean((2, 3), keepdim=True)))
        enlarged = F.interpolate(lr, scale_factor=scale, mode="bicubic")
        return lr, torch.lerp(trim(hr, margin * scale), enlarged.to(hr.dtype), amount * _DOUBT)
