"""Makes each step in the fastest way that has been shown to match the plain one."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cycletrain.data.patches import PatchSampler
from cycletrain.engine.capture import Step, capturable, put_rates_on_device
from cycletrain.engine.tracing import TracedStep
from cycletrain.engine.trial import (
    Declined,
    PythonState,
    Snapshot,
    Uncheckable,
    finite,
    flatten,
    require_agreement,
)
from cycletrain.recipes.base import Recipe

logger = logging.getLogger(__name__)

# Real steps before a capture. They make the optimisers' state, which a graph must find in place.
_STEPS_BEFORE_CAPTURE = 3
# No shorter run repays compiling, so none is even traced.
_FEWEST_STEPS_TO_COMPILE = 500
# Low enough that a trial in fp16 does not overflow, as a run's first steps may.
_TRIAL_LOSS_SCALE = 1024.0
# How often one variant's checks may be put off by an overflow before they are given up.
_MOST_WAITS = 5


@dataclass(frozen=True)
class FastPath:
    steps: int
    compile: Literal["auto", True, False]
    capture: Callable[[Step], Step] | None
    tolerance: float
    """The relative difference from the plain step that rounding can explain."""


class _Upgrade(NamedTuple):
    name: str
    make: Callable[[Step, Snapshot, int], Step]
    after_uses: int


@dataclass
class _Route:
    run: Step
    upgrades: list[_Upgrade]
    """Those that have yet to be tried."""
    uses: int = 0
    waits: int = 0


class Stepper:
    """Compiles a step where that repays, captures it on a GPU, and falls back with the reason."""

    def __init__(
        self,
        recipe: Recipe,
        sampler: PatchSampler,
        autocast: Callable[[], AbstractContextManager[object]],
        fast: FastPath | None,
    ) -> None:
        self._recipe, self._sampler, self._autocast, self._fast = recipe, sampler, autocast, fast
        self._routes: dict[Hashable, _Route] = {}
        self.compiled = self.captured = False

    def __call__(self, step: int) -> None:
        variant = self._recipe.declared_variant(step)
        route = self._routes.get(variant)
        if route is None:
            route = self._routes[variant] = _Route(self.plain, list(self._upgrades()))
        while route.upgrades and route.uses >= route.upgrades[0].after_uses:
            try:
                route.run = self._attempt(route, step, variant)
            except Uncheckable:
                route.waits += 1
                break
            del route.upgrades[0]
        route.uses += 1
        self._sampler.seek(step)
        route.run()

    def plain(self) -> None:
        """The recipe's own code, on the batch that the sampler stands at."""
        with self._autocast():
            self._recipe.training_step(self._sampler.current())

    def _upgrades(self) -> Iterator[_Upgrade]:
        if (fast := self._fast) is None:
            return
        if fast.steps >= _FEWEST_STEPS_TO_COMPILE if fast.compile == "auto" else fast.compile:
            yield _Upgrade("compiled", self._compile, 0)
        if fast.capture:
            yield _Upgrade("a CUDA graph", self._capture, _STEPS_BEFORE_CAPTURE)

    def _attempt(self, route: _Route, step: int, variant: Hashable) -> Step:
        """The next upgrade's step if it works, else the route's own. Either way the run is left as it was."""
        (what, make, _), slow = route.upgrades[0], route.run
        started, snapshot, python = time.perf_counter(), Snapshot(self._state), PythonState(self._recipe)
        try:
            if variant is None:
                raise Declined(
                    f"{type(self._recipe).__name__} declares no `variant` beside its training_step"
                )
            fast = make(slow, snapshot, step)
        except Exception as error:  # Compilers and drivers fail in any number of ways.
            python.restore()
            if isinstance(error, Uncheckable) and route.waits < _MOST_WAITS:
                raise
            logger.warning("The step is not %s, because %s.", what, _reason(error))
            return slow
        finally:
            self._recipe.updater.abandon()
            snapshot.restore()
            self._recipe.prepare(step)
        if fast is not slow:
            logger.info(
                "The step is %s, and matches the plain one (%.1f s).", what, time.perf_counter() - started
            )
        return fast

    def _compile(self, plain: Step, snapshot: Snapshot, step: int) -> Step:
        assert self._fast is not None
        recipe, updater = self._recipe, self._recipe.updater

        def plain_gradients() -> None:
            with updater.withholding_steps(lambda: None):
                plain()

        # The first pass makes whatever is made lazily, so that tracing finds it there.
        with self._trial(snapshot, step):
            plain_gradients()
        python = PythonState(recipe)
        with self._trial(snapshot, step):
            traced = TracedStep(plain, updater, self._state(optimizers=False))
        python.require_unchanged()
        if self._fast.compile == "auto" and not _repays(*traced.cost(), self._fast.steps, recipe.device):
            return plain

        def outcome(run: Step, at: int) -> dict[str, Tensor]:
            with self._trial(snapshot, at):
                run()
                found = {
                    f"the {name}'s gradient": flatten(grads)
                    for name, grads in updater.take_gradients().items()
                }
                return found | self._side_effects(snapshot)

        expected = {at: finite(outcome(plain_gradients, at)) for at in self._trial_steps(step)}
        logger.info("Compiling the step. compile=false would skip this.")
        traced.compile()
        for at, wanted in expected.items():
            found = outcome(lambda: updater.give_gradients(traced()), at)
            require_agreement(wanted, found, self._fast.tolerance)

        def compiled() -> None:
            updater.give_gradients(traced())
            updater.step()

        self.compiled = True
        return compiled

    def _capture(self, run: Step, snapshot: Snapshot, step: int) -> Step:
        assert self._fast is not None and self._fast.capture is not None
        recipe = self._recipe
        put_rates_on_device(recipe.owned_optimizers, recipe.device)

        def outcome(way: Step, at: int) -> dict[str, Tensor]:
            with self._trial(snapshot, at):
                way()
                found = self._side_effects(snapshot)
                found["the change of the loss scale"] = snapshot.change(recipe.updater.scale_state()[1:])
                for name, optimizer in recipe.owned_optimizers.items():
                    found[f"the {name}'s update"] = snapshot.change(recipe.get_submodule(name).parameters())
                    found[f"the {name}'s optimiser state"] = snapshot.change(_optimizer_state(optimizer))
                if recipe.average is not None:
                    found["the moving average"] = snapshot.change(recipe.average.parameters())
                return found

        python = PythonState(recipe)
        expected = [finite(outcome(run, at)) for at in self._trial_steps(step)]
        python.require_unchanged()
        with self._trial(snapshot, step), capturable(recipe.owned_optimizers):
            replay = self._fast.capture(run)
        for at, plain in zip(self._trial_steps(step), expected, strict=True):
            require_agreement(plain, outcome(replay, at), self._fast.tolerance)
        self.captured = True
        return replay

    def _trial_steps(self, step: int) -> tuple[int, int]:
        """Two batches, so that a graph that has frozen its input shows."""
        assert self._fast is not None
        return step, step - 1 if step else min(1, self._fast.steps - 1)

    @contextmanager
    def _trial(self, snapshot: Snapshot, step: int) -> Iterator[None]:
        recipe = self._recipe
        snapshot.restore()
        recipe.tally.take()
        for scale in recipe.updater.scale_state()[:1]:
            scale.clamp_(max=_TRIAL_LOSS_SCALE)
        recipe.prepare(step)
        self._sampler.seek(step)
        try:
            yield
        finally:
            recipe.updater.abandon()

    def _side_effects(self, snapshot: Snapshot) -> dict[str, Tensor]:
        logged = {
            f"train/{name}": torch.tensor(count.mean) for name, count in self._recipe.tally.take().items()
        }
        return logged | {"the change of the buffers": snapshot.change(self._recipe.buffers())}

    def _state(self, *, optimizers: bool = True) -> list[Tensor]:
        recipe = self._recipe
        tensors = [*recipe.parameters(), *recipe.buffers(), *recipe.tally.state_dict().values()]
        tensors += recipe.updater.scale_state()
        if optimizers:
            tensors += [
                value for each in recipe.owned_optimizers.values() for value in _optimizer_state(each)
            ]
        return tensors


def _optimizer_state(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [
        value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)
    ]


def _repays(operations: int, written: int, steps: int, device: torch.device) -> bool:
    """An estimate from sizes, not from a clock, so that the same command always takes the same path."""
    if device.type == "cuda":
        saved = operations * 1e-6 + written * 0.7e-12
    else:
        saved = operations * 5e-6 + written * 5e-11
    return steps * saved > 30 + 0.03 * operations


def _reason(error: Exception) -> str:
    if isinstance(error, Declined):
        return str(error)
    text = str(error).strip().partition("\n")[0]
    if "_local_scalar_dense" in text or "synchronizing CUDA operation" in text:
        return "it moves a value between the device and Python, as item() or `if tensor:` does"
    return f"of {type(error).__name__}: {text[:300].rstrip('.')}"
