"""Weights files that other trainers wrote, recognised by spandrel."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cycletrain.config.keys import Config
from cycletrain.errors import Refusal, first_line
from cycletrain.images.pixels import CHANNELS, Color
from cycletrain.networks.spandrel import architectures, import_spandrel
from cycletrain.runs.loading import TorchScript, load_plain


def describe_foreign(path: Path, *, trust: bool) -> tuple[Config, int, Color, dict[str, Tensor]]:
    """The node that builds the file's network, and its scale, colour and weights."""
    content = _load(path, trust)
    try:
        spandrel = import_spandrel()
    except Refusal as refusal:
        raise Refusal(f"{path} was not written by cycletrain, so it needs spandrel. But {refusal}") from None
    try:
        descriptor = spandrel.MAIN_REGISTRY.load(spandrel.canonicalize_state_dict(content))
    except Exception as error:
        raise Refusal(
            f"{path} was not written by cycletrain, and spandrel does not know it ({first_line(error)})."
        ) from error
    colors = {count: color for color, count in CHANNELS.items()}
    channels = descriptor.input_channels, descriptor.output_channels
    if descriptor.purpose == "Inpainting" or channels not in ((1, 1), (3, 3)):
        raise Refusal(
            f"{path} is a {descriptor.architecture.name} that does not map grey to grey or RGB to RGB."
        )
    model = descriptor.model
    node = {
        "_target_": "cycletrain.networks.Spandrel",
        "architecture": next(name for name, cls in architectures().items() if cls is type(model)),
        "channels": channels[0],
        "scale": descriptor.scale,
        "arguments": _plain(model.hyperparameters),
        **({"full_range": True} if channels[0] == 1 else {}),
    }
    return node, descriptor.scale, colors[channels[0]], dict(model.state_dict())


def _load(path: Path, trust: bool) -> Any:
    """Not by spandrel's own loader, which unpickles more than tensors and runs TorchScript unasked."""
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    with suppress(TorchScript):
        return load_plain(path, "a weights file")
    if not trust:
        raise Refusal(
            f"{path} is TorchScript, and loading it runs its code. If you trust the file, add --trust."
        )
    return torch.jit.load(path, map_location="cpu").state_dict()


def _plain(arguments: Config) -> Config:
    """Without those that are classes, such as a normalisation, which spandrel leaves at their defaults."""
    plain = {}
    for name, value in arguments.items():
        try:
            plain[name] = json.loads(json.dumps(value))
        except TypeError:
            continue
    return plain
