"""Pictures that show what the networks make of one image."""

from typing import TypeAlias

import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from cycletrain.evaluation.reach import BICUBIC_REACH
from cycletrain.images.arrays import ImagePair, Pixels
from cycletrain.images.pixels import Color, as_floats, to_pixels, to_tensor, with_luma
from cycletrain.images.resize import bicubic_up

Crops: TypeAlias = dict[str, Image.Image]
"""One region at HR's true pixel size, by what made it."""

_SIDE = 256
_GAP = 4
_LABEL_HEIGHT = 18


def sample_crops(pair: ImagePair, output: Tensor, degraded: Tensor | None, color: Color) -> Crops:
    """Of the image's most detailed region. A luma network's output gets its chroma as `upscale` gives it."""
    scale = len(pair.hr) // len(pair.lr)
    lr = to_tensor(pair.lr, "rgb")
    rows, columns = _busiest(lr, _SIDE // scale)

    def crop(image: Tensor) -> Tensor:
        unit = image.shape[-1] // lr.shape[-1]
        kept = image[..., rows.start * unit : rows.stop * unit, columns.start * unit : columns.stop * unit]
        return F.interpolate(as_floats(kept).cpu(), scale_factor=scale // unit)

    def coloured(image: Tensor, chroma: Tensor) -> Tensor:
        return with_luma(chroma, crop(image)) if color == "luma" else crop(image)

    def region(pixels: Pixels, top: int = 0, left: int = 0) -> Tensor:
        """Of HR-sized pixels that start at that LR pixel."""
        kept = pixels[(rows.start - top) * scale : (rows.stop - top) * scale]
        return to_tensor(kept[:, (columns.start - left) * scale : (columns.stop - left) * scale], "rgb")

    top, left = (max(span.start - BICUBIC_REACH, 0) for span in (rows, columns))
    around = pair.lr[top : rows.stop + BICUBIC_REACH, left : columns.stop + BICUBIC_REACH]
    bicubic = region(bicubic_up(around, scale), top, left)
    panels = {
        "LR": crop(lr),
        "degenerator": None if degraded is None else coloured(degraded, crop(lr)),
        "bicubic": bicubic,
        "generator": coloured(output, bicubic),
        "HR": region(pair.hr),
    }
    return {label: Image.fromarray(to_pixels(image)) for label, image in panels.items() if image is not None}


def sample_strip(crops: Crops) -> Image.Image:
    width, height = crops["HR"].size
    strip = Image.new("RGB", (len(crops) * (width + _GAP) - _GAP, height + _LABEL_HEIGHT), "white")
    for place, (label, crop) in enumerate(crops.items()):
        strip.paste(crop, (place * (width + _GAP), _LABEL_HEIGHT))
        ImageDraw.Draw(strip).text((place * (width + _GAP) + 2, 3), label, fill="black")
    return strip


def _busiest(lr: Tensor, side: int) -> tuple[slice, slice]:
    height, width = (min(side, length) for length in lr.shape[-2:])
    grey, stride = lr.mean(1, keepdim=True), max(side // 4, 1)
    detail = (grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)).abs()
    regions = F.avg_pool2d(detail, (height, width), stride)[0, 0]
    top, left = (stride * index for index in divmod(int(regions.argmax()), regions.shape[1]))
    return slice(top, top + height), slice(left, left + width)
