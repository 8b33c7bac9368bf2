"""The size that a user asks `upscale` for."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from cycletrain.errors import Refusal

MOST_OUTPUT_PIXELS = 1_000_000_000


@dataclass(frozen=True)
class OutputSize:
    """A factor, or one or both sides in pixels. With none of them, it is the model's own scale."""

    outscale: float | None = None
    width: int | None = None
    height: int | None = None

    def __post_init__(self) -> None:
        for name, kind in (("outscale", Real), ("width", Integral), ("height", Integral)):
            value = getattr(self, name)
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, kind) or not 0 < float(value) < math.inf
            ):
                whole = "whole " * (kind is Integral)
                raise Refusal(f"--{name} is {value!r}, but must be a positive {whole}number.")
        if self.outscale and (self.width or self.height):
            raise Refusal("--outscale and --width or --height each set the size. Give only one of the two.")

    def of(self, height: int, width: int, scale: int) -> tuple[int, int]:
        """Return the result's height and width for an input of this size, or refuse one that is too large."""
        down = self.height / height if self.height else None
        across = self.width / width if self.width else None
        factor = self.outscale or across or down or scale
        rows, columns = max(self.height or height * factor, 1), max(self.width or width * factor, 1)
        # The network's own output is made first, even for a smaller result.
        if max(float(rows) * float(columns), height * width * scale**2) > MOST_OUTPUT_PIXELS:
            raise Refusal(
                f"it is {width}x{height}, but a result may have {MOST_OUTPUT_PIXELS // 10**6} megapixels"
            )
        return math.floor(rows + 0.5), math.floor(columns + 0.5)
