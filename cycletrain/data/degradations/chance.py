"""The arguments that leave something to chance: ranges of numbers, and choices among names."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor

from cycletrain.errors import Refusal

Numbers = float | Sequence[float]
Names = str | Sequence[str] | Mapping[str, float]


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @classmethod
    def parse(cls, name: str, value: Numbers, least: float, most: float, whole: bool = False) -> "Range":
        """From `[low, high]`, or from one number, which fixes it."""
        ends = list(value) if isinstance(value, Sequence) else [value, value]
        if not (
            len(ends) == 2
            and all(_is_number(end) and not (whole and end % 1) for end in ends)
            and least <= ends[0] <= ends[1] <= most
        ):
            raise Refusal(
                f"{name} is {value!r}, but must be a {'whole ' * whole}number from {least:g} to {most:g}, "
                "or a range [low, high] of two."
            )
        return cls(*ends)

    def at(self, uniform: Tensor) -> Tensor:
        return self.low + uniform * (self.high - self.low)

    def whole_at(self, uniform: Tensor) -> Tensor:
        """Both ends are as likely as any whole number between them."""
        return self.low + (uniform * (self.high - self.low + 1)).floor()

    def split_at(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """A number from the part below 1, and one from the part above."""
        return Range(self.low, 1).at(uniform), Range(1, self.high).at(uniform)

    @property
    def holds_one(self) -> bool:
        return self.low <= 1 <= self.high


def parse_choice(name: str, value: Names, valid: Sequence[str]) -> dict[str, float]:
    """The share of each name that can be chosen, from a name, a list of equally likely ones, or weights."""
    weights: dict[str, float] = {}
    if isinstance(value, Mapping):
        weights = dict(value)
    elif isinstance(value, str):
        weights = {value: 1}
    elif isinstance(value, Sequence):
        weights = {str(option): value.count(option) for option in value}
    if not weights or not set(weights) <= set(valid):
        raise Refusal(f"{name} is {value!r}, but must name one or more of: {', '.join(valid)}.")
    if not all(_is_number(weight) and weight >= 0 for weight in weights.values()) or not any(
        weights.values()
    ):
        raise Refusal(f"{name} is {value!r}, but its weights must be numbers of at least 0, and not all 0.")
    # In the order of `valid`, so that the order in a config file does not change what is drawn.
    return {option: weights[option] / sum(weights.values()) for option in valid if weights.get(option)}


def choose(shares: Mapping[str, float], uniform: Tensor, options: Mapping[str, Tensor]) -> Tensor:
    """For each sample, the option that its number in `uniform` falls on."""
    first, *others = shares
    chosen = options[first]
    for name, start in zip(others, itertools.accumulate(shares.values()), strict=False):
        chosen = torch.where(uniform >= start, options[name], chosen)
    return chosen


def parse_probability(name: str, value: float) -> float:
    if not (_is_number(value) and 0 <= value <= 1):
        raise Refusal(f"{name} is {value!r}, but must be a number from 0 to 1.")
    return value


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
