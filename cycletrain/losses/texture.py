"""Losses that ask for the right amount of detail, and for no grid in it, with no pretrained network."""

import math

import torch
from torch import Tensor, nn

from cycletrain.errors import Refusal, require_counts
from cycletrain.images.texture import FAINT, LEAST_SIDE, WINDOWS, shifted, texture_distance


class TextureLoss(nn.Module):
    """Compares how much detail each 8 px window has, by direction and octave, but not where in it.

    At x4 it asks for `contrast` times the target's finest detail, because a pixel loss pulls the other way.
    That fades to 1 in coarser octaves, and at x2, where the pixel loss has less to object to.
    """

    def __init__(self, contrast: float = 1.0, scale: int = 4) -> None:
        super().__init__()
        if isinstance(contrast, bool) or not isinstance(contrast, int | float) or not 0 < contrast < math.inf:
            raise Refusal(f"contrast is {contrast!r}, but must be a number above 0.")
        require_counts(scale=scale)
        powers = (math.log2(scale) - 1 - octave / 2 for octave in range(len(WINDOWS)))
        self._contrasts = [contrast ** min(max(power, 0), 1) for power in powers]

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        _require_side(prediction, LEAST_SIDE, self)
        return texture_distance(prediction, target, self._contrasts)


class GridLoss(nn.Module):
    """Zero if fine detail is alike at each of the `scale` x `scale` places in an LR pixel.

    A generator has other weights for each place, and the cheapest detail that it can draw is a fixed pattern.
    """

    def __init__(self, scale: int) -> None:
        super().__init__()
        require_counts(scale=scale)
        self.scale = scale

    def forward(self, prediction: Tensor) -> Tensor:
        _require_side(prediction, self.scale + 2, self)
        image, scale = prediction.to(torch.promote_types(prediction.dtype, torch.float32)), self.scale
        around = sum(shifted(image, down, across) for down, across in ((0, 1), (0, -1), (1, 0), (-1, 0)))
        detail = shifted(image, 0, 0) - around / 4
        rows, columns = (side // scale for side in detail.shape[-2:])
        detail = detail[..., : rows * scale, : columns * scale]
        places = detail.unflatten(3, (columns, scale)).unflatten(2, (rows, scale))
        mean, size = places.mean((2, 4)), places.abs().mean((2, 4))
        usual = size.mean((2, 3), keepdim=True)
        # As a share of the patch's own detail: a grid shows most where there is little else.
        return ((mean.abs() + (size - usual).abs()) / (usual.detach() + FAINT / 4)).mean()


def _require_side(image: Tensor, least: int, loss: nn.Module) -> None:
    if min(image.shape[-2:]) < least:
        raise Refusal(
            f"{type(loss).__name__} needs {least} pixels a side, but the image is "
            f"{image.shape[-1]}x{image.shape[-2]}. Raise patch_size."
        )
