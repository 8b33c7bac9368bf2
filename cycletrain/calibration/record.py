"""What is known of a camera, in plain values that a checkpoint or JSON can hold."""

from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from cycletrain.images.kernels import bicubic_kernel

REACH = 3
"""LR pixels that a calibrated kernel sees beyond its own, on each side."""
MOST_VARIATION = 0.2
USUAL_CONTRAST = 0.08
"""How much more contrast than its HR the LR of a real camera has, because the camera sharpens."""


def kernel_side(scale: int) -> int:
    return (2 * REACH + 1) * scale


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class PairFit(_Record):
    """LR = gain * (HR, moved by shift, then blurred) + offset. Levels are of grey, from 0 to 255."""

    name: str
    verdict: Literal["matches", "flat", "mismatch"]
    correlation: float | None = None
    """Between the detail of its LR and of its HR, where they agree best."""
    shift_x: float = 0
    """In HR pixels, to the right."""
    shift_y: float = 0
    """In HR pixels, down."""
    gain: float = 1
    offset: float = 0
    width: float = 1
    """Of its blur, over the kernel's."""
    residual: float | None = None
    """What is left, noise included (RMS)."""


class Noise(_Record):
    """Standard deviations in grey levels. The variance is linear in brightness."""

    sigma: float = 0
    """At the pictures' mean brightness."""
    black: float = 0
    white: float = 0


class Calibration(_Record):
    scale: int
    kernel: list[list[float]]
    """Weights on HR pixels, which sum to 1. It includes `shift_x` and `shift_y`."""
    spread: float
    """The standard deviation of the logarithm of the blur's width, from place to place."""
    misfit: float = 0
    """What no kernel explains at edges, as the error in that logarithm that would leave as much."""
    variation: float
    """How far the logarithm is varied each way in training."""
    noise: Noise
    jpeg: list[int] = []
    """The quality of each LR image, if most are compressed. 100 stands for one that is not."""
    weak: str | None = None
    """Why the kernel stays near bicubic, if it does."""
    pairs: list[PairFit] = []
    shift_x: float = 0
    """The part of their shifts on which the pairs agree, and which is therefore the camera's."""
    shift_y: float = 0
    symmetric: bool = False
    """Whether a pair that is flipped or turned could have come from the same camera."""
    agreement: float = 1
    """From 0 to 1: how well a few pairs agree with the estimate that needs none, and so are believed."""
    lens: list[float] | None = None
    """Without pairs: the shape that gives `kernel`."""
    lens_room: list[float] | None = None
    """How far training may move each of its numbers."""

    @property
    def irregularity(self) -> float:
        """From 0, for a camera that is exactly one kernel, to 1, for one like real cameras."""
        return min(self.variation / MOST_VARIATION, 1)

    @property
    def matching_pairs(self) -> list[PairFit]:
        return [pair for pair in self.pairs if pair.verdict == "matches"]

    @property
    def real_share(self) -> float:
        """Of a generator's patches. Real ones teach what no kernel does, but a few are soon memorised."""
        share = 0.05 + self.irregularity * min(0.7, 0.14 * len(self.matching_pairs) ** 0.5)
        return share * self.agreement**2

    @property
    def taps(self) -> Tensor:
        return torch.tensor(self.kernel, dtype=torch.float64)

    @property
    def bicubic(self) -> Tensor:
        return bicubic_kernel(self.scale, len(self.kernel))
