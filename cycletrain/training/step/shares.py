"""Measuring the terms' gradients before a step, so that their `Shares` can set the weights."""

import logging
import math
from typing import cast

from torch import Tensor

from cycletrain.engine.fast.undo import Snapshot, attributes_restored
from cycletrain.engine.meter import PREFIX, GradientMeter
from cycletrain.engine.tally import Tally
from cycletrain.patching import replaced
from cycletrain.recipes.base.shares import Shares
from cycletrain.training.step.gradients import metering
from cycletrain.training.step.plain import PlainStep

logger = logging.getLogger(__name__)

# At first nothing is known of a term's size, and under a loss scale its gradient may overflow.
_PROBES = (1.0, 2.0**-8, 2.0**-16, 2.0**-24)


class Rebalancer:
    """It rehearses the step on every route, so the weights do not depend on which route a run takes."""

    def __init__(self, plain: PlainStep, every: int) -> None:
        self._plain, self._recipe = plain, plain.recipe
        self._shares = cast(dict[str, Shares], dict(plain.recipe._term_shares))
        setups = self._recipe.network_setups
        self._period = math.lcm(*(term.every for name in self._shares for term in setups[name].terms))
        self._every = math.ceil(every / self._period) * self._period

    def is_due(self, step: int) -> bool:
        """Also at the first powers of two, because gradients change fastest in the first steps."""
        early = step < self._every and step.bit_count() == 1
        return bool(self._shares) and (step % self._every == 0 or early)

    def start(self) -> None:
        """Before the first step. It alone waits for the device."""
        for probe in _PROBES if self._plain.managed.scale_state() else _PROBES[:1]:
            self._measure(probe)
            self._recipe.reseed(0)
            unmeasured = [
                f"{network}/{name}" for network, each in self._shares.items() for name in each.unmeasured()
            ]
            if not unmeasured:
                break
        else:
            logger.warning(
                "On the first batch, these terms gave their own network no finite gradient: %s. "
                "Until they do, they have no share of it.",
                ", ".join(unmeasured),
            )
        self._log()

    def rehearse(self) -> None:
        """Run the step's forward passes, and one backward for each term. Only the weights change."""
        self._measure(1.0)
        self._log()

    def _measure(self, probe: float) -> None:
        recipe, norms = self._recipe, dict[str, Tensor]()
        parameters = {name: self._plain.managed.parameters()[name] for name in self._shares}
        meter = GradientMeter(recipe.updater, parameters, norms.update, alone=True)
        buffers = Snapshot(recipe.buffers, on_host=False)
        try:
            factors = {network: shares.probe(probe) for network, shares in self._shares.items()}
            with (
                attributes_restored(recipe.modules()),
                replaced(recipe, "tally", Tally()),
                metering(recipe, meter),
            ):
                self._plain()
        finally:
            buffers.restore()
        if meter.error is not None:
            meter.error.add_note("To hold a share, each of the network's terms is differentiated on its own.")
            raise meter.error
        for network, shares in self._shares.items():
            prefix = f"{PREFIX}{network}/norm/"
            shares.update({key.removeprefix(prefix): norm for key, norm in norms.items()}, factors[network])

    def _log(self) -> None:
        for network, shares in self._shares.items():
            names = [term.name for term in self._recipe.network_setups[network].terms if term.share]
            self._recipe.tally.add({f"{network}/weight/{name}": shares(name) for name in names})
