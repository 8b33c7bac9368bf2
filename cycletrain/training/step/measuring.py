"""Measures each loss term's gradient alone, to log it and to weigh the terms that have a `share`."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import cast

from torch import Tensor

from cycletrain.distributed.averaging import withholding_averages
from cycletrain.engine.control import UpdaterControl
from cycletrain.engine.fast.capture import Step
from cycletrain.engine.fast.state import Snapshot, attributes_restored
from cycletrain.engine.meter import PREFIX, GradientMeter
from cycletrain.engine.tally import Tally
from cycletrain.errors import first_line
from cycletrain.losses.whole_batch import batch_is_split
from cycletrain.patching import replaced
from cycletrain.recipes import Recipe
from cycletrain.recipes.base.terms import Shares
from cycletrain.training.step.recipe_step import RecipeStep

logger = logging.getLogger(__name__)


@contextmanager
def metering(recipe: Recipe, meter: GradientMeter) -> Iterator[GradientMeter]:
    with replaced(recipe, "term_hook", meter.see), replaced(recipe.updater, "meter", meter):
        yield meter


class TermGradients:
    def __init__(self, recipe: Recipe, plain: Step, every: int | None) -> None:
        self._recipe, self._plain, self._every = recipe, plain, every
        self._control = UpdaterControl(recipe.updater)
        self._period = math.lcm(
            *(term.every for each in recipe.network_setups.values() for term in each.terms)
        )

    def is_due(self, step: int) -> bool:
        """For the batch that follows `step` finished ones. It waits for one that has every lazy term."""
        if self._every is None or step % self._period:
            return False
        return step == 0 or (step + 1) % self._every < min(self._period, step + 1)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Measures the plain step that runs inside, on its own graph."""
        with self._metering() as meter:
            yield
        if meter.error is not None:
            self._give_up(meter.error)

    def rehearse(self) -> None:
        """Measure a plain step and undo it. A compiled step has no graph to measure, and rounds otherwise."""
        recipe, control = self._recipe, self._control
        buffers = Snapshot(recipe.buffers, on_host=False)
        try:
            with (
                self._metering() as meter,
                control.withholding_steps(control.abandon),
                replaced(recipe, "tally", Tally()),
            ):
                self._plain()
        finally:
            control.abandon()
            buffers.restore()
        if meter.error is not None:
            raise meter.error

    def attempt(self, rehearsal: Step) -> None:
        try:
            rehearsal()
        except Exception as error:  # If it is the step's own, the step is about to raise it too.
            self._give_up(error)

    def not_finite(self) -> list[str]:
        """Each network/term whose gradient on the last batch is not finite. No other rank takes part."""
        with suppress(Exception), withholding_averages(), batch_is_split(None):
            self.rehearse()
        found: dict[str, None] = {}
        for name, count in self._recipe.tally.take().items():
            owner, is_norm, term = name.removeprefix(PREFIX).partition("/norm/")
            if is_norm and count.finite < count.seen:
                found[term.replace(".", "/") if "." in term else f"{owner}/{term}"] = None
        return list(found)

    def _metering(self) -> AbstractContextManager[GradientMeter]:
        recipe = self._recipe
        return metering(recipe, GradientMeter(recipe.updater, self._control.parameters(), recipe.tally.add))

    def _give_up(self, error: Exception) -> None:
        self._every = None
        reason = first_line(error)
        logger.warning("The terms' gradients cannot be measured, so training goes on without: %s", reason)


# At first nothing is known of a term's size, and under a loss scale its gradient may overflow.
_PROBES = (1.0, 2.0**-8, 2.0**-16, 2.0**-24)


class Rebalancer:
    """It rehearses the step on every version, so the weights do not depend on which version a run takes."""

    def __init__(self, plain: RecipeStep, every: int) -> None:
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
        for probe in _PROBES if self._plain.control.scale_state() else _PROBES[:1]:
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
        parameters = {name: self._plain.control.parameters()[name] for name in self._shares}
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
