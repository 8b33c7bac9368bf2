"""The SRVGG-style generator of Real-ESRGAN (Wang et al. 2021), with that network's parameter names."""

import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import require_counts
from cycletrain.images.pixels import standard_layout
from cycletrain.networks.layers import conv3x3
from cycletrain.networks.prelu import PReLU


class Compact(nn.Module):
    """A plain stack of convolutions at LR size, which adds detail to the nearest-neighbour enlargement."""

    def __init__(self, channels: int, scale: int, width: int = 64, depth: int = 16) -> None:
        super().__init__()
        require_counts(channels=channels, scale=scale, width=width, depth=depth)
        self.scale = scale
        first = conv3x3(channels, width, gain=1.0)
        # Filters that sum to zero start out blind to brightness, which the skip connection carries.
        first.weight.detach().sub_(first.weight.detach().mean((1, 2, 3), keepdim=True))
        layers: list[nn.Module] = [first, PReLU(width)]
        for _ in range(depth):
            layers += [conv3x3(width, width, gain=1.0), PReLU(width)]
        self.body = nn.Sequential(*layers, conv3x3(width, channels * scale**2, gain=0.01))

    def forward(self, lr: Tensor) -> Tensor:
        # The sum takes the input's precision, so autocast rounds only the detail.
        subpixels = self.body(lr) + lr.repeat_interleave(self.scale**2, dim=1)
        return standard_layout(F.pixel_shuffle(subpixels, self.scale))
