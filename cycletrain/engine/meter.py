"""What each loss term does to each network that it trains."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import torch
from torch import Tensor

from cycletrain.distributed.averaging import average_
from cycletrain.engine.updater import Updater

PREFIX = "gradients/"


class GradientMeter:
    """Differentiates each term of a loss alone, before the loss's own backward, and changes nothing.

    It reads no value back. If it fails, it keeps the error for the caller and lets the step go on.
    """

    def __init__(
        self,
        updater: Updater,
        parameters: Mapping[str, Sequence[Tensor]],
        log: Callable[[Mapping[str, Tensor]], None],
        *,
        alone: bool = False,
    ) -> None:
        """If `alone`, no backward follows, and it measures only what the given networks' own terms do."""
        self._updater, self._parameters, self._log, self.alone = updater, parameters, log, alone
        self._terms: list[tuple[str, str, Tensor]] = []
        self._sums: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.error: Exception | None = None

    def see(self, network: str, term: str, value: Tensor) -> None:
        if value.requires_grad and (network in self._parameters or not self.alone):
            self._terms.append((network, term, value))

    def measure(self, loss: Tensor, owners: Sequence[str], retain_graph: bool) -> None:
        if self.error is None and self._terms and isinstance(loss, Tensor) and loss.requires_grad:
            try:
                self._measure(loss, owners, retain_graph)
            except Exception as error:  # A user's own backward may not bear being run twice.
                self.error = error.with_traceback(None)  # Its frames hold the step's tensors.

    def report(self) -> None:
        """Log the norms and cosines of what has been measured since the last update."""
        for owner, grads in self._sums.items():
            norms = {term: average_(grad).norm() for term, grad in grads.items()}
            values = {f"{PREFIX}{owner}/norm/{term}": norm for term, norm in norms.items()}
            for first, second in combinations(grads, 2):
                product = (grads[first] * grads[second]).sum()
                values[f"{PREFIX}{owner}/cosine/{first}/{second}"] = product / (norms[first] * norms[second])
            if values and self.error is None:
                self._log(values)
        self._sums.clear()
        self._terms.clear()

    def _measure(self, loss: Tensor, owners: Sequence[str], retain_graph: bool) -> None:
        # The loss's slope in a term is None for a term of some other loss.
        values = [value for _, _, value in self._terms]
        slopes = torch.autograd.grad(loss, values, retain_graph=True, allow_unused=True)
        due = [
            (owner, term if network == owner else f"{network}.{term}", value * slope)
            for (network, term, value), slope in zip(self._terms, slopes, strict=True)
            for owner in (owners if slope is not None else ())
            if network == owner or not self.alone
        ]
        for place, (owner, name, value) in enumerate(due, 1):
            # Alone, it must free the graph itself, or micro-batches would save no memory.
            retained = retain_graph or not self.alone or place < len(due)
            try:
                grads = self._updater.gradients(value, owner, retain_graph=retained)
            except ValueError:  # This term does not reach this owner.
                continue
            pieces = zip(self._parameters[owner], grads, strict=True)
            flat = torch.cat([_flat(torch.zeros_like(p) if grad is None else grad) for p, grad in pieces])
            sums = self._sums[owner]
            sums[name] = sums[name] + flat if name in sums else flat
        if self.alone:
            paired = zip(self._terms, slopes, strict=True)
            self._terms = [term for term, slope in paired if slope is None or term[0] not in owners]


def _flat(grad: Tensor) -> Tensor:
    return grad.detach().to_dense().flatten().double()
