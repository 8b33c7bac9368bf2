"""The two sides of a GAN's objective, and the penalties on a critic's slope."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.losses.whole_batch import over_whole_batch

_Cost = Callable[[Tensor], Tensor]

# For each kind, what a score costs if it should have been high, and if it should have been low.
_COSTS: dict[str, tuple[_Cost, _Cost]] = {
    "non_saturating": (lambda score: F.softplus(-score), F.softplus),
    "hinge": (lambda score: F.relu(1 - score), lambda score: F.relu(1 + score)),
    "least_squares": (lambda score: (score - 1).square(), torch.square),
    "wasserstein": (torch.neg, torch.positive),
}


class _Objective(nn.Module):
    def __init__(self, kind: str = "non_saturating", relativistic: bool = False) -> None:
        super().__init__()
        if not isinstance(kind, str) or kind not in _COSTS:
            raise Refusal(f"kind is {kind!r}, but must be one of {', '.join(_COSTS)}.")
        if not isinstance(relativistic, bool):
            raise Refusal(f"relativistic is {relativistic!r}, but must be true or false.")
        self.kind, self.relativistic = kind, relativistic

    def _cost(self, high: Tensor, low: Tensor) -> Tensor:
        high, low = _wide(high), _wide(low)
        if self.relativistic:  # Each side against the other's average (Jolicoeur-Martineau 2019).
            high, low = high - over_whole_batch(low.mean()), low - over_whole_batch(high.mean())
        if_high, if_low = _COSTS[self.kind]
        return if_high(high).mean() + if_low(low).mean()


class CriticLoss(_Objective):
    """Low when real images score high and fakes low."""

    def forward(self, fake: Tensor, real: Tensor) -> Tensor:
        return self._cost(high=real, low=fake)


class FoolingLoss(_Objective):
    """Low when fakes score high. Only the relativistic form reads the real images' scores."""

    def forward(self, fake: Tensor, real: Tensor | None = None) -> Tensor:
        if not self.relativistic:
            # The hinge's margin is for the critic alone (Lim and Ye 2017).
            return _COSTS["wasserstein" if self.kind == "hinge" else self.kind][0](_wide(fake)).mean()
        if real is None:
            raise Refusal("A relativistic loss needs the scores of real images too.")
        return self._cost(high=fake, low=real)


class R1(nn.Module):
    """Half the squared norm of each image's slope (Mescheder et al. 2018), so that its weight is gamma."""

    def forward(self, slope: Tensor) -> Tensor:
        return _wide(slope).square().flatten(1).sum(1).mean() / 2


class GradientPenalty(nn.Module):
    """The squared distance of each image's slope from a norm of 1 (WGAN-GP, Gulrajani et al. 2017)."""

    def forward(self, slope: Tensor) -> Tensor:
        return (_wide(slope).flatten(1).norm(dim=1) - 1).square().mean()


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
