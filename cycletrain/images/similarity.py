"""SSIM and PSNR of image batches with values from 0 to 1, in at least fp32 whatever autocast says."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.errors import Refusal

SSIM_WINDOW = 11
MAX_PSNR = 100.0
"""Identical images score this, not infinity, which JSON cannot hold and a mean cannot use."""

_BELL = [math.exp(-((i - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2)) for i in range(SSIM_WINDOW)]
_TAPS = [value / sum(_BELL) for value in _BELL]
SSIM_C1, SSIM_C2 = 0.01**2, 0.03**2


def full_precision(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both images in fp32 (float64 stays float64), once their shapes are known to agree."""
    if prediction.shape != target.shape:
        raise Refusal(
            f"The prediction has shape {tuple(prediction.shape)}, but the target {tuple(target.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(prediction.dtype, target.dtype), torch.float32)
    return prediction.to(dtype), target.to(dtype)


def ssim(prediction: Tensor, target: Tensor) -> Tensor:
    """Mean SSIM with an 11 px Gaussian window (sigma 1.5) and no padding: scikit-image's value.

    It uses elementwise arithmetic only. Neither autocast nor TF32 touches that, and both spoil the
    variances when the window is a convolution or a matrix product.
    """
    a, b = full_precision(prediction, target)
    if min(a.shape[-2:]) < SSIM_WINDOW:
        raise Refusal(
            f"SSIM needs {SSIM_WINDOW} pixels a side, but the image is {a.shape[-1]}x{a.shape[-2]}."
        )
    mean_a, mean_b, squares, product = WindowMean.apply(torch.stack([a, b, a * a + b * b, a * b]))
    means_product, means_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    luminance = (2 * means_product + SSIM_C1) / (means_squares + SSIM_C1)
    structure = (2 * (product - means_product) + SSIM_C2) / (squares - means_squares + SSIM_C2)
    return (luminance * structure).mean()


def psnr(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of each image's own PSNR. Unlike torchmetrics', it copies nothing from the host."""
    a, b = full_precision(prediction, target)
    return (-10 * (a - b).square().flatten(1).mean(1).log10()).clamp(max=MAX_PSNR).mean()


class WindowMean(torch.autograd.Function):
    """The window as sums of shifted slices. Autograd's own backward would allocate an image per slice."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        for dim in (-2, -1):
            size = images.shape[dim] - SSIM_WINDOW + 1
            blurred = images.narrow(dim, 0, size) * _TAPS[0]
            for shift in range(1, SSIM_WINDOW):
                blurred.add_(images.narrow(dim, shift, size), alpha=_TAPS[shift])
            images = blurred
        return images

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # The window is symmetric, so its transpose is the same blur of the zero-padded gradient.
        return WindowMean.apply(F.pad(grad, [SSIM_WINDOW - 1] * 4))
