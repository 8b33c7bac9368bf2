"""PSNR and SSIM on luma, of 8-bit outputs, without the border. `docs/evaluation.md` has the rules."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics.functional.image import peak_signal_noise_ratio

from cycletrain.errors import Refusal
from cycletrain.images.pixels import Color, ImagePair, Pixels, luma, round_to_8_bits, to_8_bits, to_tensor
from cycletrain.images.resize import bicubic_down, bicubic_up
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


def size_problems(pairs: Sequence[ImagePair], scale: int) -> list[str]:
    return [
        f"{pair.name} is too small to score: at scale {scale} it needs {SSIM_WINDOW + 2 * scale} pixels a "
        f"side, and has {pair.hr.shape[1]}x{pair.hr.shape[0]} that the scale divides."
        for pair in pairs
        if not can_score(pair.hr, scale)
    ]


def at_8_bits(pair: ImagePair, scale: int, *, bicubic: bool) -> ImagePair:
    """The protocol is defined on 8-bit files, so LR that we made from a deeper one is made again."""
    hr = to_8_bits(pair.hr)
    lr = bicubic_down(hr, scale) if bicubic and hr is not pair.hr else to_8_bits(pair.lr)
    return ImagePair(pair.name, lr, hr)


def score(output: Tensor, truth: Pixels, border: int) -> Score:
    """Score a 1 x C x H x W output. One channel is taken to be luma already."""
    height, width = truth.shape[:2]
    a, b = torch.empty(2, 1, 1, height, width, dtype=torch.float64)
    for top in range(0, height, _BAND):
        rows = slice(top, min(top + _BAND, height))
        band = round_to_8_bits(output[..., rows, :width].cpu())
        a[..., rows, :] = band if band.shape[1] == 1 else luma(band)
        b[..., rows, :] = to_tensor(truth[rows], "luma", torch.float64)
    a, b = (image[..., border : height - border, border : width - border] for image in (a, b))
    psnr = peak_signal_noise_ratio(a, b, data_range=1.0, dim=(1, 2, 3)).clamp(max=MAX_PSNR)
    return Score(psnr.item(), _ssim_in_bands(a, b))


def _ssim_in_bands(a: Tensor, b: Tensor) -> float:
    overlap = SSIM_WINDOW - 1
    bands = [slice(top, top + _BAND + overlap) for top in range(0, max(a.shape[-2] - overlap, 1), _BAND)]
    values = [ssim(a[..., rows, :], b[..., rows, :]).item() for rows in bands]
    return fmean(values, [a[..., rows, :].shape[-2] - overlap for rows in bands])


def bicubic_output(lr: Pixels, scale: int) -> Tensor:
    return to_tensor(bicubic_up(lr, scale), "rgb")


def upscale(generator: nn.Module, pair: ImagePair, color: Color) -> Tensor:
    output = network_output(generator, pair.lr, color)
    if output.shape[-2:] != pair.hr.shape[:2]:
        raise Refusal(
            f"The generator turned the LR of {pair.name} into {output.shape[-1]}x{output.shape[-2]} pixels, "
            f"but its HR is {pair.hr.shape[1]}x{pair.hr.shape[0]}."
        )
    return output


def best_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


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
