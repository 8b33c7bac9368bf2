"""Nested configs addressed by dotted keys."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Config: TypeAlias = dict[str, Any]


def leaves(config: Mapping[str, Any], prefix: str = "") -> Config:
    """Flatten a nested config into dotted keys. An empty section counts as a value."""
    found: Config = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            found |= leaves(value, f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = value
    return found


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys that differ, or that only one of the configs has."""
    a, b = leaves(first), leaves(second)
    return [key for key in a | b if key not in a or key not in b or a[key] != b[key]]


def is_under(key: str, roots: Iterable[str]) -> bool:
    """Whether `key` is one of `roots`, or lies below one."""
    return any(key == root or key.startswith(f"{root}.") for root in roots)


def copy_key(key: str, source: Mapping[str, Any], destination: Config) -> None:
    """Make `destination` agree with `source` about one key, which may mean deleting it."""
    head, _, rest = key.partition(".")
    if head not in source:
        destination.pop(head, None)
    elif rest and isinstance(source[head], Mapping) and isinstance(destination.get(head), dict):
        copy_key(rest, source[head], destination[head])
    else:
        destination[head] = source[head]
