"""The faster ways of making a step, each of which proves itself against the plain way, or raises."""

import logging

import torch

from cycletrain.engine.fast.capture import CudaGraphs, Recording, Step
from cycletrain.engine.fast.check import Check
from cycletrain.engine.fast.rates import require_fused
from cycletrain.engine.fast.tracing import TracedStep
from cycletrain.engine.fast.trials import Trials
from cycletrain.engine.fast.undo import PythonState

logger = logging.getLogger(__name__)


def compile_step(trials: Trials, plain: Step) -> TracedStep | None:
    """None if the run is too short to repay compiling."""
    subject, step = trials.subject, trials.step
    # The first pass makes whatever is made lazily, so that tracing finds it there.
    trials.gradients(plain, step)
    python = PythonState(subject.modules())
    with trials.at(step):
        traced = TracedStep(plain, subject.managed, trials.state(optimizers=False))
    python.require_unchanged()
    uses = subject.uses(step)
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
    python = PythonState(trials.subject.modules())
    with trials.at(trials.step):
        graphs.warm_up(run, sealed=run is not plain)
    python.require_unchanged()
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
