"""Calibrating a camera with no pairs, by comparing the edges in its pictures with those in sharp ones.

Two sets of scenes differ in their edges too. How single pictures differ says in which ways, and such
differences count for little. Spectra would be simpler, but depend more on the scenes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cycletrain.calibration.compression import jpeg_quality, qualities
from cycletrain.calibration.noise import noise_of_pictures
from cycletrain.calibration.record import MOST_VARIATION, REACH, Calibration, Noise, kernel_side
from cycletrain.calibration.tiles import corners, cut, detail
from cycletrain.images.arrays import Pixels
from cycletrain.images.jpeg import JpegCodec
from cycletrain.images.kernels import blur_and_shrink, lens_kernel

_TILE, _TILES_IN_ALL = 16, 2000
# Two sets of scenes are taken to differ as much as the means of two sets of this many pictures would.
_ALIKE = 16
# What cameras are like: the mean and the standard deviation of each number of `lens_kernel`'s shape.
_USUAL, _AMONG_CAMERAS = (0.15, 0.0, 0.0, 0.0), (0.25, 0.3, 0.3, 0.35)
# Too wide a kernel over-sharpens, which costs more than too narrow a one. In standard deviations.
_CAUTION = 0.5
_SHARPENED = 0.1
"""The steepness of a camera that sharpens."""
_CLEAR = 0.2
"""A width or a stretch that exceeds its doubt by this much is beyond question."""
# How far training may move the shape: in standard deviations, or freely where a stretch vouches for it.
_ROOM, _FREE_ROOM = 0.1, 0.5
_LEAST_NOISE = 0.5
_LEAST_DETAIL = 1.0
_ROUNDS, _STEP = 4, 0.05


def lr_tiles(pixels: Pixels, among: int) -> tuple[Tensor, int]:
    """All that is needed of one of `among` pictures: some tiles, and its JPEG quality."""
    return _tiles(pixels, _TILE, _TILE, among), jpeg_quality(pixels)


def hr_tiles(pixels: Pixels, scale: int, among: int) -> Tensor:
    return _tiles(pixels, (_TILE + 2 * REACH) * scale, _TILE * scale, among)


def calibrate_unpaired(
    lr: Sequence[tuple[Tensor, int]], hr: Sequence[Tensor], scale: int, least_pictures: int
) -> Calibration:
    """With fewer than `least_pictures` that have bold edges, on either side, it assumes bicubic."""
    every = torch.cat([tiles for tiles, _ in lr])
    noise, jpeg = noise_of_pictures(every) if len(every) else Noise(), qualities([each for _, each in lr])
    shape, spread, irregularity = torch.zeros(4, dtype=torch.float64), 0.1, 0.0
    room = torch.full_like(shape, _ROOM * spread)
    real = _Pictures([tiles for tiles, _ in lr], every)
    sharp = _Pictures(hr, _shrunk(torch.cat(list(hr)), shape, scale))
    weak = None
    if min(real.count, sharp.count) < least_pictures:
        side = "LR" if real.count < sharp.count else "HR"
        weak = f"fewer than {least_pictures} {side} pictures have bold edges"
    else:
        shape, covariance, noise = _likeliest(real, sharp, scale, noise, jpeg)
        doubts = covariance.diagonal().sqrt()
        spread = float(doubts[0])
        soft, stretched = _clarity(shape[0] - spread), _clarity(shape[1:3].norm() - 1.25 * doubts[1:3].norm())
        if not soft and not stretched:
            weak = "the pictures' edges cannot tell this camera from bicubic"
        # Whether a camera sharpens does not show without pairs, and to overlook that it does costs most. So
        # a round blur is taken for such a camera's. A stretched one, of shake or optics, is as it seems.
        irregularity = soft * (1 - stretched)
        shape[0] -= (1 - stretched) * _CAUTION * spread
        shape[3] += (1 - stretched) * (_SHARPENED - shape[3]).clamp(min=0)
        shape *= max(soft, stretched) ** 0.5
        room = _ROOM * doubts + _FREE_ROOM * stretched
    return Calibration(
        scale=scale,
        kernel=lens_kernel(shape, scale, kernel_side(scale)).tolist(),
        spread=spread,
        variation=MOST_VARIATION * irregularity,
        noise=noise,
        jpeg=jpeg,
        weak=weak,
        lens=shape.tolist(),
        lens_room=room.tolist(),
    )


def _clarity(excess: Tensor) -> float:
    return float((excess / _CLEAR).clamp(0, 1))


def _tiles(pixels: Pixels, side: int, apart: int, among: int) -> Tensor:
    height, width = (length - side + apart // 2 for length in pixels.shape[:2])
    if min(pixels.shape[:2]) < side:
        return torch.empty(0, side, side)
    return cut(pixels, corners((0, 0), (height, width), apart // 2, _TILES_IN_ALL // among), side)


def _shrunk(hr: Tensor, shape: Tensor, scale: int) -> Tensor:
    if not len(hr):
        return torch.empty(0, _TILE, _TILE)
    kernel = lens_kernel(shape, scale, kernel_side(scale)).float()
    return blur_and_shrink(hr[:, None], kernel, scale)[:, 0, REACH:-REACH, REACH:-REACH]


class _Pictures:
    """The more detailed half of a set's tiles."""

    def __init__(self, tiles: Sequence[Tensor], as_lr: Tensor) -> None:
        contrast = detail(as_lr).flatten(1).std(1) if len(as_lr) else torch.empty(0)
        chosen = contrast > contrast.median().clamp(min=_LEAST_DETAIL)
        owners = torch.cat([torch.full((len(each),), place) for place, each in enumerate(tiles)])[chosen]
        self.every = torch.cat(list(tiles))
        self.tiles, self.contrast = self.every[chosen], contrast[chosen]
        self._members = (owners.unique()[:, None] == owners).double()
        self.count = len(self._members)
        # A picture with one such tile says less than one with many, but many of one scene add little.
        self._weights = self._members.sum(1) / (self._members.sum(1) + 3)
        self.worth = float(self._weights.sum())

    def edges(self, lr: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the pictures' edge profiles, and the weighted sum of their deviations' products."""
        each = self._members @ _profiles(lr) / self._members.sum(1, keepdim=True)
        mean = self._weights @ each / self.worth
        return mean, (each - mean).T * self._weights @ (each - mean)


def _profiles(tiles: Tensor) -> Tensor:
    """How much of its slope a bold edge has left 1, 2 and 3 pixels away, in each of four directions."""
    found = []
    for direction in ((0, 1), (1, 0), (1, 1), (1, -1)):
        slopes = (tiles - tiles.roll(direction, (1, 2)))[:, 1:, 1:-1].double()
        for distance in (1, 2, 3):
            down, across = (distance * each for each in direction)
            inside = ..., slice(down, None), slice(max(across, 0), min(across, 0) or None)
            here, there = slopes[inside], slopes.roll((down, across), (1, 2))[inside]
            shared = (here * there * (here.square() + there.square())).sum((1, 2))
            found.append(shared / ((here**4 + there**4).sum((1, 2)) + 1))
    return torch.stack(found, dim=1)


def _less_texture(noise: Noise, clean: Tensor) -> Noise:
    """Without what passes for noise in `clean` tiles."""
    left = max(noise.sigma**2 - noise_of_pictures(clean).sigma ** 2, min(noise.sigma, _LEAST_NOISE) ** 2)
    share = left**0.5 / (noise.sigma + 1e-12)
    return Noise(sigma=share * noise.sigma, black=share * noise.black, white=share * noise.white)


def _likeliest(
    real: _Pictures, sharp: _Pictures, scale: int, seeming: Noise, jpeg: list[int]
) -> tuple[Tensor, Tensor, Noise]:
    """The lens's shape and its covariance, by Gauss-Newton steps, and the noise that goes with it."""
    # Noise hides more of a faint tile than of a bold one, so sharp tiles get the real ones' contrasts.
    ranks = sharp.contrast.argsort().argsort() / len(sharp.contrast)
    gains = (real.contrast.quantile(ranks) / sharp.contrast)[:, None, None]
    grain = torch.randn(len(gains), _TILE, _TILE, generator=torch.Generator().manual_seed(0))
    codec, quality = JpegCodec(), torch.tensor((jpeg or [0]) * len(gains))[: len(gains)]

    def made(shape: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        lr = _shrunk(sharp.tiles, shape, scale)
        lr = (lr - lr.mean((1, 2), keepdim=True)) * gains + 128 + noise.sigma * grain
        return sharp.edges(255 * codec(lr[:, None] / 255, quality)[:, 0] if jpeg else lr)

    usual, among = (torch.tensor(each, dtype=torch.float64) for each in (_USUAL, _AMONG_CAMERAS))
    shape, (wanted, scatter), prior = usual, real.edges(real.tiles), (among**-2).diag()
    for _ in range(_ROUNDS):
        noise = _less_texture(seeming, _shrunk(sharp.every, shape, scale))
        mean, own = made(shape, noise)
        between = (scatter + own) / (real.worth + sharp.worth)
        between += (0.05 * between.diagonal().mean() + 1e-7) * torch.eye(len(between))
        errors = between * (1 / real.worth + 1 / sharp.worth + 2 / _ALIKE)
        changes = [made(shape + step, noise)[0] - mean for step in _STEP * torch.eye(4)]
        slopes = torch.stack(changes, dim=1) / _STEP
        weighted = torch.linalg.solve(errors, slopes).T
        covariance = torch.linalg.inv(weighted @ slopes + prior)
        shape = shape + (covariance @ (weighted @ (wanted - mean) + prior @ (usual - shape))).clamp(-0.3, 0.3)
    return shape, covariance, noise
