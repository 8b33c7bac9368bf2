"""The metric that a run is judged by, and which way is better."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

Direction: TypeAlias = Literal["min", "max"]

DEFAULT_MONITOR = "val/psnr"
OUR_SCORES = tuple(
    f"val/{of}{score}"
    for of in ("", "degenerator/", "round_trip/", "bicubic_", "linear_")
    for score in ("psnr", "ssim")
)
Perceptual: TypeAlias = Literal["lpips", "dists", "texture"]
PERCEPTUAL: tuple[str, ...] = get_args(Perceptual)
"""Scores that are computed only when asked for, and of which less is better."""
ON_VGG = ("lpips", "dists")
"""Those among them that need pretrained weights."""
DIRECTIONS: dict[str, Direction] = dict.fromkeys(OUR_SCORES, "max")
DIRECTIONS |= {f"val/{name}": "min" for name in PERCEPTUAL}


@dataclass(frozen=True)
class Monitor:
    name: str
    mode: Direction

    def loss(self, value: float | None) -> float:
        """Turn a score into a number of which lower is better. A missing score or NaN is the worst."""
        if value is None or math.isnan(value):
            return math.inf
        return -value if self.mode == "max" else value

    def beats(self, value: float | None, other: float | None) -> bool:
        return self.loss(value) < self.loss(other)


def summary_key(name: str) -> str:
    """Return the name in summary.json of a logged score."""
    return name.removeprefix("val/").replace("/", "_")
