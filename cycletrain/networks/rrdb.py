"""The generator of ESRGAN (Wang et al. 2018), with the parameter names that its weights are shared under."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import require_counts
from cycletrain.images.pixels import standard_layout
from cycletrain.networks.layers import conv3x3, padded, require_switches, upscaling_stages

_SLOPE = 0.2
_RESIDUAL_SCALE = 0.2


class RRDB(nn.Module):
    """`depth` residual-in-residual dense blocks, whose inner layers each add `growth` channels.

    With `unshuffle`, scales 1 and 2 fold pixels into channels and then enlarge by 4, as Real-ESRGAN's do.
    """

    def __init__(
        self,
        channels: int,
        scale: int,
        width: int = 64,
        depth: int = 23,
        growth: int = 32,
        unshuffle: bool = False,
    ) -> None:
        super().__init__()
        require_counts(channels=channels, width=width, depth=depth, growth=growth)
        require_switches(unshuffle=unshuffle)
        self.scale, self.fold = scale, 4 // scale if unshuffle and scale in (1, 2) else 1
        self.stages, self.growth = upscaling_stages(scale * self.fold), growth
        self.conv_first = conv3x3(channels * self.fold**2, width)
        self.body = nn.Sequential(*(_TripleBlock(width, growth) for _ in range(depth)))
        self.conv_body = conv3x3(width, width)
        for number in range(1, len(self.stages) + 1):
            self.add_module(f"conv_up{number}", conv3x3(width, width))
        self.conv_hr = conv3x3(width, width)
        self.conv_last = conv3x3(width, channels)

    def forward(self, lr: Tensor) -> Tensor:
        if self.fold == 1:
            return standard_layout(self._enlarge(lr))
        height, width = lr.shape[-2:]
        # To a multiple of 4 at either scale, which gives the same border as spandrel.
        right, bottom = -width % 4, -height % 4
        folded = F.pixel_unshuffle(padded(lr, right, bottom) if right or bottom else lr, self.fold)
        return standard_layout(self._enlarge(folded)[..., : height * self.scale, : width * self.scale])

    def _enlarge(self, lr: Tensor) -> Tensor:
        features = self.conv_first(lr)
        features = features + self.conv_body(self.body(features))
        for number, factor in enumerate(self.stages, start=1):
            conv = self.get_submodule(f"conv_up{number}")
            features = F.leaky_relu(conv(F.interpolate(features, scale_factor=factor)), _SLOPE)
        return self.conv_last(F.leaky_relu(self.conv_hr(features), _SLOPE)).to(lr.dtype)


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
