"""The forms in which `wandb agent` writes a run's parameters, as Hydra's overrides."""

import ast
import json
from collections.abc import Collection, Iterator
from contextlib import suppress


def as_overrides(words: list[str], flags: Collection[str]) -> list[str]:
    """`--seed=1`, `--seed 1`, `--fast`, a nested parameter, or one JSON object. `flags` are left alone."""
    found: list[str] = []
    rest = words[::-1]
    while rest:
        word = rest.pop()
        name, equals, value = word.partition("=")
        if word.startswith("{"):
            with suppress(ValueError):
                found += _flattened("", json.loads(word))
                continue
        if name.startswith("--") and not any(flag.startswith(name) for flag in flags):
            name = name.removeprefix("--")
            if not equals:
                has_a_value = rest and not rest[-1].startswith("--") and "=" not in rest[-1]
                equals, value = "=", rest.pop() if has_a_value else "true"
        if value.startswith("{'"):
            with suppress(ValueError, SyntaxError):
                found += _flattened(name, ast.literal_eval(value))
                continue
        found.append(f"{name}{equals}{value}")
    return found


def _flattened(key: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _flattened(f"{key}.{name}".lstrip("."), each)
    else:
        yield f"{key}={value}"
