"""The faster ways of making a step, each of which proves itself against the plain way before it is used."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from cycletrain.data.batches import Batches
from cycletrain.engine.capture import Step, capturable, put_rates_on_device
from cycletrain.engine.tracing import TracedStep
from cycletrain.engine.trial import PythonState, Snapshot, finite, flatten, require_agreement
from cycletrain.recipes.base import Recipe

logger = logging.getLogger(__name__)

# Low enough that a trial in fp16 does not overflow, as a run's first steps may.
_TRIAL_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class FastPath:
    steps: int
    compile: Literal["auto", True, False]
    capture: Callable[[Step], Step] | None
    tolerance: float
    """The relative difference from the plain step that rounding can explain."""


class Upgrades:
    """`compile` and `capture` return the faster step or raise. The caller then restores `snapshot`."""

    def __init__(self, recipe: Recipe, batches: Batches, fast: FastPath) -> None:
        self._recipe, self._batches, self._fast = recipe, batches, fast

    def compile(self, plain: Step, snapshot: Snapshot, step: int) -> Step:
        """Returns `plain` itself if the run is too short to repay compiling."""
        recipe, updater = self._recipe, self._recipe.updater

        def outcome(run: Step, at: int) -> dict[str, Tensor]:
            found: dict[str, Tensor] = {}

            def note_update() -> None:
                for owner, grads in updater.take_gradients().items():
                    name = f"the {owner}'s gradient"
                    found[name] = flatten([found.get(name), *grads])

            with self._trial(snapshot, at), updater.withholding_steps(note_update):
                run()
                return found | self._side_effects(snapshot)

        # The first pass makes whatever is made lazily, so that tracing finds it there.
        outcome(plain, step)
        python = PythonState(recipe)
        with self._trial(snapshot, step):
            traced = TracedStep(plain, updater, self.state(optimizers=False))
        python.require_unchanged()
        if self._fast.compile == "auto" and not _repays(*traced.cost(), self._uses(step), recipe.device):
            return plain

        expected = {at: finite(outcome(plain, at)) for at in self._trial_steps(step)}
        logger.info("Compiling the step. compile=false would skip this.")
        traced.compile()
        for at, wanted in expected.items():
            require_agreement(wanted, outcome(traced, at), self._fast.tolerance)
        return traced

    def capture(self, run: Step, snapshot: Snapshot, step: int) -> Step:
        assert self._fast.capture is not None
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
        return replay

    def _uses(self, step: int) -> int:
        """About how many of the run's steps are of this one's variant."""
        variants = list(map(self._recipe.declared_variant, range(min(self._fast.steps, 10_000))))
        return self._fast.steps * variants.count(self._recipe.declared_variant(step)) // len(variants)

    def _trial_steps(self, step: int) -> tuple[int, int]:
        """Two batches, so that a graph that has frozen its input shows."""
        return step, step - 1 if step else min(1, self._fast.steps - 1)

    @contextmanager
    def _trial(self, snapshot: Snapshot, step: int) -> Iterator[None]:
        recipe = self._recipe
        snapshot.restore()
        recipe.tally.take()
        for scale in recipe.updater.scale_state()[:1]:
            scale.clamp_(max=_TRIAL_LOSS_SCALE)
        recipe.prepare(step)
        self._batches.seek(step)
        try:
            yield
        finally:
            recipe.updater.abandon()

    def _side_effects(self, snapshot: Snapshot) -> dict[str, Tensor]:
        logged = {
            f"train/{name}": torch.tensor(count.mean) for name, count in self._recipe.tally.take().items()
        }
        return logged | {"the change of the buffers": snapshot.change(self._recipe.buffers())}

    def state(self, *, optimizers: bool = True) -> list[Tensor]:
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
