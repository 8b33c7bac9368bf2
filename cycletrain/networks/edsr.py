"""EDSR (Lim et al. 2017). The defaults are the paper's baseline model."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal, require_counts
from cycletrain.images.pixels import standard_layout
from cycletrain.networks.layers import conv3x3, upscaling_stages


class EDSR(nn.Module):
    """`depth` residual blocks without normalisation, then sub-pixel upsampling.

    Its layers see `(image - mean) * pixel_range`. BasicSR's have a range of 255, and a mean for each channel.
    """

    mean: Tensor

    def __init__(
        self,
        channels: int,
        scale: int,
        width: int = 64,
        depth: int = 16,
        residual_scale: float = 1.0,
        pixel_range: float = 1.0,
        mean: float | Sequence[float] = 0.44,
    ) -> None:
        super().__init__()
        require_counts(channels=channels, width=width, depth=depth)
        for name, value in (("residual_scale", residual_scale), ("pixel_range", pixel_range)):
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise Refusal(f"{name} is {value!r}, but must be a positive number.")
        means = list(mean) if isinstance(mean, Sequence) else [mean] * channels
        if len(means) != channels or not all(isinstance(m, int | float) and math.isfinite(m) for m in means):
            raise Refusal(f"mean is {mean!r}, but must be a number, or a list of {channels}.")
        self.pixel_range = pixel_range
        self.register_buffer("mean", torch.tensor(means).float().view(-1, 1, 1), persistent=False)
        self.conv_first = conv3x3(channels, width)
        self.body = nn.Sequential(*(_ResidualBlock(width, residual_scale) for _ in range(depth)))
        self.conv_after_body = conv3x3(width, width)
        self.upsample = nn.Sequential()
        for factor in upscaling_stages(scale):
            self.upsample.append(conv3x3(width, width * factor**2)).append(nn.PixelShuffle(factor))
        self.conv_last = conv3x3(width, channels)

    def forward(self, lr: Tensor) -> Tensor:
        features = self.conv_first((lr - self.mean) * self.pixel_range)
        features = features + self.conv_after_body(self.body(features))
        centred = self.conv_last(self.upsample(features)).to(lr.dtype)
        return standard_layout(centred / self.pixel_range + self.mean)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, residual_scale: float) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv3x3(width, width), conv3x3(width, width)
        self.residual_scale = residual_scale

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.conv2(F.relu(self.conv1(features))), alpha=self.residual_scale)
