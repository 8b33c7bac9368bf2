"""Perceptual distances for compare_recipes.py, by two networks that no run there is trained against."""

from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.data.folders import read_pairs
from cycletrain.evaluation.outputs import upscale
from cycletrain.images.pixels import round_to_8_bits, to_tensor
from cycletrain.losses import Perceptual
from cycletrain.runs.weights import read_model

_DINO_PATCH = 14


@torch.no_grad()
def perceptual_distances(run: Path, hr_dir: Path) -> dict[str, float]:
    saved = read_model(run)["generator"]
    generator = saved.rebuild(trust=False)
    resnet, dino = _judges()
    found = []
    for pair in read_pairs(hr_dir, None, saved.scale)[0]:
        images = (
            round_to_8_bits(upscale(generator, pair, saved.color)).float(),
            to_tensor(pair.hr, saved.color),
        )
        ours, theirs = (_tokens(dino, (image - resnet.mean) / resnet.std) for image in images)
        found.append((float(resnet(*images)), float((1 - F.cosine_similarity(ours, theirs, dim=-1)).mean())))
    return dict(zip(("ResNet-50", "DINOv2"), map(fmean, zip(*found, strict=True)), strict=True))


@cache
def _judges() -> tuple[Perceptual, nn.Module]:
    dino = import_module("transformers").AutoModel.from_pretrained("facebook/dinov2-small")
    return Perceptual("resnet50.a1_in1k", layers=(0, 1, 2, 3, 4)), dino.eval()


def _tokens(dino: nn.Module, image: Tensor) -> Tensor:
    height, width = (side // _DINO_PATCH * _DINO_PATCH for side in image.shape[-2:])
    return dino(image[..., :height, :width]).last_hidden_state[:, 1:]
