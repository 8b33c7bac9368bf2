"""Finding out how far a network looks and how much memory it takes, and choosing tiles to suit."""

import math

import torch
from torch import Tensor, nn

from cycletrain.evaluation.protocol import inference
from cycletrain.evaluation.tiles import ALIGNMENT, Tiling

BICUBIC_REACH = 2
MOST_REACH = 64
"""In LR pixels. Beyond it, overlapping by the whole reach would cost many times the image."""
_BLENDED = {"context": 16, "blend": 16}
_LARGEST_ACTIVATION = 200e6
_LARGEST_HR_WINDOW = 1536
_LEAST_SIDE = 64


def plan_tiles(network: nn.Module | None, channels: int, scale: int, unit: int) -> Tiling:
    """`unit` is the input's pixels per LR pixel. Without a network, it is for bicubic alone."""
    reach, bytes_per_pixel = (0, 1.0) if network is None else _probe(network, channels, unit)
    overlap = {"context": max(reach, BICUBIC_REACH)} if reach <= MOST_REACH else _BLENDED
    window = min(math.isqrt(int(_LARGEST_ACTIVATION / bytes_per_pixel)), _LARGEST_HR_WINDOW // max(scale, 2))
    side = (window - 2 * overlap["context"] - overlap.get("blend", 0)) // ALIGNMENT * ALIGNMENT
    return Tiling(max(side, _LEAST_SIDE), **overlap)


def _probe(network: nn.Module, channels: int, unit: int) -> tuple[int, float]:
    """NaN spreads to every output that depends on it, however faintly, and so shows any network's reach."""
    length, reach, largest = 2 * (MOST_REACH + ALIGNMENT) + ALIGNMENT, 0, 1
    band = slice((length - ALIGNMENT) // 2, (length + ALIGNMENT) // 2)

    def note_size(_: nn.Module, __: object, output: object) -> None:
        nonlocal largest
        largest = max(largest, output.nbytes if isinstance(output, Tensor) else 0)

    hooks = [module.register_forward_hook(note_size) for module in network.modules()]
    try:
        for axes in ((2, 3), (3, 2)):
            strip = torch.full((1, channels, length * unit, 2 * ALIGNMENT * unit), 0.5)
            strip[:, :, band.start * unit : band.stop * unit] = torch.nan
            with inference(network) as device:
                output = network(strip.permute(0, 1, *axes).contiguous().to(device)).permute(0, 1, *axes)
            spoilt = output[0].isnan().transpose(0, 1).reshape(length, -1).any(1).nonzero()
            reach = max(reach, band.start - int(spoilt.min()), int(spoilt.max()) + 1 - band.stop)
    except Exception:  # It cleans NaN away, or refuses it, so it may look anywhere.
        reach = MOST_REACH + 1
    finally:
        for hook in hooks:
            hook.remove()
    return reach, largest / (length * 2 * ALIGNMENT)
