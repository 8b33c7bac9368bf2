"""The little that is taken from a script's text: what it calls a value, and whether it ever logs it."""

import linecache
import re

from cycletrain.doctor.places import Place


def assigned_names(place: Place) -> list[str]:
    targets = re.match(r"""\s*([\w\s.,\[\]"'/]+?)\s*[-+*]?=(?!=)""", linecache.getline(*place))
    return re.findall(r"\w+", targets[1]) if targets else []


def is_logged(name: str, place: Place) -> bool:
    """Anywhere in its file, because a script may log less often than the doctor watches."""
    shown = (
        rf"\b{name}\.(item|detach|data|cpu)\b|\{{{name}\b|(print|float|log|log_dict|add_scalar)\(.*\b{name}\b"
    )
    return name not in ("self", "_") and any(
        re.search(shown, line) for line in linecache.getlines(place.file)
    )
