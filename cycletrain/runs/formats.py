"""The version of what we store. `docs/reference.md` describes the format."""

import math
from collections.abc import Mapping
from pathlib import Path

from cycletrain.config.settings import FORMAT_VERSION
from cycletrain.errors import Refusal


class NotOurs(Refusal):
    """A sound file that has no format version."""


def require_known_format(version: object, path: Path) -> None:
    if not str(version).isdecimal():
        raise NotOurs(f"{path} was not written by cycletrain: it has no format version.")
    if int(str(version)) > FORMAT_VERSION:
        raise Refusal(
            f"{path} has format version {version}, and this cycletrain reads up to {FORMAT_VERSION}. "
            "Upgrade cycletrain."
        )


def json_numbers(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, which is what a network that has diverged scores."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
