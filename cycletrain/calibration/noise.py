"""A camera's noise, from flat areas. At an edge, what a fit leaves over is mostly misalignment."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cycletrain.calibration.record import Noise
from cycletrain.calibration.tiles import local_mean
from cycletrain.images.jpeg import JpegCodec

_SIDE = 5
_FLATTEST = 0.4
_ROUNDS = 30
_LEAST_VARIANCE = 0.01


def noise_of_pairs(tiles: Sequence[tuple[Tensor, Tensor]]) -> Noise:
    """From real LR tiles, each beside the noiseless one that its HR predicts."""
    rows = []
    for lr, predicted in tiles:
        residual = lr - predicted
        squares = (residual - local_mean(residual, _SIDE)).square() / (1 - _SIDE**-2)
        activity = local_mean((predicted - local_mean(predicted, 3)).square(), _SIDE)
        rows.append(torch.stack([squares, predicted, activity], dim=-1).flatten(0, 2))
    return _fit(torch.cat(rows))


def noise_of_pictures(tiles: Tensor) -> Noise:
    """With no HR to tell the scene, from the finest detail of the 8 x 8 blocks that have the least coarse."""
    side = tiles.shape[-1] // 8 * 8
    blocks = JpegCodec().frequencies(tiles[:, None, :side, :side].float()).flatten(0, 1).double()
    order = (torch.arange(8) + torch.arange(8)[:, None]).flatten()
    fine, coarse = (blocks[:, chosen].square().mean(1) for chosen in (order > 7, (order > 0) & (order < 7)))
    # Noise raises the coarse detail too, so that is not held against a block here, only used to choose it.
    rows = torch.stack([fine, blocks[:, 0] / 8, coarse], dim=1)
    rows = rows[rows[:, 2] <= rows[:, 2].quantile(0.25)]
    return _fit(rows * rows.new_tensor([1, 1, 0]))


def _fit(rows: Tensor) -> Noise:
    """Each row is a squared deviation, its brightness, and the scene's activity there, which adds to it."""
    rows = rows[(rows[:, 1] > 4) & (rows[:, 1] < 251)]  # Clipping hides noise.
    if not len(rows):
        return Noise()
    flattest = rows[:, 2] <= rows[:, 2].kthvalue(max(1, int(_FLATTEST * len(rows)))).values
    squares, light, activity = rows[flattest].unbind(1)
    light = light / 255
    causes = torch.stack([1 - light, light, activity], dim=1)
    shares = squares.mean() / 2 * torch.stack([*light.new_ones(2), 1 / (activity.mean() + 1e-9)])
    # Multiplicative steps towards the likeliest shares, which so stay positive.
    for _ in range(_ROUNDS):
        variance = (causes @ shares).clamp(min=_LEAST_VARIANCE)
        seen = squares.minimum(12 * variance)
        shares = shares * (seen / variance**2 @ causes) / (1 / variance @ causes + 1e-12)
    black, white = shares[:2].tolist()
    return Noise(
        sigma=(black + (white - black) * float(light.mean())) ** 0.5, black=black**0.5, white=white**0.5
    )
