"""The generator of ESRGAN (Wang et al. 2018), with the parameter names that its weights are shared under."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import require_counts
from cycletrain.images.pixels import standard_layout
from cycletrain.networks.layers import conv3x3, upscaling_stages

_SLOPE = 0.2
_RESIDUAL_SCALE = 0.2


class RRDB(nn.Module):
    """`depth` residual-in-residual dense blocks, whose inner layers each add `growth` channels."""

    def __init__(self, channels: int, scale: int, width: int = 64, depth: int = 23, growth: int = 32) -> None:
        super().__init__()
        require_counts(channels=channels, width=width, depth=depth, growth=growth)
        self.stages, self.growth = upscaling_stages(scale), growth
        self.conv_first = conv3x3(channels, width)
        self.body = nn.Sequential(*(_TripleBlock(width, growth) for _ in range(depth)))
        self.conv_body = conv3x3(width, width)
        for number in range(1, len(self.stages) + 1):
            self.add_module(f"conv_up{number}", conv3x3(width, width))
        self.conv_hr = conv3x3(width, width)
        self.conv_last = conv3x3(width, channels)

    def forward(self, lr: Tensor) -> Tensor:
        features = self.conv_first(lr)
        features = features + self.conv_body(self.body(features))
        for number, factor in enumerate(self.stages, start=1):
            conv = self.get_submodule(f"conv_up{number}")
            features = F.leaky_relu(conv(F.interpolate(features, scale_factor=factor)), _SLOPE)
        return standard_layout(self.conv_last(F.leaky_relu(self.conv_hr(features), _SLOPE)).to(lr.dtype))


class _TripleBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = (_DenseBlock(width, growth) for _ in range(3))

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.rdb3(self.rdb2(self.rdb1(features))), alpha=_RESIDUAL_SCALE)


class _DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3, self.conv4 = (
            conv3x3(width + earlier * growth, growth, gain=0.1) for earlier in range(4)
        )
        self.conv5 = conv3x3(width + 4 * growth, width, gain=0.1)

    def forward(self, features: Tensor) -> Tensor:
        known = features
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            known = torch.cat([known, F.leaky_relu(conv(known), _SLOPE)], dim=1)
        return features.add(self.conv5(known), alpha=_RESIDUAL_SCALE)
