"""What JPEG loses, by libjpeg's steps.

kornia's codec reads the quality back to check it, which a graph cannot hold. It also softens the rounding:
at quality 30 it is 2.2 levels (RMS) from libjpeg on the astronaut photo, where this is 1.1.
"""

import math

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_ycbcr, ycbcr_to_rgb
from kornia.enhance import JPEGCodecDifferentiable
from torch import Tensor

from cycletrain.data.degradations.canvas import Canvas, repeat
from cycletrain.data.degradations.chance import Numbers, Range
from cycletrain.data.degradations.stage import Stage
from cycletrain.data.draws import Draws


class Jpeg(Stage):
    """Baseline JPEG with 4:2:0 chroma. `quality` is on libjpeg's scale, from 1 to 100."""

    tables: Tensor
    cosines: Tensor

    def __init__(
        self, *, quality: Numbers = (30, 95), probability: float = 1, unless: str | None = None
    ) -> None:
        super().__init__(probability, unless)
        self.quality = Range.parse("Jpeg's quality", quality, 1, 100, whole=True)
        codec = JPEGCodecDifferentiable()
        tables = torch.stack([codec.get_buffer(f"quantization_table_{plane}") for plane in "yc"])
        self.register_buffer("tables", tables.float().view(2, 64), persistent=False)
        self.register_buffer("cosines", _block_cosines(), persistent=False)

    def forward(self, canvas: Canvas, draws: Draws, chosen: Tensor) -> Canvas:
        quality = self.quality.whole_at(draws.uniform("quality", 1, 1).double())
        percent = torch.where(quality < 50, 5000 // quality, 200 - 2 * quality)
        steps = ((self.tables * percent + 50) // 100).clamp(1, 255).float()

        height, width = canvas.pixels.shape[2:]
        rgb = canvas.padded(repeat, 0, height + -height % 16, width + -width % 16)
        ycbcr = rgb_to_ycbcr((rgb.clamp(0, 1) * 255).round() / 255) * 255
        # kornia centres chroma on 127.5.
        luma = self._quantize(ycbcr[:, :1] - 128, steps[:, 0])
        chroma = self._quantize(F.avg_pool2d(ycbcr[:, 1:] - 127.5, 2), steps[:, 1])
        chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear")
        ycbcr = torch.cat([luma + 128, chroma + 127.5], dim=1)[:, :, :height, :width]
        return canvas.painted(ycbcr_to_rgb(ycbcr / 255).clamp(0, 1), chosen)

    def _quantize(self, planes: Tensor, steps: Tensor) -> Tensor:
        """Levels from -128 to 127, with each 8 x 8 block's frequencies rounded to the N x 64 `steps`."""
        count, channels, height, width = planes.shape
        blocks = planes.round().reshape(count, channels, height // 8, 8, width // 8, 8).transpose(3, 4)
        multiples = blocks.reshape(count, -1, 64) @ self.cosines.T / steps[:, None]
        # Halves are common, and libjpeg rounds them away from zero. The excess outweighs fp32's errors.
        multiples = multiples.sign() * (multiples.abs() + 0.501).floor()
        restored = (multiples * steps[:, None]) @ self.cosines
        return restored.view(blocks.shape).transpose(3, 4).reshape(planes.shape).clamp(-128, 127)


def _block_cosines() -> Tensor:
    """The orthonormal DCT of an 8 x 8 block: 64 frequencies x 64 pixels."""
    ramp = torch.arange(8, dtype=torch.float64)
    cosines = (ramp[:, None] * (ramp + 0.5) * math.pi / 8).cos()
    cosines /= cosines.norm(dim=1, keepdim=True)
    return torch.kron(cosines, cosines).float()
