"""Running a step, reading what it did, and undoing it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cycletrain.distributed.averaging import withholding_averages
from cycletrain.engine.fast.agreement import Outcome, Reading, flatten
from cycletrain.engine.fast.capture import Step
from cycletrain.engine.fast.declining import Unfreezable
from cycletrain.engine.fast.subject import Subject
from cycletrain.engine.fast.undo import Snapshot

# Low enough that a trial in fp16 does not overflow, as a run's first steps may.
_LOSS_SCALE = 1024.0


class Trials:
    """Runs trial steps and restores the state after each. One rank can run them alone."""

    def __init__(self, subject: Subject, step: int, admits: Callable[[int], bool] = lambda _: True) -> None:
        """`admits` says at which other steps' numbers the step does the same."""
        self.subject, self.step, self.admits, self._managed = subject, step, admits, subject.managed
        self._require_nothing_pending()
        self._snapshot = Snapshot(self.state)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Around all of them. It leaves the run as it found it, about to make `step`."""
        with self.subject.keeping(self.step):
            try:
                yield
            finally:
                self._snapshot.restore()

    @contextmanager
    def at(self, step: int) -> Iterator[None]:
        self._snapshot.restore()
        for scale in self._managed.scale_state()[:1]:
            scale.clamp_(max=_LOSS_SCALE)
        try:
            with self.subject.standing_at(step), withholding_averages():
                yield
            self._require_nothing_pending()
        finally:
            self._managed.abandon()

    def gradients(self, run: Step, step: int) -> Outcome:
        """What `run` would hand to the optimisers, which do not move."""
        found = defaultdict[str, list[Tensor]](list)

        def note_update() -> None:
            for owner, grads in self._managed.take_gradients().items():
                found[f"the {owner}'s gradient"].append(flatten(grads))

        with self.at(step), self._managed.withholding_steps(note_update):
            run()
            gradients = {name: Reading(flatten(grads)) for name, grads in found.items()}
            return gradients | self.subject.readings(self._snapshot.change)

    def updates(self, run: Step, step: int) -> Outcome:
        change = self._snapshot.change
        with self.at(step):
            run()
            found = self.subject.readings(change)
            found["the change of the loss scale"] = change(self._managed.scale_state()[1:])
            for owner, parameters in self._managed.parameters().items():
                # One by one, or the counts of steps would drown the rest.
                for key, tensors in _optimizer_state(self._managed.optimizers[owner]).items():
                    found[f"the {owner}'s optimiser state {key}"] = change(tensors)
                found[f"the {owner}'s update"] = change(parameters)
            return found

    def state(self, *, optimizers: bool = True) -> list[Tensor]:
        tensors = [*self.subject.tensors(), *self._managed.scale_state()]
        for optimizer in self._managed.optimizers.values() if optimizers else ():
            tensors += [tensor for each in _optimizer_state(optimizer).values() for tensor in each]
        return tensors

    def _require_nothing_pending(self) -> None:
        if self._managed.pending:
            raise Unfreezable(
                "a step leaves gradients for a later one to apply",
                "End each step with updater.step(), and accumulate gradients within it.",
            )


def _optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, list[Tensor]]:
    found = defaultdict(list)
    for state in optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, Tensor):
                found[key].append(value)
    return found
