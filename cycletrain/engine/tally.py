"""Running means that stay on the device until someone asks."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Count(NamedTuple):
    total: float
    """The sum of the finite values."""
    finite: int
    seen: int

    @property
    def mean(self) -> float:
        """Of the finite values, so that one overflow does not blank an interval's curve."""
        return self.total / self.finite if self.finite else math.nan


class Tally:
    def __init__(self) -> None:
        # Values that arrive together share one tensor, with a row for each field of Count.
        self._sums: dict[tuple[str, ...], Tensor] = {}

    def add(self, values: Mapping[str, Tensor]) -> None:
        stacked = torch.stack([value.detach().reshape(()).float() for value in values.values()])
        rows = torch.stack([stacked.nan_to_num(0, 0, 0), stacked.isfinite(), torch.ones_like(stacked)])
        names = tuple(values)
        if names in self._sums:
            self._sums[names] += rows
        else:
            self._sums[names] = rows

    def absorb(self, counts: Mapping[str, Count], device: torch.device) -> None:
        """Add what another tally has given up."""
        if counts:
            rows, names = (
                torch.tensor(list(counts.values()), dtype=torch.float32, device=device).T,
                tuple(counts),
            )
            self._sums.setdefault(names, torch.zeros_like(rows)).add_(rows)

    def take(self) -> dict[str, Count]:
        """Fetch what was added since the last call, and start again from zero."""
        counts: dict[str, Count] = {}
        for names, sums in self._sums.items():
            for name, (total, finite, seen) in zip(names, sums.T.tolist(), strict=True):
                if seen:
                    old = counts.get(name, Count(0.0, 0, 0))
                    counts[name] = Count(old.total + total, old.finite + int(finite), old.seen + int(seen))
            sums.zero_()
        return counts

    def state_dict(self) -> dict[tuple[str, ...], Tensor]:
        return dict(self._sums)

    def load_state_dict(self, state: Mapping[tuple[str, ...], Tensor]) -> None:
        self._sums = dict(state)

    def to(self, device: torch.device) -> None:
        self._sums = {names: sums.to(device) for names, sums in self._sums.items()}
