"""Whether a picture has been a JPEG, and of what quality, from its pixels: it may be a PNG by now."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cycletrain.calibration.tiles import grey
from cycletrain.images.arrays import Pixels
from cycletrain.images.jpeg import JpegCodec

UNCOMPRESSED = 100
_MOST_SIDE = 256
# Rounding to 8 bits moves a frequency about this far from its multiple, and clipping some anywhere.
_SCATTER, _STRAYS = 0.5, 0.1
_LEAST_EVIDENCE, _LEAST_VOTES = 12, 3
_FREQUENCIES = (torch.arange(8) + torch.arange(8)[:, None]).flatten().argsort(stable=True)[:21]


def qualities(found: Sequence[int]) -> list[int]:
    """Nothing, unless at least a third of the pictures are compressed."""
    return sorted(found) if 3 * sum(each < UNCOMPRESSED for each in found) >= len(found) else []


def jpeg_quality(pixels: Pixels) -> int:
    """On libjpeg's scale. JPEG leaves each frequency of an 8 x 8 block at a multiple of that one's step."""
    top, left = (max(side - _MOST_SIDE, 0) // 16 * 8 for side in pixels.shape[:2])
    levels = grey(pixels[top : top + _MOST_SIDE, left : left + _MOST_SIDE]) - 128
    if min(levels.shape) < 24:
        return UNCOMPRESSED
    codec = JpegCodec()
    for down, across in dict.fromkeys([(0, 0), (_first_edge(levels), _first_edge(levels.T))]):
        height, width = (
            (side - start) // 8 * 8 for side, start in zip(levels.shape, (down, across), strict=True)
        )
        blocks = codec.frequencies(levels[None, None, down : down + height, across : across + width])[0]
        # A drawing repeats its blocks, and one value is a multiple of something.
        evidence, steps = _likeliest_steps(blocks.round(decimals=2).unique(dim=0)[:, _FREQUENCIES])
        if (votes := evidence > _LEAST_EVIDENCE).sum() >= _LEAST_VOTES:
            tables = codec.steps(torch.arange(1, 100))[:, 0, _FREQUENCIES]
            errors = (tables[:, votes] / steps[votes]).log().abs().clamp(max=0.7).mean(1)
            if errors.min() < 0.35:
                return int(errors.argmin()) + 1
    return UNCOMPRESSED


def _first_edge(levels: Tensor) -> int:
    """The row at which blocks begin, if the picture has been cropped since."""
    jumps = levels.diff(3, 0).abs().clamp(max=8).mean(1)
    return (int(jumps[: len(jumps) // 8 * 8].view(-1, 8).mean(0).argmax()) + 2) % 8


def _likeliest_steps(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each frequency, the log odds of its best step against none, and that step."""
    steps = torch.arange(3.0, 161)[:, None, None]
    apart = blocks - steps * (blocks / steps).round()
    density = (-(apart / _SCATTER).square() / 2).exp() / (_SCATTER * math.sqrt(2 * math.pi))
    odds = ((1 - _STRAYS) * steps * density + _STRAYS).log()
    # Zero is a multiple of every step, and smooth pictures are full of it.
    evidence, place = (odds * (blocks.abs() > 1.5)).sum(1).max(0)
    return evidence, steps.flatten()[place]
