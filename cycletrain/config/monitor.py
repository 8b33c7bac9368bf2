"""The metric that a run is judged by, and which way is better."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

Direction: TypeAlias = Literal["min", "max"]

DEFAULT_MONITOR = "val/psnr"
OUR_SCORES = tuple(
    f"val/{of}{score}"
    for of in ("", "degenerator/", "round_trip/", "bicubic_", "linear_")
    for score in ("psnr", "ssim")
) + tuple(f"val/{of}rgb_{score}" for of in ("", "bicubic_") for score in ("psnr", "ssim"))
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


def set_of(name: str, sets: Iterable[str]) -> str | None:
    """Return which of the `data.val_sets` a logged score is of, if any."""
    return next((set_name for set_name in sets if name.startswith(f"val/{set_name}/")), None)


def prefix_of(name: str, sets: Iterable[str]) -> str:
    """Return the start of the names of all scores that are taken on the same images as this one."""
    set_name = set_of(name, sets)
    return "val/" if set_name is None else f"val/{set_name}/"


def in_set(name: str, set_name: str) -> str:
    """Return the name that a score of the main validation images has in one of the `data.val_sets`."""
    return f"val/{set_name}/{name.removeprefix('val/')}"


def baseline_of(name: str) -> str:
    """Return the name of bicubic's score of the same kind, on the same images."""
    images, _, score = name.rpartition("/")
    return f"{images}/bicubic_{score}"


def directions(sets: Iterable[str]) -> dict[str, Direction]:
    """Return which way is better for each of our scores, in a run with these `data.val_sets`."""
    of_a_set = {name: way for name, way in DIRECTIONS.items() if not re.match("val/(linear_|.*/)", name)}
    return DIRECTIONS | {in_set(name, set_name): way for set_name in sets for name, way in of_a_set.items()}


def summary_key(name: str) -> str:
    """Return the name in summary.json of a logged score."""
    return name.removeprefix("val/").replace("/", "_")
