"""Makes each step in the fastest way that has been shown to match the plain one."""

import logging
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from cycletrain.data.batches import Batches
from cycletrain.engine.capture import Step
from cycletrain.engine.trial import Declined, PythonState, Snapshot, Uncheckable
from cycletrain.errors import first_line
from cycletrain.recipes.base import Recipe
from cycletrain.recipes.measuring import Measuring
from cycletrain.recipes.upgrades import FastPath, Upgrades

logger = logging.getLogger(__name__)

_COMPILED, _CAPTURED = "compiled", "a CUDA graph"
# Real steps before a capture. They make the optimisers' state, which a graph must find in place.
_STEPS_BEFORE_CAPTURE = 3
# No shorter run repays compiling, so none is even traced.
_FEWEST_STEPS_TO_COMPILE = 500
# How often one variant's checks may be put off by an overflow before they are given up.
_MOST_WAITS = 5


class _Upgrade(NamedTuple):
    name: str
    make: Callable[[Upgrades, Step, Snapshot, int], Step]
    after_uses: int


@dataclass
class _Route:
    subject: str
    run: Step
    upgrades: list[_Upgrade]
    """Those that have yet to be tried."""
    made: tuple[str, ...] = ()
    uses: int = 0
    waits: int = 0


class Stepper:
    """Compiles a step where that repays, captures it on a GPU, and falls back with the reason."""

    def __init__(
        self,
        recipe: Recipe,
        batches: Batches,
        autocast: Callable[[], AbstractContextManager[object]],
        fast: FastPath | None,
        gradients_every: int | None = None,
    ) -> None:
        self._recipe, self._batches, self._autocast = recipe, batches, autocast
        self._upgrades = Upgrades(recipe, batches, fast) if fast else None
        self._wanted: list[_Upgrade] = []
        if fast and (fast.steps >= _FEWEST_STEPS_TO_COMPILE if fast.compile == "auto" else fast.compile):
            self._wanted.append(_Upgrade(_COMPILED, Upgrades.compile, 0))
        if fast and fast.capture:
            self._wanted.append(_Upgrade(_CAPTURED, Upgrades.capture, _STEPS_BEFORE_CAPTURE))
        self._routes: dict[Hashable, _Route] = {}
        self._rehearsals: dict[Hashable, _Route] = {}
        self.measuring = Measuring(recipe, self.plain, gradients_every)

    @property
    def compiled(self) -> bool:
        return any(_COMPILED in route.made for route in self._routes.values())

    @property
    def captured(self) -> bool:
        return any(_CAPTURED in route.made for route in self._routes.values())

    def __call__(self, step: int) -> None:
        variant = self._recipe.declared_variant(step)
        if variant not in self._routes:
            self._routes[variant] = _Route("The step", self.plain, list(self._wanted))
        route = self._routes[variant]
        run = self._advance(route, step, variant)
        if self.measuring.is_due(step):
            if not route.made:
                run = self.measuring.step
            else:
                self._rehearsal(route, step, variant)()
                self._recipe.prepare(step)
        run()

    def plain(self) -> None:
        """The recipe's own code, on the batch that the samplers stand at."""
        with self._autocast():
            self._recipe.training_step(self._batches.current())

    def _rehearsal(self, route: _Route, step: int, variant: Hashable) -> Step:
        """Beside a captured step, an eager one takes as long as dozens, so it is captured as well."""
        if _CAPTURED not in route.made:
            return self.measuring.rehearse
        capture = [_Upgrade(_CAPTURED, Upgrades.capture, 0)]
        new = _Route("The measuring of gradients", self.measuring.rehearse, capture)
        return self._advance(self._rehearsals.setdefault(variant, new), step, variant)

    def _advance(self, route: _Route, step: int, variant: Hashable) -> Step:
        """Try the upgrades that are due, and stand at the step's batch."""
        while route.upgrades and route.uses >= route.upgrades[0].after_uses:
            try:
                self._attempt(route, step, variant)
            except Uncheckable:
                route.waits += 1
                break
            del route.upgrades[0]
        route.uses += 1
        self._batches.seek(step)
        return route.run

    def _attempt(self, route: _Route, step: int, variant: Hashable) -> None:
        """Take the next upgrade if it works. Either way the run is left as it was."""
        assert self._upgrades is not None
        what, make, _ = route.upgrades[0]
        started = time.perf_counter()
        snapshot, python = Snapshot(self._upgrades.state), PythonState(self._recipe)
        try:
            if variant is None:
                raise Declined(
                    f"{type(self._recipe).__name__} declares no `variant` beside its training_step"
                )
            fast = make(self._upgrades, route.run, snapshot, step)
        except Exception as error:  # Compilers and drivers fail in any number of ways.
            python.restore()
            if isinstance(error, Uncheckable) and route.waits < _MOST_WAITS:
                raise
            logger.warning("%s is not %s, because %s.", route.subject, what, _reason(error))
            return
        finally:
            self._recipe.updater.abandon()
            snapshot.restore()
            self._recipe.prepare(step)
        if fast is not route.run:
            route.run, route.made = fast, (*route.made, what)
            seconds = time.perf_counter() - started
            logger.info("%s is %s, and matches the plain one (%.1f s).", route.subject, what, seconds)


def _reason(error: Exception) -> str:
    if isinstance(error, Declined):
        return str(error)
    text = first_line(error)
    if "_local_scalar_dense" in text or "synchronizing CUDA operation" in text:
        return "it moves a value between the device and Python, as item() or `if tensor:` does"
    return f"of {type(error).__name__}: {text[:300]}"
