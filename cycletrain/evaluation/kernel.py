"""A picture of the blur that a degenerator has learned."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from cycletrain.evaluation.protocol import inference
from cycletrain.images.pixels import CHANNELS, Color

_SIDE = 280
_CAPTION_HEIGHT = 46
_POSITIVE, _NEGATIVE = np.array([178, 24, 43]), np.array([33, 102, 172])
_PROBED_BLOCKS = 7
# Weights below this share of the largest are mostly noise. Without them, a Gaussian has this much variance.
_FAINT, _VARIANCE_KEPT = 0.2, 0.598


def kernel_plot(degenerator: nn.Module, scale: int, color: Color) -> Image.Image | None:
    kernel = _kernel(degenerator, scale, color)
    return None if kernel is None else draw_kernel(kernel, scale)


def draw_kernel(kernel: Tensor, scale: int) -> Image.Image | None:
    """Red for positive weights and blue for negative, around the outline of the LR pixel that they make."""
    if not kernel.isfinite().all() or not kernel.any():
        return None
    peak, zoom = float(kernel.abs().max()), max(_SIDE // len(kernel), 1)
    shares = kernel.numpy()[..., None] / peak
    colours = 255 + np.abs(shares) * (np.where(shares > 0, _POSITIVE, _NEGATIVE) - 255)
    taps = Image.fromarray(colours.round().astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1))
    plot = Image.new("RGB", (max(taps.width, _SIDE), taps.height + _CAPTION_HEIGHT), "white")
    plot.paste(taps)
    draw = ImageDraw.Draw(plot)
    near, far = ((len(kernel) + sign * scale) * zoom // 2 for sign in (-1, 1))
    draw.rectangle((near, near, far, far), outline="black")
    draw.rectangle((0, 0, taps.width - 1, taps.height - 1), outline="silver")
    caption = (
        f"{len(kernel)} x {len(kernel)} HR pixels; the square is one LR pixel\n"
        f"red is positive, blue negative; largest {peak:.4f}\n{_spread(kernel)}"
    )
    draw.multiline_text((2, taps.height + 3), caption, fill="black", spacing=3)
    return plot


def _kernel(degenerator: nn.Module, scale: int, color: Color) -> Tensor | None:
    """Its own if it has one; else how one LR pixel depends on the HR around it, on average over textures."""
    own = getattr(degenerator, "kernel", None)
    if isinstance(own, Tensor) and own.ndim == 2 and own.shape[0] == own.shape[1]:
        return own.detach().cpu().double()
    # Twice as wide as what is shown, which keeps the padding out of it.
    side, shown = (2 * _PROBED_BLOCKS + 2) * scale, slice(5 * scale, (5 + _PROBED_BLOCKS) * scale)
    texture = torch.rand(16, CHANNELS[color], side, side, generator=torch.Generator().manual_seed(0))
    try:
        with inference(degenerator) as device, torch.enable_grad():
            hr = (0.4 + 0.2 * texture).to(device).requires_grad_()
            (slope,) = torch.autograd.grad(degenerator(hr)[..., 8, 8].mean(), hr)
    except RuntimeError:  # A user's degenerator need not be differentiable in its input.
        return None
    return slope.sum((0, 1))[shown, shown].cpu().double()


def _spread(kernel: Tensor) -> str:
    """The Gaussian with the moments of the larger weights. Its angle is anticlockwise, as `Blur`'s is."""
    weights = torch.where(kernel > _FAINT * kernel.max(), kernel, 0).flatten()
    if weights.count_nonzero() < 2:
        return ""
    ramp = torch.arange(len(kernel), dtype=kernel.dtype)
    variances, axes = torch.linalg.eigh(
        torch.cartesian_prod(ramp, ramp).T.cov(correction=0, aweights=weights)
    )
    (narrow, wide), (down, across) = (
        (variances.clamp(min=0) / _VARIANCE_KEPT).sqrt().tolist(),
        axes[:, 1].tolist(),
    )
    angle = round(np.degrees(np.arctan2(-down, across))) % 180
    return f"sigmas about {wide:.1f} and {narrow:.1f}, at {angle} degrees"
