"""The change of colour and contrast between two unrelated sets of images, read from their histograms.

A GAN finds such a change slowly, and CycleGAN's identity loss resists it. With few images it also finds one
that is not there, because their scenes happen to be brighter or greener.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal

_SEGMENTS = 32
_SAMPLES_PER_IMAGE = 4096
_THUMBNAIL = 16
# In standard errors. Up to the first, a difference between the sets is put down to their scenes.
_BY_CHANCE, _BEYOND_DOUBT = 3.0, 4.0

Tones = tuple[Tensor, Tensor]
"""Of one image: C x N of its values, and a few numbers that sum them up."""


class ToneCurves(nn.Module):
    """A curve for each channel that gives LR the tones of HR, and one that goes back.

    A run fits them to its data before the first step. They stay straight if `match` is false, or if it is
    "auto" and the two sets differ no more than their images do among themselves.
    """

    curves: Tensor
    """Towards HR and towards LR, by channel, at evenly spaced values from 0 to 1."""

    def __init__(self, match: bool | Literal["auto"] = "auto") -> None:
        super().__init__()
        if match != "auto" and not isinstance(match, bool):
            raise Refusal(f"match_tones is {match!r}, but must be auto, true or false.")
        self.match, self.amount = match, 0.0
        self.register_buffer("curves", torch.zeros(0), persistent=False)

    def fit(self, lr: Sequence[Tones], hr: Sequence[Tones]) -> None:
        """Match the two sets' quantiles. Each item is `tones_of` one image."""
        self.amount = _certainty(lr, hr) if self.match == "auto" else float(self.match)
        knots = np.linspace(0, 1, _SEGMENTS + 1)
        ours, theirs = (
            np.quantile(torch.cat([values for values, _ in side], 1).numpy(), knots, axis=1).T
            for side in (lr, hr)
        )
        matched = [
            [np.interp(knots, given, wanted) for given, wanted in zip(source, target, strict=True)]
            for source, target in ((ours, theirs), (theirs, ours))
        ]
        self.curves = torch.from_numpy(knots + self.amount * (np.array(matched) - knots)).to(self.curves)

    def as_hr(self, lr: Tensor) -> Tensor:
        return self._apply_curves(0, lr)

    def as_lr(self, hr: Tensor) -> Tensor:
        return self._apply_curves(1, hr)

    def _apply_curves(self, direction: int, images: Tensor) -> Tensor:
        if not self.amount:
            return images
        places = images.clamp(0, 1) * _SEGMENTS
        below = places.floor().clamp(max=_SEGMENTS - 1)
        channels = torch.arange(images.shape[1], device=images.device)[:, None, None]
        curves, index = self.curves[direction], below.long()
        return torch.lerp(curves[channels, index], curves[channels, index + 1], places - below)


def tones_of(image: Tensor) -> Tones:
    """All that is needed of a 1 x C x H x W image, so that its pixels can be let go."""
    values = image[0].flatten(1)
    chosen = torch.randint(values.shape[1], (_SAMPLES_PER_IMAGE,), generator=torch.Generator().manual_seed(0))
    # Of a thumbnail, on which noise and blur have no effect.
    colours = F.adaptive_avg_pool2d(image[0], _THUMBNAIL).flatten(1)
    grey = colours.mean(0)
    contrasts = (torch.stack([grey.std(), (colours - grey).std()]) + 1 / 255).log()
    return values[:, chosen], torch.cat([grey.mean()[None], (colours - grey).mean(1), contrasts])


def _certainty(lr: Sequence[Tones], hr: Sequence[Tones]) -> float:
    """From 0 to 1, by the largest of Welch's t statistics: of brightness, cast, contrast and saturation."""
    sides = [torch.stack([summary for _, summary in side]) for side in (lr, hr)]
    variance = sum(side.var(0, correction=int(len(side) > 1)) / len(side) for side in sides)
    distance = ((sides[0].mean(0) - sides[1].mean(0)).abs() / (variance + 1e-8) ** 0.5).max()
    return float(((distance - _BY_CHANCE) / (_BEYOND_DOUBT - _BY_CHANCE)).clamp(0, 1))
