"""Critics: each maps N x C x H x W images to a map of scores, higher where they look real."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from cycletrain.errors import require_counts

_SLOPE = 0.2
# Contrast below half a grey level is not stretched any further.
_FAINTEST = 0.002


class PatchCritic(nn.Module):
    """PatchGAN (Isola et al. 2017), with spectral norm for batch norm. It halves the image `depth` times."""

    def __init__(self, channels: int, width: int = 32, depth: int = 3) -> None:
        super().__init__()
        require_counts(channels=channels, width=width, depth=depth)
        widths = [channels, *(width * 2**level for level in range(depth))]
        self.body = nn.Sequential(*(_layer(*pair, 4, stride=2) for pair in pairwise(widths)))
        self.score = nn.Conv2d(widths[-1], 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.score(self.body(_centred(images)))


class UNetCritic(nn.Module):
    """A U-Net with spectral norm, as in Real-ESRGAN (Wang et al. 2021). It scores every pixel."""

    def __init__(self, channels: int, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        require_counts(channels=channels, width=width, depth=depth)
        steps = list(pairwise(width * 2**level for level in range(depth + 1)))
        self.first = _layer(channels, width, 3)
        self.down = nn.ModuleList(_layer(narrow, wide, 4, stride=2) for narrow, wide in steps)
        self.up = nn.ModuleList(_layer(wide, narrow, 3) for narrow, wide in reversed(steps))
        self.last = nn.Sequential(_layer(width, width, 3), _layer(width, width, 3))
        self.score = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.first(_centred(images))]
        for down in self.down:
            skips.append(down(skips[-1]))
        features = skips.pop()
        for up, skip in zip(self.up, reversed(skips), strict=True):
            features = skip + up(F.interpolate(features, skip.shape[-2:], mode="bilinear"))
        return self.score(self.last(features))


class TextureCritic(nn.Module):
    """Sees only fine detail, at even contrast, so it judges blur and noise but hardly the scene."""

    def __init__(self, channels: int, width: int = 32, depth: int = 3) -> None:
        super().__init__()
        require_counts(channels=channels, width=width, depth=depth)
        hidden = (_layer(width, width, 1) for _ in range(depth - 1))
        self.body = nn.Sequential(_layer(channels, width, 5, padded=False), *hidden)
        self.score = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        detail = images - _local_mean(images, 3)
        power = _local_mean(detail.square().mean(1, keepdim=True), 5)
        return self.score(self.body(detail / (power + _FAINTEST**2).sqrt()))


class DetailCritic(nn.Module):
    """For the detail on mid-grey that `recipe=texture` shows it. It judges brightness alone.

    It has no spectral norm, which would keep it from amplifying so faint an input.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        require_counts(width=width)
        narrow = (width + 1) // 2
        convs = (
            nn.Conv2d(1, narrow, 4, 2, 1),
            nn.Conv2d(narrow, width, 4, 2, 1),
            nn.Conv2d(width, width, 3, 1, 1),
            nn.Conv2d(width, width, 4, 2, 1),
        )
        for conv in convs:  # PyTorch's own start would let the input fade, and cost hundreds of steps.
            nn.init.kaiming_normal_(conv.weight, _SLOPE)
        self.body = nn.Sequential(*(nn.Sequential(conv, nn.LeakyReLU(_SLOPE)) for conv in convs))
        self.score = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.score(self.body(2 * _centred(images.mean(1, keepdim=True))))


def _layer(inputs: int, outputs: int, size: int, stride: int = 1, *, padded: bool = True) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=(size - 1) // 2 if padded else 0)
    return nn.Sequential(spectral_norm(conv), nn.LeakyReLU(_SLOPE))


def _centred(images: Tensor) -> Tensor:
    """With about unit variance: spectral norm lets no layer amplify a faint input."""
    return (images - 0.5) * 4


def _local_mean(images: Tensor, size: int) -> Tensor:
    return F.avg_pool2d(images, size, stride=1, padding=size // 2, count_include_pad=False)
