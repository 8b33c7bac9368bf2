"""Weights that hold a network's loss terms at given shares of its gradient."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from cycletrain.recipes.base.terms import Term

# How far a new measurement moves a term's norm, in logarithms. One batch's norms are noisy, but a
# young critic's grow a hundredfold, and a slower rate lags behind them.
_RATE = 0.5


class Shares(nn.Module):
    """A term's share is its gradient's norm over the sum of all the terms' norms.

    Terms that have a weight keep it, and together fill what the shares leave. If there are none, the norms
    add up to 1. All of it is arithmetic on buffers, so a compiled or captured step sees each change.
    """

    norms: Tensor
    """Of each term's gradient at a factor of 1, smoothed. 0 until it has been measured."""
    factors: Tensor
    """What each term is multiplied by. A share counts for nothing until its term has been measured."""
    asked: Tensor

    def __init__(self, terms: Sequence[Term]) -> None:
        super().__init__()
        self._every = {term.name: term.every for term in terms}
        self.names = list(self._every)
        self.register_buffer("asked", torch.tensor([term.share or 0.0 for term in terms]), persistent=False)
        self.register_buffer("norms", torch.zeros(len(terms)))
        self.register_buffer("factors", (self.asked == 0).float())

    def forward(self, term: str) -> Tensor:
        return self.factors[self.names.index(term)]

    def unmeasured(self) -> list[str]:
        return [name for name, norm in zip(self.names, self.norms.tolist(), strict=True) if not norm]

    def probe(self, factor: float) -> Tensor:
        """Give the unmeasured terms this factor, for a rehearsal. It returns the factors of all."""
        return self.factors.copy_(torch.where(self.norms > 0, self.factors, factor)).clone()

    def update(self, found: Mapping[str, Tensor], factors: Tensor) -> None:
        """`found` has the norms at those `factors`. One that is missing, 0 or not finite is passed over."""
        absent = self.norms.new_zeros(())
        # A lazy term counts `every` times when it is due, and its share is of the mean step.
        seen = [found.get(name, absent).double() / every for name, every in self._every.items()]
        new, old = (torch.stack(seen) / factors).to(self.norms.dtype), self.norms
        smoothed = torch.where(old > 0, old ** (1 - _RATE) * new**_RATE, new)
        self.norms.copy_(torch.where(new.isfinite() & (new > 0), smoothed, old))

        weighted = self.asked == 0
        rest = (self.norms * weighted).sum()
        total = torch.where(rest > 0, rest / (1 - self.asked.sum()), 1)
        shared = torch.where(self.norms > 0, self.asked * total / self.norms, 0)
        self.factors.copy_(torch.where(weighted, 1, shared))
