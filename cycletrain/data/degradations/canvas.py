"""Images of different sizes in one tensor, whose shape is the same at every step as a graph needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Canvas:
    """Each image fills the top left of its N x 3 x H x W `pixels`. The rest is finite, and means nothing.

    Whatever its size, an image spans the same scene as the HR image, from edge to edge.
    """

    pixels: Tensor
    heights: Tensor  # N x 1
    widths: Tensor
    hr_size: tuple[int, int]
    scale: int

    @classmethod
    def of(cls, hr: Tensor, scale: int) -> "Canvas":
        count, _, height, width = hr.shape
        heights, widths = (hr.new_full((count, 1), side, dtype=torch.int64) for side in (height, width))
        return cls(hr, heights, widths, (height, width), scale)

    def padded(
        self, edge: Callable[[Tensor, Tensor], Tensor], before: int, height: int, width: int
    ) -> Tensor:
        """A window that starts `before` pixels above and left of each image, and is filled by `edge`."""
        rows = edge(torch.arange(-before, height - before, device=self.pixels.device), self.heights)
        columns = edge(torch.arange(-before, width - before, device=self.pixels.device), self.widths)
        index = rows[:, :, None] * self.pixels.shape[3] + columns[:, None, :]
        pixels = self.pixels.flatten(2).gather(2, index.flatten(1)[:, None].expand(-1, 3, -1))
        return pixels.unflatten(2, (height, width))

    def painted(self, pixels: Tensor, chosen: Tensor) -> "Canvas":
        """With new pixels for the `chosen` samples."""
        return replace(self, pixels=torch.where(chosen.view(-1, 1, 1, 1), pixels, self.pixels))


def mirror(index: Tensor, length: Tensor) -> Tensor:
    """Past an edge, the image runs backwards from the edge pixel itself."""
    folded = index % (2 * length)
    return torch.minimum(folded, 2 * length - 1 - folded)


def repeat(index: Tensor, length: Tensor) -> Tensor:
    """Past an edge, the edge pixel goes on."""
    return torch.minimum(index.clamp(min=0), length - 1)
