"""Errors that are the user's to mend, and the pieces their messages share."""

import difflib
import traceback
from collections.abc import Iterable, Sequence

_MOST_LISTED = 100


class Refusal(ValueError):
    """Says what was found, where, and what to do. The command line prints it without a traceback."""


def refuse_all(heading: str, problems: Sequence[str]) -> None:
    """Raise one refusal that lists every problem, if there is any."""
    if len(problems) == 1:
        raise Refusal(problems[0])
    if problems:
        lines = [f"  - {problem}" for problem in problems[:_MOST_LISTED]]
        if len(problems) > _MOST_LISTED:
            lines.append(f"  ... and {len(problems) - _MOST_LISTED} more")
        raise Refusal("\n".join([f"{heading} has {len(problems)} problems:", *lines]))


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def cause_of(error: BaseException) -> str:
    """The error at the bottom of a chain, whole, and the line of the module whose import raised it."""
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
    place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}: {str(error).strip()}{place}"


def printable(text: str) -> str:
    """A stranger's run could otherwise send control codes to the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def nearest(word: str, valid: Iterable[str]) -> str:
    """The valid name most like `word`. Dotted keys also match by their last part."""

    word = word.lower()
    if word.rpartition(".")[2] == "lr" and not word.startswith("d"):
        word = word.removesuffix("lr") + "learning_rate"  # Here `lr` means images, but not to a newcomer.

    def likeness(name: str) -> float:
        parts = (word, name.lower()), (word.rpartition(".")[2], name.lower().rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in parts)

    return max(valid, key=likeness)


def require_counts(minimum: int = 1, **values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
            raise Refusal(f"{name} is {value!r}, but must be a whole number of at least {minimum}.")
