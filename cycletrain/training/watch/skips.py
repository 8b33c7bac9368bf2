"""Stops a run whose steps keep being skipped, and says which loss term is the cause."""

import logging
from collections.abc import Callable, Mapping

from cycletrain.engine.tally import Count
from cycletrain.engine.updater import MIN_LOSS_SCALE
from cycletrain.errors import Refusal
from cycletrain.recipes import Recipe

logger = logging.getLogger(__name__)

# Above the 16 overflows that take a new fp16 loss scale from 65,536 down to 1.
PATIENCE = 25


class SkipWatch:
    """Judges each logging interval, so that it reads nothing from the device that logging does not."""

    def __init__(
        self, recipe: Recipe, broken_gradients: Callable[[], list[str]], step: int, steps: int
    ) -> None:
        self._recipe, self._broken_gradients, self._steps = recipe, broken_gradients, steps
        self._terms = {
            f"{name}/{term.name}": term for name, each in recipe.network_setups.items() for term in each.terms
        }
        self._step, self._skipped = step, int(recipe.skipped_steps)
        self._recently_skipped = 0
        self._warned: set[str] = set()

    def check(self, step: int, counts: Mapping[str, Count], loss_scale: float | None) -> None:
        total = int(self._recipe.skipped_steps)
        elapsed, skipped = step - self._step, total - self._skipped
        self._step, self._skipped = step, total
        self._recently_skipped = self._recently_skipped + skipped if 2 * skipped >= elapsed else 0
        broken = [name for name in self._terms if name in counts and counts[name].finite < counts[name].seen]

        # A short fp16 run may be spent on finding its loss scale. Any other that mostly skipped has failed.
        wasted = step == self._steps and 2 * total > step and (broken or loss_scale is None)
        collapsed = loss_scale is not None and loss_scale <= MIN_LOSS_SCALE
        if self._recently_skipped >= PATIENCE or wasted or collapsed:
            raise Refusal(
                f"Training stopped at step {step}, with {total} steps skipped: {self._cause(broken)} "
                "No skipped step changed the weights."
            )
        for name in broken:
            if name not in self._warned:
                self._warned.add(name)
                logger.warning("The loss term %s was not finite in some batch up to step %d.", name, step)

    def _cause(self, broken: list[str]) -> str:
        # Our own losses are finite for any images that a sound network gives.
        if any(type(self._terms[name].loss).__module__.startswith("cycletrain.") for name in broken):
            return (
                f"{_list_terms(broken)} not finite, because a network's output has blown up. "
                "Lower the learning rate, or if this is fp16, use precision=bf16 or fp32."
            )
        if broken:
            return f"{_list_terms(broken)} not finite. Mend that loss, or set its weight to 0."
        if steep := self._broken_gradients():
            return (
                f"{_list_terms(steep)} finite, but the gradient is not. "
                "Look for a square root, a fractional power or a logarithm at zero."
            )
        return "the loss terms are finite, but the gradients are not. Try precision=bf16 or fp32."


def _list_terms(names: list[str]) -> str:
    return f"the loss term {names[0]} is" if len(names) == 1 else f"the loss terms {', '.join(names)} are"
