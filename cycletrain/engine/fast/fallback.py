"""Why a step cannot be compiled or captured, and telling the user once, for all ranks."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cycletrain.engine import internals
from cycletrain.errors import first_line

logger = logging.getLogger(__name__)

READS_BACK = (
    "it reads a value back into Python, as item() or `if tensor:` does",
    "Keep the value a tensor, and choose with torch.where.",
)


class FallbackReason(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


class NeedsPython(FallbackReason):
    """The cause rules out compiling and capturing alike."""


class TryLater(FallbackReason):
    """This step is unfit for a trial, as when its batch overflows. A later one may do."""


def changes_itself(name: str) -> NeedsPython:
    return NeedsPython(
        f"each step changes {name} in Python",
        "Do that outside the step, or register it as a buffer, and change it in place.",
    )


def explain(error: Exception, otherwise: str) -> FallbackReason:
    """Without the traceback, which holds the trial's tensors. `otherwise` is the default remedy."""
    if isinstance(error, FallbackReason):
        return type(error)(error.cause, error.remedy)
    error = internals.compilers_own_error(error)
    text = first_line(error)
    if isinstance(error, torch.OutOfMemoryError):
        return FallbackReason("that needs more memory than is free", "Raise accumulate, or lower batch_size.")
    if internals.READ_WHILE_TRACING in text:
        return NeedsPython(*READS_BACK)
    if internals.REFUSED_WAIT in text:
        return FallbackReason(
            "it moves a value between the device and Python, as item() or torch.tensor() does",
            "Keep values on the device, choose with torch.where, and register constants as buffers.",
        )
    return FallbackReason(f"of {type(error).__name__}: {text[:300]}", otherwise)


Gather = Callable[[Any], list[Any]]
"""From this rank's value to every rank's."""

# From the one that rules out most.
_KINDS = NeedsPython, FallbackReason, TryLater


class Fallbacks:
    def __init__(self, gather: Gather) -> None:
        self._gather = gather
        self._said: set[str] = set()

    def agree(self, own: FallbackReason | None) -> FallbackReason | None:
        """The gravest objection of any rank."""
        everyones = self._gather(own and (_KINDS.index(type(own)), own.cause, own.remedy))
        objections = [(each[0], rank) for rank, each in enumerate(everyones) if each]
        if not objections:
            return None
        _, rank = min(objections)
        kind, cause, remedy = everyones[rank]
        return _KINDS[kind](f"{cause} (on rank {rank})" if rank else cause, remedy)

    def say(self, subject: str, modes: Sequence[str], reason: FallbackReason) -> None:
        """By the remedy, because one fault differs by another amount in each variant."""
        key = f"{modes[-1]}: {reason.remedy}"
        if key not in self._said:
            self._said.add(key)
            what = ", and not ".join(modes)
            logger.warning("%s is not %s, because %s. %s", subject, what, reason.cause, reason.remedy)
