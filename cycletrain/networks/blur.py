"""A degenerator that can only be a lens's blur, for when no pair pins it down."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import require_counts
from cycletrain.images.kernels import blur_and_shrink

_FIRST_SIGMA = 0.4
# Slows the departure from a Gaussian. Left free, it also fits how the two folders' scenes differ.
_DETAIL_GAIN = 0.2


class BlurDegenerator(nn.Module):
    """A positive kernel that a half turn leaves unchanged: a slanted Gaussian, times a smooth correction.

    Unpaired images say nothing of a shift or of a kernel's phase, so the kernel is built to have neither.
    """

    offsets: Tensor

    def __init__(self, channels: int, scale: int, reach: int = 3) -> None:
        super().__init__()
        require_counts(channels=channels, scale=scale, reach=reach)
        self.scale = scale
        blocks = 2 * reach + 1
        self.log_sharpness = nn.Parameter(torch.full((2,), -math.log(_FIRST_SIGMA)))
        self.shear = nn.Parameter(torch.zeros(1))
        self.detail = nn.Parameter(torch.zeros(blocks, blocks))
        # In LR pixels, so that one learning rate suits every scale.
        offsets = (torch.arange(blocks * scale) + 0.5) / scale - blocks / 2
        self.register_buffer("offsets", offsets, persistent=False)

    @property
    def kernel(self) -> Tensor:
        """The weights on HR pixels, laid out as those pixels are. They sum to 1."""
        x, y = self.offsets, self.offsets[:, None]
        across, down = self.log_sharpness.exp()
        distance = (across * x + 4 * self.shear * y).square() + (down * y).square()
        detail = F.interpolate(self.detail[None, None], distance.shape, mode="bicubic")[0, 0]
        logits = _DETAIL_GAIN * (detail + detail.flip(0, 1)) - distance / 2
        return logits.flatten().softmax(0).view_as(logits)

    def forward(self, hr: Tensor) -> Tensor:
        return blur_and_shrink(hr, self.kernel, self.scale)
