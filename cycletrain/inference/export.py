"""Writing a model for other tools."""

import io
import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from cycletrain.errors import Refusal
from cycletrain.files import replacing
from cycletrain.inference.onnx_export import to_onnx
from cycletrain.inference.opening import OpenedModel
from cycletrain.inference.spandrel_check import ESRGAN_GROWTH, why_spandrel_differs
from cycletrain.networks import RRDB
from cycletrain.runs.outputs import PTH_SIGNATURE, require_replaceable
from cycletrain.runs.weights import SavedNetwork, build_network

logger = logging.getLogger(__name__)


def export(
    model: str,
    output: Path,
    *,
    trust: bool,
    overwrite: bool,
    any_weights: bool = False,
    blend: float | None = None,
    blend_with: str | None = None,
) -> None:
    """Write the model in the format that `output`'s suffix names, if other tools will give its picture."""
    if model == "bicubic":
        raise Refusal("bicubic has no weights to export. Name a run folder or a weights file.")
    suffix = output.suffix.lower()
    if suffix not in (".safetensors", ".pth", ".onnx"):
        raise Refusal(f"{output} must end in .safetensors, .pth or .onnx.")
    if any_weights and suffix == ".onnx":
        raise Refusal("--any-weights is for .safetensors and .pth. An ONNX file is always checked.")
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
        saved = _as_esrgan(saved, network) if isinstance(network, RRDB) else saved
        if saved.role == "generator" and not any_weights and (reason := why_spandrel_differs(saved, network)):
            raise Refusal(
                f"{output} would not give this model's picture in chaiNNer or ComfyUI: {reason}. Export to "
                ".onnx, or add --any-weights if the file is for cycletrain or your own code."
            )
        content = _as_pth(saved) if suffix == ".pth" else saved.encode()
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as file:
        file.write(content)
    logger.info("Wrote the %s (x%d, %s) to %s.", saved.role, saved.scale, saved.color, output)


def _as_pth(saved: SavedNetwork) -> bytes:
    """Return the weights alone, under the key that BasicSR uses."""
    buffer = io.BytesIO()
    torch.save({"params": {key: value.cpu().contiguous() for key, value in saved.state.items()}}, buffer)
    # A zip archive ends with its comment's length. Loaders skip a comment, but some trip over a second key.
    return buffer.getvalue()[:-2] + len(PTH_SIGNATURE).to_bytes(2, "little") + PTH_SIGNATURE


def _as_esrgan(saved: SavedNetwork, network: RRDB) -> SavedNetwork:
    """The same function, in the one shape that other tools expect."""
    if network.growth >= ESRGAN_GROWTH:
        return saved
    node = saved.node | {"growth": ESRGAN_GROWTH}
    shapes = build_network(node, saved.role).state_dict()
    state = {key: _widened(value, shapes[key], network) for key, value in saved.state.items()}
    return replace(saved, node=node, state=state)


def _widened(value: Tensor, like: Tensor, network: RRDB) -> Tensor:
    """Each inner layer gains channels that are always zero, and that later layers ignore."""
    if value.shape == like.shape:
        return value
    wide = torch.zeros_like(like)
    if value.ndim == 1:
        wide[: len(value)] = value
        return wide
    width = network.conv_first.out_channels
    grown = torch.arange(max(value.shape[1] - width, 0))
    places = width + grown // network.growth * ESRGAN_GROWTH + grown % network.growth
    wide[: len(value), torch.cat([torch.arange(min(width, value.shape[1])), places])] = value
    return wide
