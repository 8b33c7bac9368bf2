"""PSNR and SSIM on luma and in RGB, of 8-bit outputs, without the border, as `docs/reference.md` has it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cycletrain.images.arrays import ImagePair, Named, Pixels, to_8_bits
from cycletrain.images.pixels import Color, luma, round_to_8_bits, to_tensor
from cycletrain.images.resize import bicubic_down
from cycletrain.images.similarity import MAX_PSNR, SSIM_WINDOW, ssim

# Rows that are scored at a time. In float64, a whole 2K image would take 400 MB.
_BAND = 128


class Score(NamedTuple):
    psnr: float
    ssim: float


def mean_score(scores: Iterable[Score]) -> Score:
    return Score(*map(fmean, zip(*scores, strict=True)))


def can_score(pixels: Pixels, border: int) -> bool:
    return min(pixels.shape[:2]) >= SSIM_WINDOW + 2 * border


def size_problems(pairs: Iterable[Named], scale: int) -> list[str]:
    return [
        f"{pair.name} is too small to score: at scale {scale} it needs {SSIM_WINDOW + 2 * scale} pixels a "
        f"side, and has {pair.size[1]}x{pair.size[0]} that the scale divides."
        for pair in pairs
        if min(pair.size) < SSIM_WINDOW + 2 * scale
    ]


def at_8_bits(pair: ImagePair, scale: int, *, bicubic: bool) -> ImagePair:
    """The protocol is defined on 8-bit files, so LR that we made from a deeper one is made again."""
    hr = to_8_bits(pair.hr)
    lr = bicubic_down(hr, scale) if bicubic and hr is not pair.hr else to_8_bits(pair.lr)
    return ImagePair(pair.name, lr, hr)


def score(output: Tensor, truth: Pixels, border: int) -> Score:
    """Score a 1 x C x H x W output. One channel is taken to be luma already."""

    def on_luma(part: Tensor, pixels: Pixels) -> tuple[Tensor, Tensor]:
        part = round_to_8_bits(part)
        return part if part.shape[1] == 1 else luma(part), to_tensor(pixels, "luma", torch.float64)

    return _in_bands(output, truth, border, on_luma)


def rgb_scores(output: Tensor, truth: Pixels, border: int) -> dict[str, float]:
    """Return `rgb_psnr` and `rgb_ssim`, which see the colour errors that luma hides. A luma output has none.

    PSNR is of the three channels' squared errors together, and SSIM is the mean of theirs.
    """

    def in_rgb(part: Tensor, pixels: Pixels) -> tuple[Tensor, Tensor]:
        return round_to_8_bits(part).float(), to_tensor(pixels, "rgb")  # In fp32, for speed.

    found = _in_bands(output, truth, border, in_rgb)._asdict() if output.shape[1] == 3 else {}
    return {f"rgb_{name}": value for name, value in found.items()}


def _in_bands(
    output: Tensor, truth: Pixels, border: int, convert: Callable[[Tensor, Pixels], tuple[Tensor, Tensor]]
) -> Score:
    (height, width), overlap = truth.shape[:2], SSIM_WINDOW - 1
    columns, bottom = slice(border, width - border), height - border
    squares, values, weights = torch.zeros((), dtype=torch.float64), [], []
    for top in range(border, max(bottom - overlap, border + 1), _BAND):
        rows = slice(top, min(top + _BAND + overlap, bottom))
        a, b = convert(output[..., rows, columns].cpu(), truth[rows, columns])
        squares += (a - b)[..., 0 if top == border else overlap :, :].square().sum() / a.shape[1]
        # One channel at a time stays in the processor's cache.
        values.append(fmean(ssim(*pair).item() for pair in zip(a.split(1, 1), b.split(1, 1), strict=True)))
        weights.append(a.shape[-2] - overlap)
    psnr = -10 * (squares / ((bottom - border) * (width - 2 * border))).log10()
    return Score(psnr.clamp(max=MAX_PSNR).item(), fmean(values, weights))


def network_output(network: nn.Module, pixels: Pixels | Tensor, color: Color) -> Tensor:
    """The whole image through the network in fp32, on the network's device."""
    image = pixels if isinstance(pixels, Tensor) else to_tensor(pixels, color)
    with inference(network) as device:
        return network(image.to(device, torch.float32))


@contextmanager
def inference(network: nn.Module) -> Iterator[torch.device]:
    device = next(network.parameters(), torch.empty(0)).device
    # Each module gets its own mode back, because a network may keep part of itself frozen.
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield device
    finally:
        for module, training in modes:
            module.training = training
