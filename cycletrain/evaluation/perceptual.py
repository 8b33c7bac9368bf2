"""Scores of how a picture looks: the texture distance, LPIPS and DISTS.

torchmetrics computes the last two, on VGG16 weights from a file or the Hugging Face Hub.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from cycletrain.errors import Refusal, first_line
from cycletrain.evaluation.outputs import bicubic_output
from cycletrain.images.arrays import ImagePair, Named, to_8_bits
from cycletrain.images.pixels import as_floats, as_grey, round_to_8_bits, to_tensor, with_luma
from cycletrain.images.texture import texture_distance
from cycletrain.patching import replaced

HUB_MODEL = "timm/vgg16.tv_in1k"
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
            with torch.random.fork_rng(devices=[]):
                vgg = _vgg16(weights, key)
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
        """`output` is 1 x C x H x W. One channel is luma, and gets bicubic's chroma."""
        if not self._metrics:
            return {}
        if not output.isfinite().all():
            return dict.fromkeys(self.names, math.nan)
        device, picture = output.device, as_floats(output).cpu()
        if picture.shape[1] == 1:
            picture = with_luma(as_floats(bicubic_output(pair.lr, len(pair.hr) // len(pair.lr))), picture)
        if pair.lr.shape[2] == 1:
            picture = as_grey(picture).expand(-1, 3, -1, -1)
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


# torchmetrics has no argument for the backbone: it asks torchvision for a download. So torchvision's
# constructor hands it ours meanwhile.


def _lpips(vgg: Callable[..., Any]) -> nn.Module:
    with replaced(import_module("torchvision.models"), "vgg16", vgg):
        metric = import_module("torchmetrics.image.lpip").LearnedPerceptualImagePatchSimilarity
        return _Normalising(metric(net_type="vgg").net)


class _Normalising(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, picture: Tensor, truth: Tensor) -> Tensor:
        return self.net(picture, truth, normalize=True)


def _dists(vgg: Callable[..., Any]) -> nn.Module:
    # Its public function would build the network afresh for every image.
    module = import_module("torchmetrics.functional.image.dists")
    with replaced(module, "vgg16", vgg):
        return module.DISTSNetwork().eval()


_MAKERS = {"lpips": _lpips, "dists": _dists}


def _vgg16(weights: str | Path | None, key: str) -> Callable[..., Any]:
    try:
        models, hub = import_module("torchvision.models.vgg"), import_module("huggingface_hub")
    except Exception as error:  # A torchvision that was built for another torch raises RuntimeError.
        raise Refusal(
            f"LPIPS and DISTS need the perceptual extra ({first_line(error)}). Install it with "
            "`pip install '.[perceptual]'` in the clone."
        ) from None
    try:
        path = Path(weights or hub.hf_hub_download(HUB_MODEL, "model.safetensors"))
    except Exception as error:
        raise Refusal(
            f"LPIPS and DISTS need VGG16's weights, and {HUB_MODEL} cannot be fetched from the Hugging Face "
            f"Hub ({first_line(error)}). Name a local copy with {key}."
        ) from None
    if not path.is_file():
        raise Refusal(f"{key} is {path}, which is no file. It must hold VGG16's weights.")
    features = models.make_layers(models.cfgs["D"])
    try:
        features.load_state_dict(_read(path, features.state_dict()))
    except Exception as error:
        raise Refusal(
            f"{path} does not hold VGG16's weights ({first_line(error)}). {key} takes model.safetensors of "
            f"{HUB_MODEL}, or torchvision's vgg16-397923af.pth."
        ) from None
    return lambda **_: SimpleNamespace(features=features)


def _read(path: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """The convolutions alone, which are a tenth of the file."""
    if path.suffix.lower() in (".pth", ".pt"):
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: state[f"features.{name}"] for name in names}
    with safetensors.safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(f"features.{name}") for name in names}
