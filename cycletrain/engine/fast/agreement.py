"""Whether a fast step agrees with the plain one, by the measure of the plain one's own rounding."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from cycletrain.engine.fast.declining import Declined, Uncheckable

# Two steps that round independently are 1.4 times as far from each other as from fp32.
_FACTOR = 2.0
# For fp32 itself, whose sums depend on their order.
_LEAST = 1e-3
_MOST = 0.5
# In fewer dimensions, rounding points along a loss term by chance.
_FEWEST_VALUES = 64


class Reading(NamedTuple):
    values: Tensor
    grain: float = 1e-7
    """A difference that is nothing, however small the values are."""


Outcome: TypeAlias = dict[str, Reading]
"""What a step did, by the names that a message gives the parts."""


def flatten(tensors: Iterable[Tensor | None]) -> Tensor:
    present = (tensor.detach().cpu().float().flatten() for tensor in tensors if tensor is not None)
    return torch.cat([torch.zeros(0), *present])


def finite(outcome: Outcome) -> Outcome:
    for name, reading in outcome.items():
        if not reading.values.isfinite().all():
            raise Uncheckable(
                f"it cannot be checked: {name} is not finite", "Find what overflows, or try precision=fp32."
            )
    return outcome


def distances(rounded: Outcome, exact: Outcome) -> dict[str, float]:
    """Relative to the exact values."""
    return {
        name: _norm(rounded[name].values - reading.values) / (_norm(reading.values) + reading.grain)
        for name, reading in exact.items()
    }


def require_agreement(plain: Outcome, fast: Outcome, rounding: Mapping[str, float]) -> None:
    """`rounding` has the plain step's `distances` from fp32."""
    remedy = (
        "Look for code that does something else when it is traced or captured. fast=false skips the attempt."
    )
    for name in dict.fromkeys([*plain, *fast]):
        if name not in plain or name not in fast or plain[name].values.shape != fast[name].values.shape:
            raise Declined(f"it and the plain step do not both give {name}", remedy)
        values, grain = plain[name]
        allowed = min(_LEAST + _FACTOR * rounding.get(name, 0.0), _MOST)
        error, size = _norm(fast[name].values - values), _norm(values)
        if not error <= allowed * size + grain:
            raise Declined(
                f"it differs from the plain step by {error / (size + grain):.1%} in {name}, "
                f"where rounding explains {allowed:.1%}",
                remedy,
            )


def residues(plain: Outcome, fast: Outcome) -> dict[str, Tensor]:
    """The differences that are large enough for a lost loss term to hide in."""
    found = {name: fast[name].values - reading.values for name, reading in plain.items()}
    return {
        name: error
        for name, error in found.items()
        if len(error) >= _FEWEST_VALUES
        and _norm(error) > 0.1 * _LEAST * _norm(plain[name].values) + plain[name].grain
    }


def explained(errors: Mapping[str, Tensor], plain: Outcome, altered: Outcome) -> set[str]:
    """Which of the `residues` are, for the most part, the way from `plain` to `altered`."""
    return {
        name
        for name, error in errors.items()
        if _norm(error - (altered[name].values - plain[name].values)) < 0.6 * _norm(error)
    }


def _norm(values: Tensor) -> float:
    return float(values.double().norm())
