"""The simplest thing that learns from real pairs: one 9 x 9 filter on luma for each place in an HR block."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.evaluation.pairs import Pairs
from cycletrain.evaluation.protocol import Score, score
from cycletrain.images.arrays import ImagePair
from cycletrain.images.pixels import to_tensor

_SIDE = 9
_MOST_SIDE = 256
_RIDGE = 1e-6

Sums = tuple[Tensor, Tensor]


def sums_of(pair: ImagePair, scale: int) -> Sums:
    """The normal equations of its middle."""
    top, left = (max(side - _MOST_SIDE, 0) // 2 for side in pair.lr.shape[:2])
    lr, hr = (
        to_tensor(
            pixels[top * unit :, left * unit :][: _MOST_SIDE * unit, : _MOST_SIDE * unit],
            "luma",
            torch.float64,
        )
        for pixels, unit in ((pair.lr, 1), (pair.hr, scale))
    )
    inputs = F.pad(F.unfold(_padded(lr), _SIDE)[0], (0, 0, 0, 1), value=1)
    return inputs @ inputs.T, inputs @ F.pixel_unshuffle(hr, scale)[0].flatten(1).T


def linear_scores(pairs: Pairs, fitted_on: Sequence[Sums], scale: int) -> list[Score]:
    """With nothing to fit it on, each pair is scored by the filter of the others. One alone has no score."""
    own = [] if fitted_on else [sums_of(pair, scale) for pair in pairs]
    if not fitted_on and len(own) < 2:
        return []
    gram, moments = (torch.stack(each).sum(0) for each in zip(*(fitted_on or own), strict=True))
    scores = []
    for place, pair in enumerate(pairs.with_progress("Linear baseline")):
        left, right = (gram - own[place][0], moments - own[place][1]) if own else (gram, moments)
        weights = torch.linalg.solve(left + _RIDGE * torch.eye(len(left)), right).T.float()
        filters = weights[:, :-1].reshape(-1, 1, _SIDE, _SIDE)
        blocks = F.conv2d(_padded(to_tensor(pair.lr, "luma")), filters, weights[:, -1])
        scores.append(score(F.pixel_shuffle(blocks, scale), pair.hr, scale))
    return scores


def _padded(lr: Tensor) -> Tensor:
    return F.pad(lr, [_SIDE // 2] * 4, mode="replicate")
