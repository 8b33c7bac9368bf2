"""Scores of how a picture looks: the texture distance, LPIPS and DISTS.

torchmetrics computes the last two, on VGG16 weights from a file or the Hugging Face Hub.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from cycletrain.evaluation.outputs import bicubic_output
from cycletrain.images.arrays import ImagePair, Named, to_8_bits, to_16_bits
from cycletrain.images.grey import grey_unless_coloured
from cycletrain.images.pixels import as_floats, round_to_8_bits, to_pixels, to_tensor, with_luma
from cycletrain.images.texture import texture_distance
from cycletrain.images.vgg import dists_network, hub_model, load_vgg, lpips_network, require_torchvision

HUB_MODEL = hub_model("vgg16")
# VGG16 halves an image four times, and the texture distance needs as many pixels.
LEAST_SIDE = 16
# The largest of DIV2K is scored whole, as papers do.
_MOST_SIDE = 2048


class PerceptualScores:
    """Of the 8-bit colour picture that `upscale` would write, border and all. Lower is better."""

    def __init__(
        self, names: Collection[str] = (), weights: str | Path | None = None, key: str = "weights"
    ) -> None:
        """`key` is how the user names the weights."""
        self._metrics: dict[str, nn.Module] = {}
        if on_vgg := [name for name in _MAKERS if name in names]:
            require_torchvision()
            vgg = load_vgg("vgg16", weights, key)
            for layer in vgg:  # Whole photos are scored, so memory counts.
                if isinstance(layer, nn.ReLU):
                    layer.inplace = True
            self._metrics = {name: _MAKERS[name](vgg) for name in on_vgg}
        if "texture" in names:
            self._metrics["texture"] = _TextureDistance()
        self.names = list(self._metrics)

    def size_problems(self, pairs: Iterable[Named]) -> list[str]:
        return [
            f"{pair.name} is {pair.size[1]}x{pair.size[0]}, but {self.names[0]} needs {LEAST_SIDE} "
            "pixels a side."
            for pair in pairs
            if self.names and min(pair.size) < LEAST_SIDE
        ]

    @torch.no_grad()
    def __call__(self, output: Tensor, pair: ImagePair) -> dict[str, float]:
        """Scores the picture that `upscale` would write of `output`, which is 1 x C x H x W."""
        if not self._metrics:
            return {}
        if not output.isfinite().all():
            return dict.fromkeys(self.names, math.nan)
        device, picture = output.device, as_floats(output).cpu()
        if picture.shape[1] == 1:
            bicubic = bicubic_output(to_16_bits(pair.lr), len(pair.hr) // len(pair.lr))
            picture = with_luma(as_floats(bicubic), picture)
        if pair.lr.shape[2] == 1:
            picture = to_tensor(grey_unless_coloured(to_pixels(picture)), "rgb")
        both = torch.cat([round_to_8_bits(picture).float(), to_tensor(to_8_bits(pair.hr), "rgb")])
        with torch.autocast(device.type, enabled=False):
            return {
                name: fmean(float(metric.to(device)(*piece.to(device).split(1))) for piece in _pieces(both))
                for name, metric in self._metrics.items()
            }


def _pieces(images: Tensor) -> Iterator[Tensor]:
    down, across = (math.ceil(side / _MOST_SIDE) for side in images.shape[-2:])
    for row, column in product(range(down), range(across)):
        piece = images.tensor_split(down, 2)[row].tensor_split(across, 3)[column]
        yield piece.contiguous(memory_format=torch.channels_last)


class _TextureDistance(nn.Module):
    def forward(self, picture: Tensor, truth: Tensor) -> Tensor:
        return texture_distance(picture, truth)


class _LPIPS(nn.Module):
    def __init__(self, vgg16: nn.Sequential) -> None:
        super().__init__()
        self.net = lpips_network(vgg16)

    def forward(self, picture: Tensor, truth: Tensor) -> Tensor:
        return self.net(picture, truth, normalize=True)


_MAKERS: dict[str, Callable[[nn.Sequential], nn.Module]] = {"lpips": _LPIPS, "dists": dists_network}
