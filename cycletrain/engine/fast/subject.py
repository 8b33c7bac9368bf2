"""What the fast path needs to know of a step. A recipe's and `accelerate`'s go through the same code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from cycletrain.engine.fast.agreement import Outcome, Reading
from cycletrain.engine.fast.watcher import Watcher
from cycletrain.engine.managed import Managed

Change = Callable[[Iterable[Tensor]], Reading]
"""What a trial has done to these tensors."""


class Subject(ABC):
    managed: Managed
    device: torch.device

    @abstractmethod
    def __call__(self) -> object:
        """The plain step, on inputs that stay at the same addresses."""

    @abstractmethod
    def modules(self) -> Mapping[str, nn.Module]: ...

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """All that the step changes or differentiates, apart from the optimisers' and the scaler's state."""

    @abstractmethod
    def require_freezable(self, step: int) -> None:
        """Raise `Unfreezable` for what is known before any trial."""

    @abstractmethod
    def keeping(self, step: int) -> AbstractContextManager[None]:
        """Around trials. It puts back what they change on the host, such as random generators."""

    @abstractmethod
    def standing_at(self, step: int) -> AbstractContextManager[None]:
        """Around one trial, which gets that step's inputs and random numbers."""

    @abstractmethod
    def halved(self) -> AbstractContextManager[None]:
        """Inside, the plain step takes half of its batch."""

    @abstractmethod
    def readings(self, change: Change) -> Outcome:
        """What a trial has done, apart from its gradients and updates."""

    @abstractmethod
    def watcher(self, *, stop: bool) -> Watcher:
        """A new one, which knows the objects that the step starts from."""

    def numbered(self, number: object) -> AbstractContextManager[None]:
        """Inside, the step gets this as its own number."""
        return nullcontext()

    def trial_steps(self, step: int, admits: Callable[[int], bool]) -> tuple[int, ...]:
        return (step,)

    def uses(self, step: int, admits: Callable[[int], bool]) -> int | None:
        """How often this step's variant will run, if that is to decide whether it is compiled."""
        return None

    def terms(self) -> Mapping[str, Callable[[], AbstractContextManager[None]]]:
        """For each loss term, a context in which the plain step goes without it."""
        return {}
