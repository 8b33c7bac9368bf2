"""EDSR (Lim et al. 2017). The defaults are the paper's baseline model."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal, require_counts
from cycletrain.images.pixels import standard_layout
from cycletrain.networks.layers import conv3x3, upscaling_stages

_MEAN = 0.44


class EDSR(nn.Module):
    """`depth` residual blocks without normalisation, then sub-pixel upsampling."""

    def __init__(
        self, channels: int, scale: int, width: int = 64, depth: int = 16, residual_scale: float = 1.0
    ) -> None:
        super().__init__()
        require_counts(channels=channels, width=width, depth=depth)
        if not isinstance(residual_scale, int | float) or not 0 < residual_scale < math.inf:
            raise Refusal(f"residual_scale is {residual_scale!r}, but must be a positive number.")
        self.conv_first = conv3x3(channels, width)
        self.body = nn.Sequential(*(_ResidualBlock(width, residual_scale) for _ in range(depth)))
        self.conv_after_body = conv3x3(width, width)
        self.upsample = nn.Sequential()
        for factor in upscaling_stages(scale):
            self.upsample.append(conv3x3(width, width * factor**2)).append(nn.PixelShuffle(factor))
        self.conv_last = conv3x3(width, channels)

    def forward(self, lr: Tensor) -> Tensor:
        features = self.conv_first(lr - _MEAN)
        features = features + self.conv_after_body(self.body(features))
        return standard_layout(self.conv_last(self.upsample(features)).to(lr.dtype) + _MEAN)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, residual_scale: float) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv3x3(width, width), conv3x3(width, width)
        self.residual_scale = residual_scale

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.conv2(F.relu(self.conv1(features))), alpha=self.residual_scale)
