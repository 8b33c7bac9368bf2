"""Checks of what a config gives a loss, and of the images that the loss is then given."""

import math
from collections.abc import Callable, Collection

from torch import Tensor

from cycletrain.errors import Refusal

_PENALTIES: dict[str, Callable[[Tensor], Tensor]] = {
    "l1": lambda error: error.abs(),
    "l2": lambda error: error.square(),
    "charbonnier": lambda error: (error.square() + 1e-12).sqrt(),  # With BasicSR's epsilon.
}


def mean_penalty(criterion: str, error: Tensor) -> Tensor:
    """The mean of a difference's absolute value (l1), square (l2) or smoothed absolute value."""
    return _PENALTIES[criterion](error).mean()


def known_criterion(criterion: str) -> str:
    return one_of("criterion", criterion, _PENALTIES)


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Refusal(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")
    return value


def not_negative(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise Refusal(f"{name} is {value!r}, but must be a number, and not below 0.")
    return value


def whole_number(name: str, value: int, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise Refusal(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return value


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise Refusal(f"{name} is {value!r}, but must be true or false.")
    return value


def require_images(loss: str, images: Tensor, side: int = 1, remedy: str = "Raise patch_size.") -> None:
    """Refuse all but a batch of luma or RGB images with at least `side` pixels a side."""
    if images.dim() != 4 or images.shape[1] not in (1, 3):
        raise Refusal(f"{loss} compares luma or RGB images, but was given shape {tuple(images.shape)}.")
    if min(images.shape[-2:]) < side:
        raise Refusal(
            f"{loss} needs {side} pixels a side, but the image is {images.shape[-1]}x{images.shape[-2]}. "
            f"{remedy}"
        )
