"""Keeping the colour that is hidden under transparent pixels out of the visible ones."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cycletrain.images.arrays import Pixels, split_alpha


def with_colour_spread(samples: Pixels, reach: int) -> Pixels:
    """Wholly transparent pixels within `reach` of visible ones take on their colour. Alpha stays."""
    alpha = split_alpha(samples)[1]
    if alpha is None or alpha.all() or not alpha.any():
        return samples
    spread: NDArray[Any] = np.pad(samples, [(1, 1), (1, 1), (0, 0)])
    colour, weights = spread[..., :-1], spread[..., -1].copy()
    hidden = np.pad(alpha[..., 0] == 0, 1)
    for _ in range(reach):
        known = weights > 0
        near = known[:-2] | known[1:-1] | known[2:]
        rows, columns = np.nonzero(hidden[1:-1, 1:-1] & (near[:, :-2] | near[:, 1:-1] | near[:, 2:]))
        if not len(rows):
            break
        total, weight = np.zeros((len(rows), colour.shape[2])), np.zeros((len(rows), 1))
        for down, across in product(range(3), repeat=2):
            share = weights[rows + down, columns + across, None].astype(np.float64)
            total, weight = total + share * colour[rows + down, columns + across], weight + share
        colour[rows + 1, columns + 1] = (total / weight).round()
        weights[rows + 1, columns + 1], hidden[rows + 1, columns + 1] = 1, False
    return spread[1:-1, 1:-1]
