"""Losses between the statistics of two batches, for what cannot be compared pixel by pixel."""

import torch
from torch import Tensor, nn

from cycletrain.images.similarity import full_precision
from cycletrain.losses.whole_batch import over_whole_batch

# About the power that rounding to 8 bits leaves in a patch, so that a flat one has a finite logarithm.
_LEAST_POWER = 1e-4
_LEAST_DEVIATION = 1e-5
_NEIGHBOURS = ((0, 0), (0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0))


class SpectrumLoss(nn.Module):
    """The squared difference of two batches' mean log power spectra, whatever their overall contrast."""

    def forward(self, fake: Tensor, real: Tensor) -> Tensor:
        with torch.autocast(fake.device.type, enabled=False):
            ours, theirs = map(_log_spectrum, full_precision(fake, real))
            return (ours - theirs).var(correction=0)


class NoiseLoss(nn.Module):
    """Compares two noisy versions of `clean`: the noise's level in the dark and the light, and its grain.

    It uses absolute values, not squares, so that an edge which the degenerator misses is not taken for noise.
    """

    def forward(self, fake: Tensor, real: Tensor, clean: Tensor) -> Tensor:
        ours, theirs = (_deviations(self._noise(noisy, clean), clean) for noisy in full_precision(fake, real))
        # Grey noise does not differ between channels at all, and a ratio to zero would outweigh the rest.
        floor = 0.1 * theirs.mean() + _LEAST_DEVIATION
        return ((ours + floor) / (theirs + floor)).log().square().mean()

    def _noise(self, noisy: Tensor, clean: Tensor) -> Tensor:
        return noisy - clean


def _log_spectrum(images: Tensor) -> Tensor:
    down, across = (
        torch.hann_window(side + 2, periodic=False, dtype=images.dtype, device=images.device)[1:-1]
        for side in images.shape[-2:]
    )
    windowed = (images - images.mean((2, 3), keepdim=True)) * down[:, None] * across
    power = torch.view_as_real(torch.fft.rfft2(windowed)).square().sum(-1)
    return over_whole_batch((power + _LEAST_POWER).log().mean(0))


def _deviations(noise: Tensor, clean: Tensor) -> Tensor:
    light = clean.clamp(0, 1)
    found = [(noise.abs() * weight).mean((0, 2, 3)) for weight in (light, 1 - light)]
    # Each channel against each channel of a neighbour. The less they differ, the more they are correlated.
    for shift in _NEIGHBOURS:
        found.append((noise[:, None] - noise.roll(shift, (2, 3))[:, :, None]).abs().mean((0, 3, 4)).flatten())
    return over_whole_batch(torch.cat(found))
