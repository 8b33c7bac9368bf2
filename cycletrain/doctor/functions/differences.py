"""Checking a gradient against finite differences, along random directions.

That costs a few calls however large the input is, where a whole Jacobian costs one per element.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cycletrain.doctor.functions.probe import Probe

_DIRECTIONS = 2


class Mismatch(NamedTuple):
    claimed: float
    measured: float

    def __str__(self) -> str:
        return (
            f"{self.claimed:.6g} along a random direction, where finite differences give {self.measured:.6g}"
        )


def mismatch(
    probe: Probe, terms: Callable[[Tensor], Tensor], at: Tensor, gradient: Tensor
) -> Mismatch | None:
    """`gradient` should be that of `terms(at).sum()`. None also where differences cannot tell, at kinks."""
    if not at.numel():
        return None
    fine = probe.epsilon < 1e-10
    sizes = (1e-6, 1e-5, 1e-4, 1e-3) if fine else [probe.epsilon**0.4 * each for each in (0.5, 1.5, 5, 15)]
    # In proportion to each element, so that none leaves the domain of a root or a logarithm.
    # Zeros among other values stay put, because that is where functions have their kinks.
    reach = at.abs() if at.any() else torch.ones_like(at.abs())
    for _ in range(_DIRECTIONS):
        direction = probe.random_like(at) * reach
        products = products_of(gradient, direction)
        claimed, estimates = float(products.sum()), []
        for size in sizes:
            above, below = terms(at + size * direction), terms(at - size * direction)
            measured = float((above - below).sum()) / (2 * size)
            noise = 4 * probe.epsilon * float(above.norm()) / size
            if math.isfinite(measured):
                estimates.append((measured, noise))
        slack = (1e-6 if fine else math.sqrt(probe.epsilon) * 10) * float(products.norm())
        slack += 100 * probe.epsilon if not any(value for value, _ in estimates) else 0
        if len(estimates) < 2 or any(abs(claimed - value) <= slack + noise for value, noise in estimates):
            continue
        gap, measured = min((abs(one - two), one) for (one, _), (two, _) in itertools.pairwise(estimates))
        if not abs(claimed - measured) <= 20 * gap + slack:
            return Mismatch(claimed, measured)
    return None


def products_of(first: Tensor, second: Tensor) -> Tensor:
    """The real terms of an inner product, in float64."""
    wide = torch.complex128 if first.is_complex() else torch.float64
    return (first.cpu().to(wide).conj() * second.cpu().to(wide)).real.flatten()
