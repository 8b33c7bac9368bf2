"""All that a camera adds to a blurred picture: a sensor's noise, and then JPEG."""

from typing import Any

import torch
from torch import Tensor

from cycletrain.images.jpeg import JpegCodec
from cycletrain.networks.noise import SensorNoise

_QUALITIES = 16
_BLOCK = 16


class CameraNoise(SensorNoise):
    """`SensorNoise`, and what compressing the noisy picture changes, once it has been given `qualities`."""

    qualities: Tensor

    def __init__(self, channels: int, reach: int = 1) -> None:
        super().__init__(channels, reach)
        self.codec = JpegCodec()
        self.register_buffer("qualities", torch.zeros(_QUALITIES))
        self._compresses = False
        self.register_load_state_dict_post_hook(CameraNoise._notice_qualities)

    def compress_at(self, qualities: list[int]) -> None:
        """Each picture is to draw one of these. With none, nothing is compressed."""
        shares = (torch.arange(_QUALITIES) + 0.5) / _QUALITIES
        self.qualities.copy_(torch.tensor(qualities or [0]).float().quantile(shares, interpolation="nearest"))
        self._notice_qualities()

    def forward(self, clean: Tensor, white: Tensor) -> Tensor:
        noise = super().forward(clean, white)
        if not self._compresses:
            return noise
        with torch.autocast(clean.device.type, enabled=False):
            noisy = (clean + noise).detach()
            # Rounding has no slope, so the gradient passes as if there were none.
            return noise + (self._compressed(noisy, white) - noisy)

    def _compressed(self, images: Tensor, white: Tensor) -> Tensor:
        # Late digits of the white noise are as good as draws of their own.
        draws = (
            white.flatten(1)[:, :1].float().abs()
            * 4096
            * _BLOCK ** torch.arange(3, device=white.device)
            / 256
        )
        choice, down, across = (draws.long() % _BLOCK).unbind(1)
        # A patch may lie anywhere on the grid of blocks. A whole picture starts at a block's corner.
        starts = [each * self.training for each in (down, across)]
        luma = images.shape[1] == 1
        planes = (images * 255 - 16) / 219 if luma else images
        height, width = images.shape[2:]
        for axis, (start, length) in enumerate(zip(starts, (height, width), strict=True)):
            padded = length + (_BLOCK - 1) * self.training
            planes = _window(planes, axis, -start, padded + -padded % _BLOCK)
        planes = self.codec(planes, self.qualities[choice])
        for axis, (start, length) in enumerate(zip(starts, (height, width), strict=True)):
            planes = _window(planes, axis, start, length)
        return (planes * 219 + 16) / 255 if luma else planes

    def _notice_qualities(self, *_: Any) -> None:
        self._compresses = bool(self.qualities.any())


def _window(images: Tensor, axis: int, first: Tensor, length: int) -> Tensor:
    """`length` rows or columns of each image from its `first` on, mirrored where they pass an edge."""
    size = images.shape[2 + axis]
    folded = (first[:, None] + torch.arange(length, device=images.device)) % (2 * size)
    index = folded.minimum(2 * size - 1 - folded)
    index = index[:, None, :, None] if axis == 0 else index[:, None, None, :]
    shape = [*images.shape[: 2 + axis], length, *images.shape[3 + axis :]]
    return images.gather(2 + axis, index.expand(shape))
