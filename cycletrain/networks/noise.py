"""A sensor's noise, as a network that shapes white noise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import require_counts

_FIRST_SIGMA = 1 / 255
# The mixing starts near its answer, and the level may be far from its own, so it moves more slowly.
_MIXING_GAIN = 0.2


class SensorNoise(nn.Module):
    """Gaussian noise whose variance is linear in brightness, as photon and read noise together are.

    It may be correlated between channels, and between pixels that are up to `2 * reach` apart.
    """

    own: Tensor

    def __init__(self, channels: int, reach: int = 1) -> None:
        super().__init__()
        require_counts(channels=channels)
        require_counts(0, reach=reach)
        self.reach = reach
        self.log_sigma = nn.Parameter(torch.full((channels, 1, 1), math.log(_FIRST_SIGMA)))
        self.tilt = nn.Parameter(torch.zeros(channels, 1, 1))
        # A value's own weight stays 1. Its size is `log_sigma`'s business, and Adam would let it wander.
        own = F.pad(torch.eye(channels)[..., None, None], [reach] * 4)
        self.register_buffer("own", own, persistent=False)
        self.mixing = nn.Parameter(torch.zeros_like(own))

    @torch.no_grad()
    def set_levels(self, black: float, white: float) -> None:
        """The standard deviations at 0 and at 1."""
        mean = (black**2 + white**2) / 2
        self.log_sigma.fill_(math.log(mean) / 2)
        self.tilt.fill_(math.atanh(0.95 * (white**2 - mean) / mean))

    def forward(self, clean: Tensor, white: Tensor) -> Tensor:
        """The noise to add to `clean`, made from standard normal values of the same shape."""
        with torch.autocast(clean.device.type, enabled=False):
            mixing = self.own + _MIXING_GAIN * self.mixing * (1 - self.own)
            mixing = mixing / mixing.square().sum((1, 2, 3), keepdim=True).sqrt()
            shaped = F.conv2d(F.pad(white.to(mixing.dtype), [self.reach] * 4, mode="circular"), mixing)
            # Short of 1, so that the square root has a finite slope at black and white.
            variance = 1 + 0.99 * self.tilt.tanh() * (2 * clean.clamp(0, 1) - 1)
            return self.log_sigma.exp() * variance.sqrt() * shaped
