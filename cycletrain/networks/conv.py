"""A degenerator that can learn non-linear degradations."""

import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import require_counts
from cycletrain.images.pixels import standard_layout
from cycletrain.networks.layers import conv3x3


class ConvDegenerator(nn.Module):
    """A stack of convolutions at LR size, which corrects the mean of each block of HR pixels."""

    def __init__(self, channels: int, scale: int, width: int = 32, depth: int = 2) -> None:
        super().__init__()
        require_counts(channels=channels, scale=scale, width=width, depth=depth)
        self.scale = scale
        layers: list[nn.Module] = [conv3x3(channels * scale**2, width, gain=1.0), nn.LeakyReLU(0.2)]
        for _ in range(depth):
            layers += [conv3x3(width, width, gain=1.0), nn.LeakyReLU(0.2)]
        self.body = nn.Sequential(*layers, conv3x3(width, channels, gain=0.01))

    def forward(self, hr: Tensor) -> Tensor:
        correction = self.body(F.pixel_unshuffle(hr - 0.5, self.scale))
        return standard_layout(F.avg_pool2d(hr, self.scale) + correction)
