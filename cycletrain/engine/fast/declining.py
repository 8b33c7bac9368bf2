"""Why a fast way of making a step cannot be used, and what the user can do about it."""

import torch

from cycletrain.engine import internals
from cycletrain.errors import first_line

READS_BACK = (
    "it reads a value back into Python, as item() or `if tensor:` does",
    "Keep the value a tensor, and choose with torch.where.",
)


class Declined(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


class Unfreezable(Declined):
    """The cause rules out compiling and capturing alike."""


class Uncheckable(Declined):
    """This step is unfit for a trial, as when its batch overflows. A later one may do."""


def changes_itself(name: str) -> Unfreezable:
    return Unfreezable(
        f"each step changes {name} in Python",
        "Do that outside the step, or register it as a buffer, and change it in place.",
    )


def explain(error: Exception, otherwise: str) -> Declined:
    """Without the traceback, which holds the trial's tensors. `otherwise` is the default remedy."""
    if isinstance(error, Declined):
        return type(error)(error.cause, error.remedy)
    error = internals.compilers_own_error(error)
    text = first_line(error)
    if isinstance(error, torch.OutOfMemoryError):
        return Declined("that needs more memory than is free", "Raise accumulate, or lower batch_size.")
    if internals.READ_WHILE_TRACING in text:
        return Unfreezable(*READS_BACK)
    if internals.REFUSED_WAIT in text:
        return Declined(
            "it moves a value between the device and Python, as item() or torch.tensor() does",
            "Keep values on the device, choose with torch.where, and register constants as buffers.",
        )
    return Declined(f"of {type(error).__name__}: {text[:300]}", otherwise)
