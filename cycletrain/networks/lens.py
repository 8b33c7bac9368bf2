"""A degenerator for when no pair pins the blur down, and the camera may sharpen."""

import torch
from torch import Tensor, nn

from cycletrain.errors import require_counts
from cycletrain.images.kernels import blur_and_shrink, lens_kernel

_UNCALIBRATED_ROOM = 0.8


class LensDegenerator(nn.Module):
    """A centred kernel of four numbers: its width, two stretches, and how steeply its response falls.

    Training moves them no further from `centre` than `room`. Left free, they also fit how the two folders'
    scenes differ.
    """

    centre: Tensor
    room: Tensor

    def __init__(self, channels: int, scale: int, reach: int = 3) -> None:
        super().__init__()
        require_counts(channels=channels, scale=scale, reach=reach)
        self.scale, self._side = scale, (2 * reach + 1) * scale
        self.departure = nn.Parameter(torch.zeros(4))
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("room", torch.full((4,), _UNCALIBRATED_ROOM))

    @property
    def kernel(self) -> Tensor:
        """The weights on HR pixels, laid out as those pixels are. They sum to 1."""
        return lens_kernel(self.centre + self.room * self.departure.tanh(), self.scale, self._side)

    def forward(self, hr: Tensor) -> Tensor:
        return blur_and_shrink(hr, self.kernel, self.scale)
