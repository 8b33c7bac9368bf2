"""What `upscale` does around a network, as modules that an exporter can record for any image size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.images.pixels import luma, with_luma
from cycletrain.images.resize import cubic_weights

_REACH = 2


class PaddedToFit(nn.Module):
    """Pads as spandrel does, but by arithmetic alone, since an exporter records only one side of an `if`.

    The network then finds nothing left to pad.
    """

    def __init__(
        self, network: nn.Module, scale: int, multiple: int, minimum: int = 0, square: bool = False
    ) -> None:
        super().__init__()
        self.network, self.scale = network, scale
        self.multiple, self.minimum, self.square = multiple, minimum, square

    def forward(self, images: Tensor) -> Tensor:
        height, width, multiple = images.shape[2], images.shape[3], self.multiple
        sides = [
            (_larger(side, self.minimum) + multiple - 1) // multiple * multiple for side in (height, width)
        ]
        if self.square:
            sides = [_larger(*sides)] * 2
        for axis, side in enumerate(sides, start=2):
            places = torch.arange(side)
            mirrored = (2 * (images.shape[axis] - 1) - places).clamp(min=0)
            images = images.index_select(axis, torch.minimum(places, mirrored))
        return self.network(images)[:, :, : height * self.scale, : width * self.scale]


class LumaInColour(nn.Module):
    """Makes a luma network take and give RGB. Chroma is resized by MATLAB's bicubic."""

    taps: Tensor

    def __init__(self, network: nn.Module, scale: int, *, enlarges: bool) -> None:
        super().__init__()
        self.network, self.scale, self.enlarges = network, scale, enlarges
        span = 2 * _REACH + 1
        if enlarges:  # One filter for each place within an LR pixel.
            places = (torch.arange(scale, dtype=torch.float64) + 0.5) / scale - 0.5
            offsets = places[:, None] - torch.arange(-_REACH, _REACH + 1)
            rows = torch.from_numpy(cubic_weights(offsets.numpy()))
            taps = torch.kron(rows, rows).view(-1, 1, span, span)
        else:
            offsets = (torch.arange(span * scale, dtype=torch.float64)[None] + 0.5) / scale - span / 2
            taps = torch.from_numpy(cubic_weights(offsets.numpy())).view(1, 1, -1, 1)
        self.register_buffer("taps", taps.float().repeat(3, 1, 1, 1))

    def forward(self, rgb: Tensor) -> Tensor:
        scale = self.scale
        if self.enlarges:
            padded = _mirrored(_mirrored(rgb, 2, _REACH), 3, _REACH)
            chroma = F.pixel_shuffle(F.conv2d(padded, self.taps, groups=3), scale).clamp(0, 1)
        else:
            chroma = rgb = rgb[:, :, : rgb.shape[2] // scale * scale, : rgb.shape[3] // scale * scale]
            for _ in range(2):
                chroma = F.conv2d(
                    _mirrored(chroma, 2, _REACH * scale), self.taps, stride=(scale, 1), groups=3
                )
                chroma = chroma.clamp(0, 1).transpose(2, 3)
        return with_luma(chroma, self.network(luma(rgb)))


def _mirrored(images: Tensor, axis: int, margin: int) -> Tensor:
    """Pad one axis symmetrically: past an edge, the image runs backwards from the edge pixel itself."""
    length = images.shape[axis]
    places = (torch.arange(length + 2 * margin) + margin * (2 * length - 1)) % (2 * length)
    return images.index_select(axis, torch.minimum(places, 2 * length - 1 - places))


def _larger(first: Any, second: Any) -> Any:
    """The tracer gives sizes as tensors, and `torch.export` as symbols."""
    if isinstance(first, Tensor):
        return torch.maximum(first, second if isinstance(second, Tensor) else torch.tensor(second))
    return torch.sym_max(first, second)
