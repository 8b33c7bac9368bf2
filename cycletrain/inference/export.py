"""Writing a model for other tools."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from cycletrain.errors import Refusal
from cycletrain.files import replacing
from cycletrain.inference.onnx_export import to_onnx
from cycletrain.inference.opening import OpenedModel
from cycletrain.networks import RRDB
from cycletrain.runs.outputs import require_replaceable
from cycletrain.runs.weights import SavedNetwork, build_network

logger = logging.getLogger(__name__)

# spandrel does not read this from the weights.
_ESRGAN_GROWTH = 32


def export(
    model: str,
    output: Path,
    *,
    trust: bool,
    overwrite: bool,
    blend: float | None = None,
    blend_with: str | None = None,
) -> None:
    if model == "bicubic":
        raise Refusal("bicubic has no weights to export. Name a run folder or a weights file.")
    suffix = output.suffix.lower()
    if suffix not in (".safetensors", ".onnx"):
        raise Refusal(f"{output} must end in .safetensors or .onnx.")
    opened = OpenedModel(model, None, trust=trust)
    opened.blend(blend, blend_with)
    saved = opened.choose("generator", "degenerator")
    if output.exists() and any(map(output.samefile, opened.files)):
        raise Refusal(f"{output} is part of the model itself. Name another output.")
    require_replaceable([output], overwrite=overwrite)
    network = saved.rebuild(trust=trust)
    if suffix == ".onnx":
        content = to_onnx(network, saved)
    else:
        content = (_as_esrgan(saved, network) if isinstance(network, RRDB) else saved).encode()
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as file:
        file.write(content)
    logger.info("Wrote the %s (x%d, %s) to %s.", saved.role, saved.scale, saved.color, output)


def _as_esrgan(saved: SavedNetwork, network: RRDB) -> SavedNetwork:
    """The same function, in the one shape that other tools expect."""
    if saved.scale in (1, 3) or network.growth > _ESRGAN_GROWTH:
        logger.warning(
            "spandrel reads no RRDB of scale 1 or 3, or with a growth above 32. For chaiNNer, export "
            "to .onnx."
        )
        return saved
    node = saved.node | {"growth": _ESRGAN_GROWTH} if network.growth < _ESRGAN_GROWTH else saved.node
    shapes = build_network(node, saved.role).state_dict()
    state = {key: _widened(value, shapes[key], network) for key, value in saved.state.items()}
    return replace(saved, node=node, state=state)


def _widened(value: Tensor, like: Tensor, network: RRDB) -> Tensor:
    """Each inner layer gains channels that are always zero, and that later layers ignore."""
    wide = torch.zeros_like(like)
    if value.ndim == 1:
        wide[: len(value)] = value
        return wide
    width = network.conv_first.out_channels
    grown = torch.arange(max(value.shape[1] - width, 0))
    places = width + grown // network.growth * _ESRGAN_GROWTH + grown % network.growth
    wide[: len(value), torch.cat([torch.arange(min(width, value.shape[1])), places])] = value
    return wide
