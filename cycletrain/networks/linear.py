"""A degenerator that is one blur kernel, so that what it learned can be read."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import require_counts
from cycletrain.images.kernels import blur_and_shrink


class LinearDegenerator(nn.Module):
    """Blurs every channel with `kernel` and keeps one pixel in `scale`. It starts as the block mean.

    The kernel sees `reach` LR pixels beyond its own block on each side, so it is
    `(2 * reach + 1) * scale` HR pixels wide. Bicubic needs a reach of 2.
    """

    def __init__(self, channels: int, scale: int, reach: int = 2) -> None:
        super().__init__()
        require_counts(channels=channels, scale=scale)
        require_counts(0, reach=reach)
        self.scale = scale
        self.weight = nn.Parameter(F.pad(torch.ones(scale, scale), [reach * scale] * 4))

    @property
    def kernel(self) -> Tensor:
        """The weights on HR pixels, laid out as those pixels are. They sum to 1, which keeps brightness."""
        # Stored in units of one tap of the block mean, so that one learning rate suits every scale.
        taps = self.weight / self.scale**2
        return taps + (1 - taps.sum()) / taps.numel()

    def forward(self, hr: Tensor) -> Tensor:
        return blur_and_shrink(hr, self.kernel, self.scale)
