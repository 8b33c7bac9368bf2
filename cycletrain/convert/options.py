"""Reads an option file, and keeps account of what became of each of its keys."""

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cycletrain.errors import Refusal, printable

_MOST_BYTES = 10**6
_MOST_VALUES = 10**4
REQUIRED: Any = object()


class Reference(str):
    """Text that is meant as an interpolation, as none from an option file is."""


@dataclass
class Account:
    """Sentences about keys, by each key's full name."""

    lost: dict[str, str] = field(default_factory=dict)
    """What the experiment lacks, so that it trains otherwise than the option file did."""
    remarks: dict[str, str] = field(default_factory=dict)
    """What is carried over, but works a little differently here."""
    unneeded: list[str] = field(default_factory=list)
    """What is switched off, or concerns only how the other trainer runs."""


class Options:
    """One section of an option file. Reading a key checks its type, and counts it as carried over.

    Whatever is never read is reported by `lose_unread`, so that no key can be dropped in silence.
    """

    def __init__(self, values: dict[Any, Any], account: Account, name: str = "") -> None:
        self.account, self.name = account, name
        self._values = {str(key): value for key, value in values.items()}
        self._read: set[str] = set()
        self._sections: dict[str, list[Options]] = {}

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def full(self, key: str) -> str:
        """Return the key's name from the top of the file."""
        return f"{self.name}.{key}" if self.name else key

    def unread(self) -> list[str]:
        """Return the keys that have a value, and that nothing has read yet."""
        return [key for key in self if key in self and key not in self._read]

    def value(self, key: str, default: Any = REQUIRED) -> Any:
        """Return a value of any type. A null counts as missing."""
        self._read.add(key)
        if key not in self and default is REQUIRED:
            raise Refusal(f"{self.full(key)} is missing, and training needs it.")
        return self._values[key] if key in self else default

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.value(key, default)
        if key in self and (isinstance(value, bool | list | dict) or value == ""):
            raise self.wrong(key, "text")
        return str(value) if key in self else value

    def texts(self, key: str, default: Any = REQUIRED) -> list[str]:
        """Return a list of texts, of which one alone may be written without brackets."""
        value = self.value(key, default)
        if not isinstance(value, list):
            return [self.text(key)]
        if key in self and not (value and all(isinstance(item, str) and item for item in value)):
            raise self.wrong(key, "text, or a list of texts")
        return value

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        if not isinstance(value := self.value(key, default), bool):
            raise self.wrong(key, "true or false")
        return value

    def number(self, key: str, default: Any = REQUIRED, least: float = 0, most: float = math.inf) -> float:
        number = as_number(self.value(key, default))
        if number is None or not least <= number <= most:
            bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise self.wrong(key, f"a number {bounds}")
        return number

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> int:
        number = as_number(self.value(key, default))
        if number is None or number < least or number % 1:
            raise self.wrong(key, f"a whole number of at least {least}")
        return int(number)

    def numbers(self, key: str, default: Any = REQUIRED, length: int | None = None) -> list[float]:
        value = self.value(key, default)
        numbers = [as_number(item) for item in value] if isinstance(value, list) else [None]
        if None in numbers or length not in (None, len(numbers)):
            raise self.wrong(key, f"a list of {length} numbers" if length else "a list of numbers")
        return [number for number in numbers if number is not None]

    def section(self, key: str, *, required: bool = False) -> "Options":
        if key not in self._sections:
            if not isinstance(values := self.value(key, REQUIRED if required else {}), dict):
                raise self.wrong(key, "a section of keys")
            self._sections[key] = [Options(values, self.account, self.full(key))]
        return self._sections[key][0]

    def sections(self, key: str) -> list["Options"]:
        """Return the sections in a list of them."""
        items = self.value(key, [])
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            raise self.wrong(key, "a list of sections")
        self._sections[key] = [
            Options(item, self.account, f"{self.full(key)}[{index}]") for index, item in enumerate(items)
        ]
        return self._sections[key]

    def kind(self, default: Any = REQUIRED) -> str:
        """Return the section's `type` in lower case, since traiNNer-redux ignores the case."""
        return str(self.text("type", default)).lower()

    def wrong(self, key: str, wanted: str) -> Refusal:
        return Refusal(f"{self.full(key)} is {self.shown(key)}, but must be {wanted}.")

    def shown(self, key: str) -> str:
        text = repr(self._values.get(key))
        return text if len(text) <= 80 else f"{text[:77]}..."

    def lose(self, key: str, why: str) -> None:
        """Report a key as not carried over."""
        self._read.add(key)
        self.account.lost[self.full(key)] = f"{self.shown(key)}. {why}" if key in self else why

    def lose_whole(self, why: str) -> None:
        """Report this section as not carried over, with the keys in it."""
        kind = f"{self.shown('type')}. " * ("type" in self)
        self.account.lost[self.name] = f"{kind}{why} Its keys: {', '.join(self)}."
        self._read.update(self)

    def expect(self, key: str, usual: object, why: str) -> None:
        """Report a key as not carried over, unless it has the one value that cycletrain supports."""
        if self.value(key, usual) != usual:
            self.lose(key, why)

    def remark(self, key: str, sentence: str) -> None:
        self.account.remarks[self.full(key)] = sentence

    def skip(self, *keys: str) -> None:
        """Report those of these keys that are there as unneeded."""
        self.account.unneeded += [self.full(key) for key in keys if key in self and key not in self._read]
        self._read.update(keys)

    def skip_whole(self) -> None:
        self.account.unneeded.append(self.name)
        self._read.update(self)

    def lose_unread(self) -> None:
        """Report every key that nothing has read, in this section and below it."""
        for key, value in self._values.items():
            if key in self._sections:
                for section in self._sections[key]:
                    section.lose_unread()
            elif key not in self._read and isinstance(value, dict) and value:
                self.section(key).lose_unread()
            elif key not in self._read and key in self:
                self.lose(key, "cycletrain has no such setting.")


def as_number(value: object) -> float | None:
    """Return a finite number, or None. YAML 1.1 reads `1e-4` as text, so text may be a number too."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return value if isinstance(value, int) else number
    return None


class _Loader(yaml.SafeLoader):
    """Refuses a key that is written twice, of which YAML would drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is there twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_options(path: Path) -> Options:
    """Parse an option file. Its tags cannot build Python objects."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise Refusal(f"It cannot be read: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise Refusal("It is larger than 1 MB, so it is no option file.")
    try:
        values = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"It is not valid YAML{line}: {printable(str(error.problem))}.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        # PyYAML lets Python's own errors through for a value that does not suit its tag.
        raise Refusal(f"It is not valid YAML: {printable(' '.join(str(error).split()))}.") from None
    if not isinstance(values, dict) or not {"network_g", "datasets", "train"} & values.keys():
        raise Refusal(
            "It is no option file of BasicSR, Real-ESRGAN or traiNNer-redux: "
            "those have the sections datasets, network_g and train."
        )
    _require_modest_size(values)
    return Options(values, Account())


def _require_modest_size(values: object) -> None:
    """Refuse aliases that contain themselves, or that multiply."""
    waiting = [values]
    for _ in range(_MOST_VALUES):
        if not waiting:
            return
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        if len(waiting) > _MOST_VALUES:
            break
    raise Refusal(f"It has more than {_MOST_VALUES:,} values, or an alias that contains itself.")
