"""A picture that shows what the networks make of one image."""

import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from cycletrain.evaluation.protocol import bicubic_output
from cycletrain.images.pixels import Color, ImagePair, luma, to_pixels, to_tensor

_SIDE = 192
_GAP = 4
_LABEL_HEIGHT = 18


def sample_strip(pair: ImagePair, output: Tensor, degraded: Tensor | None, color: Color) -> Image.Image:
    """Labelled crops from the middle of the image, side by side, at HR's true pixel size."""
    height, width = pair.hr.shape[:2]
    scale = height // len(pair.lr)
    bicubic = bicubic_output(pair.lr, scale)
    panels = {
        "LR": to_tensor(pair.lr, color),
        "degenerator": degraded,
        "bicubic": luma(bicubic) if color == "luma" else bicubic,
        "generator": output,
        "HR": to_tensor(pair.hr, color),
    }
    shown = {label: image for label, image in panels.items() if image is not None}
    rows, columns = min(height, _SIDE), min(width, _SIDE)
    top, left = (height - rows) // 2, (width - columns) // 2
    strip = Image.new("RGB", (len(shown) * (columns + _GAP) - _GAP, rows + _LABEL_HEIGHT), "white")
    for place, (label, image) in enumerate(shown.items()):
        crop = F.interpolate(image, (height, width))[..., top : top + rows, left : left + columns]
        x = place * (columns + _GAP)
        strip.paste(Image.fromarray(to_pixels(crop.expand(-1, 3, -1, -1))), (x, _LABEL_HEIGHT))
        ImageDraw.Draw(strip).text((x + 2, 3), label, fill="black")
    return strip
