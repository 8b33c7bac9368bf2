"""Losses for real pairs, which are never quite aligned, nor equally bright."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.images.similarity import full_precision
from cycletrain.losses.statistical import NoiseLoss

# A patch whose slopes or contrast are below this has nothing to forgive.
_FAINT = 2 / 255
_FLAT = 0.5 / 255


class ForgivingL1(nn.Module):
    """mean |d|, once each patch has the small shift, gain and offset that fit it best.

    It is for a degenerator. A generator trained on it alone has nothing to hold its brightness.
    """

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        with torch.autocast(prediction.device.type, enabled=False):
            prediction, target = full_precision(prediction, target)
            residual, fixed = _centred(prediction - target), prediction.detach()
            padded = F.pad(fixed, [1] * 4, mode="replicate")
            down, across = (
                padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1],
                padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2],
            )
            causes = [_centred(each) for each in (fixed, down, across)]
            # Gram-Schmidt: a solver would read its status back, which a graph cannot hold.
            while causes:
                cause = causes.pop(0)
                unit = cause / (_mean(cause.square()) + _FAINT**2).sqrt()
                residual, *causes = (each - _mean(each * unit) * unit for each in (residual, *causes))
            return residual.abs().mean()


class FlatNoiseLoss(NoiseLoss):
    """`NoiseLoss` where `clean` is flat, and without shading. Elsewhere, misalignment passes for noise."""

    def _noise(self, noisy: Tensor, clean: Tensor) -> Tensor:
        activity = _smoothed((clean - _smoothed(clean, 3)).square().mean(1, keepdim=True), 5)
        noise = noisy - clean
        return (noise - _smoothed(noise, 5)) / (1 + activity / _FLAT**2) ** 2


def _mean(images: Tensor) -> Tensor:
    return images.mean((1, 2, 3), keepdim=True)


def _centred(images: Tensor) -> Tensor:
    return images - images.mean((2, 3), keepdim=True)


def _smoothed(images: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(images, side, 1, side // 2, count_include_pad=False)
