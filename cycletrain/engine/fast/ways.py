"""The faster ways of making a step, each of which proves itself against the plain way, or raises."""

import logging

import torch

from cycletrain.engine.fast.capture import CudaGraphs, Recording, Step
from cycletrain.engine.fast.check import Check
from cycletrain.engine.fast.declining import Declined, Uncheckable, changes_itself
from cycletrain.engine.fast.guard import Condition, Guard, StepNumber
from cycletrain.engine.fast.rates import optimizer_slots, require_fused
from cycletrain.engine.fast.tracing import TracedStep
from cycletrain.engine.fast.trials import Trials
from cycletrain.engine.fast.watcher import Watcher

logger = logging.getLogger(__name__)


def guard_step(trials: Trials) -> Guard:
    """Watch the step in a trial, and return the guard of all that it reads."""
    first, conditions = _watch(trials)
    watcher, changes = first, first.changes
    if changes:  # It may only have filled a cache, and then a second pass changes nothing.
        try:
            watcher, conditions = _watch(trials)
            watcher.undo()
            for slot, _ in watcher.changes:
                raise changes_itself(slot.name)
            for slot, old in changes:
                if isinstance(old, int | float) and not slot.by_value:  # The real step must see the old one.
                    raise Uncheckable(*changes_itself(slot.name).args)
        except BaseException:
            first.undo()
            raise
    return Guard([*watcher.slots, *optimizer_slots(trials.subject.managed.optimizers)], conditions)


def _watch(trials: Trials) -> tuple[Watcher, list[Condition]]:
    subject, step, managed, conditions = (
        trials.subject,
        trials.step,
        trials.subject.managed,
        list[Condition](),
    )

    def run(number: object) -> Watcher:
        watcher = subject.watcher(stop=True)
        try:
            with trials.at(step), subject.numbered(number), managed.pretending_to_step(), watcher.watching():
                subject()
            if watcher.objection:  # The step has caught it.
                raise watcher.objection
        except BaseException:
            watcher.undo()
            raise
        return watcher

    try:
        return run(StepNumber(step, conditions)), conditions
    except Declined:
        raise
    except Exception:  # The step gives its number to something that takes only a real int.
        return run(step), [Condition(int, step)]


def compile_step(trials: Trials, plain: Step) -> TracedStep | None:
    """None if the run is too short to repay compiling."""
    subject, step = trials.subject, trials.step
    with trials.at(step):
        traced = TracedStep(plain, subject.managed, trials.state(optimizers=False))
    uses = subject.uses(step, trials.admits)
    if uses is not None and not _repays(*traced.cost(), uses, subject.device):
        return None

    check = Check(trials, trials.gradients, plain, plain)
    logger.info("Compiling the step. compile=false would skip this.")
    traced.compile()
    check.judge(traced)
    return traced


def capture_step(trials: Trials, graphs: CudaGraphs, plain: Step, run: Step) -> Recording:
    """`run` is `plain`, or what has been compiled of it. No other graph may be holding memory."""
    require_fused(trials.subject.managed.optimizers)
    check = Check(trials, trials.updates, plain, run)
    with trials.at(trials.step):
        graphs.warm_up(run, sealed=run is not plain)
    recording = record_step(trials, graphs, plain, run)
    check.judge(recording, make_room=graphs.release)
    return recording


def record_step(trials: Trials, graphs: CudaGraphs, plain: Step, run: Step) -> Recording:
    """Alone, for a step that has proved itself and then had to give its memory back."""
    with trials.at(trials.step):
        return graphs.record(run, sealed=run is not plain)


def _repays(operations: int, written: int, steps: int, device: torch.device) -> bool:
    """An estimate from sizes, not from a clock, so that the same command always takes the same path."""
    if device.type == "cuda":
        saved = operations * 1e-6 + written * 0.7e-12
    else:
        saved = operations * 5e-6 + written * 5e-11
    return steps * saved > 30 + 0.03 * operations
