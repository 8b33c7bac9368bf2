"""A generator, a degenerator or bicubic, applied to whole pictures: any size, depth and channels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from cycletrain.errors import Refusal, first_line
from cycletrain.evaluation.protocol import inference, network_output
from cycletrain.evaluation.reach import plan_tiles
from cycletrain.evaluation.tiles import Tiling, in_tiles
from cycletrain.images.arrays import Pixels, split_alpha, to_16_bits
from cycletrain.images.grey import grey_unless_coloured
from cycletrain.images.pixels import CHANNELS, Color, as_grey, to_pixels, to_tensor, with_luma
from cycletrain.images.resize import bicubic_down, bicubic_up
from cycletrain.images.transparency import with_colour_spread

# In LR pixels. Further off, a network gives a pixel next to no weight.
_SPREAD = 8


@dataclass(frozen=True)
class Resizer:
    """What a network does not see, alpha and a luma model's chroma, is resized by bicubic."""

    scale: int
    enlarges: bool
    network: nn.Module | None = None
    color: Color = "rgb"
    noise: nn.Module | None = None

    @cached_property
    def tiling(self) -> Tiling:
        return plan_tiles(self.network, CHANNELS[self.color], self.scale, self._units[0])

    @property
    def _units(self) -> tuple[int, int]:
        return (1, self.scale) if self.enlarges else (self.scale, 1)

    def __call__(
        self,
        samples: Pixels,
        *,
        tile: int | None = None,
        seed: int = 0,
        advance: Callable[[float], object] = lambda share: None,
    ) -> Pixels:
        """A `tile` of 0 takes the whole image at once. Rows and columns that make no LR pixel are dropped.

        A grey picture stays grey, unless the network colours it.
        """
        if min(samples.shape[:2]) < self._units[0]:
            raise Refusal(
                f"it is {samples.shape[1]}x{samples.shape[0]}, which is too small to shrink by {self.scale}"
            )
        tiling = self.tiling if tile is None else replace(self.tiling, side=tile or max(samples.shape))

        def resize(window: Pixels, number: int) -> Pixels:
            return self._resize(window, np.random.default_rng([seed, number]))

        result = in_tiles(
            resize, with_colour_spread(samples, _SPREAD * self._units[0]), self._units, tiling, advance
        )
        return grey_unless_coloured(result) if result.shape[2] > samples.shape[2] else result

    def in_colour(self, colour: Pixels, draws: np.random.Generator | None = None) -> Tensor:
        """Return the network's RGB result for a whole picture without alpha, before it is rounded."""
        assert self.network is not None
        image = self._through_networks(self.network, colour, draws or np.random.default_rng(0))
        if self.color == "rgb":
            return image
        bicubic = bicubic_up if self.enlarges else bicubic_down
        # In 16 bits, so that the result is rounded only once.
        return with_luma(to_tensor(bicubic(to_16_bits(colour), self.scale), "rgb"), image)

    def _resize(self, window: Pixels, draws: np.random.Generator) -> Pixels:
        bicubic = bicubic_up if self.enlarges else bicubic_down
        if self.network is None:
            return bicubic(window, self.scale)
        colour, alpha = split_alpha(window)
        image = self.in_colour(colour, draws)
        # A luma network cannot colour a picture, and a camera's coloured noise should not.
        stays_grey = colour.shape[2] == 1 and (self.color == "luma" or self.noise is not None)
        pixels = to_pixels(as_grey(image) if stays_grey else image, window.dtype)
        return pixels if alpha is None else cast(Pixels, np.dstack([pixels, bicubic(alpha, self.scale)]))

    def _through_networks(self, network: nn.Module, colour: Pixels, draws: np.random.Generator) -> Tensor:
        try:
            image = network_output(network, colour, self.color)
        except Exception as error:
            advice = " Use a smaller tile." if "memory" in str(error) else ""
            reason = first_line(error)
            raise Refusal(
                f"the network fails on {colour.shape[1]}x{colour.shape[0]} pixels ({reason}).{advice}"
            ) from error
        if not image.isfinite().all():
            raise Refusal("the network's output is not finite")
        if self.noise is not None:
            with inference(self.noise) as device:
                white = torch.from_numpy(draws.standard_normal(image.shape, np.float32))
                image = image + self.noise(image, white.to(device))
        return image.cpu()
