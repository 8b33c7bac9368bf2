"""JPEG compression, as a stage."""

from torch import Tensor

from cycletrain.data.degradations.canvas import Canvas, repeat
from cycletrain.data.degradations.chance import Numbers, Range
from cycletrain.data.degradations.stage import Stage
from cycletrain.data.draws import Draws
from cycletrain.images.jpeg import JpegCodec


class Jpeg(Stage):
    """Baseline JPEG with 4:2:0 chroma. `quality` is on libjpeg's scale, from 1 to 100."""

    def __init__(
        self, *, quality: Numbers = (30, 95), probability: float = 1, unless: str | None = None
    ) -> None:
        super().__init__(probability, unless)
        self.quality = Range.parse("Jpeg's quality", quality, 1, 100, whole=True)
        self.codec = JpegCodec()

    def forward(self, canvas: Canvas, draws: Draws, chosen: Tensor) -> Canvas:
        quality = self.quality.whole_at(draws.uniform("quality", 1, 1).double())
        height, width = canvas.pixels.shape[2:]
        rgb = canvas.padded(repeat, 0, height + -height % 16, width + -width % 16)
        return canvas.painted(self.codec(rgb, quality)[:, :, :height, :width], chosen)
