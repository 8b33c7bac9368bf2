"""The catalogue of bugs. Every other file in this package is one bug, and a stand-alone script.

A bug's docstring holds its summary, its cause and its fields. They are read without importing the file, so
listing the catalogue needs no torch.
"""

import ast
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TypeAlias

from cycletrain.errors import Refusal, nearest

# The numbers, or the text of what went wrong instead.
Answer: TypeAlias = list[float] | str


class Outcome(NamedTuple):
    true: Answer
    broken: Answer
    fixed: Answer


@dataclass(frozen=True)
class Bug:
    name: str
    kind: str
    summary: str
    cause: str
    fix: str
    numbers: str
    """What the numbers of an `Outcome` are."""
    report: str
    """The address of the public report, or of the documentation that describes the fault."""
    path: Path

    def source(self) -> str:
        return self.path.read_text(encoding="utf-8")

    def load(self) -> ModuleType:
        """The script as a module, with its functions `true`, `broken` and `fixed`."""
        return import_module(f"{__name__}.{self.path.stem}")

    def run(self) -> Outcome:
        import torch

        module = self.load()
        # The scripts seed the global generators.
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())), torch.enable_grad():
            return Outcome(_answer(module.true), _answer(module.broken), _answer(module.fixed))


@cache
def catalogue() -> tuple[Bug, ...]:
    """Every bug: first those named after their report, then those named after their kind."""
    bugs = [_read(path) for path in Path(__file__).parent.glob("[a-z]*.py")]
    return tuple(sorted(bugs, key=lambda bug: (bug.name.startswith(bug.kind), bug.name)))


def find(name: str) -> Bug:
    """The bug with this name, or else the first of this kind."""
    known = {bug.kind: bug for bug in reversed(catalogue())} | {bug.name: bug for bug in catalogue()}
    if name not in known:
        raise Refusal(
            f"There is no bug named {name!r}. The nearest name is {nearest(name, known)}. "
            "`cycletrain bugs` lists them all."
        )
    return known[name]


def agree(true: float, found: float) -> bool:
    """Whether two numbers differ by no more than float32's rounding over a few steps."""
    return math.isclose(true, found, rel_tol=1e-4, abs_tol=1e-8)


def _read(path: Path) -> Bug:
    docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
    summary, cause, tail = docstring.split("\n\n")
    # A field goes on over the indented lines below it.
    fields = {key.lower(): text for key, text in re.findall(r"^(\w+): (.+(?:\n .+)*)", tail, re.M)}
    texts = {"summary": summary, "cause": cause, **fields}
    return Bug(
        name=path.stem.replace("_", "-"),
        path=path,
        **{key: " ".join(text.split()) for key, text in texts.items()},
    )


def _answer(version: Callable[[], list[float]]) -> Answer:
    try:
        numbers = version()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    # JSON has neither NaN nor infinity, and a null would not be a number.
    return numbers if all(map(math.isfinite, numbers)) else f"not finite: {numbers}"
