#!/usr/bin/env python
"""Rewrite the generated sections of docs/reference.md from conf/, the commands and the catalogue of bugs.

A generated section lies between `<!-- generated: NAME -->` and `<!-- end -->`. The rest of the page is kept.
"""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import yaml

from cycletrain.bugs import catalogue
from cycletrain.cli.main import _COMMANDS
from cycletrain.doctor.findings import KINDS

ROOT = Path(__file__).resolve().parent.parent
CONF = ROOT / "conf"
PAGE = ROOT / "docs/reference.md"
# The first is internal. The second has the keys of optim.generator, which stand for every network's.
UNLISTED = ("optim.degenerator.",)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def names(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def commented_keys(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield each dotted key of a YAML text, its value as written, and the comment above or beside it."""
    path: list[str] = []
    comments: list[str] = []
    for line in text.splitlines():
        if line.lstrip().startswith("#"):
            comments.append(line.lstrip("# "))
            continue
        if match := re.fullmatch(r"( *)(\w+):(.*?)(?: +# (.*))?", line):
            indent, name, value, beside = match.groups()
            path[len(indent) // 2 :] = [name]
            if value.strip():
                yield ".".join(path), value.strip(), " ".join(filter(None, [*comments, beside]))
        comments = []


def keys() -> str:
    rows = []
    for key, default, meaning in commented_keys((CONF / "train.yaml").read_text(encoding="utf-8")):
        if key.startswith(UNLISTED) or key.endswith("._partial_"):
            continue
        if not meaning:
            raise ValueError(f"{key} has no comment in conf/train.yaml. Add one above it or beside it.")
        # A default that a private resolver computes is explained by its comment.
        shown = "" if default.startswith("${_") else f"`{default}`"
        rows.append((f"`{key.replace('optim.generator.', 'optim.<network>.')}`", shown, meaning))
    return table(("Key", "Default", "Meaning"), rows)


def groups() -> str:
    defaults = yaml.safe_load((CONF / "train.yaml").read_text(encoding="utf-8"))["defaults"]
    chosen = [item for entry in defaults if isinstance(entry, dict) for item in entry.items()]
    rows = [
        (f"`{group}`", f"`{default or 'null'}`", names(sorted(file.stem for file in files)))
        for group, default in chosen
        if (files := list((CONF / group).glob("*.yaml")))
    ]
    return table(("Group", "Default", "Choices"), rows)


def terms() -> str:
    """List the loss terms of each recipe, grouped by network and by the pair that they compare."""
    rows = []
    for file in sorted((CONF / "recipe").glob("*.yaml")):
        networks_by_terms: dict[str, list[str]] = {}
        for network, losses in yaml.safe_load(file.read_text(encoding="utf-8"))["losses"].items():
            by_pair: dict[str, list[str]] = {}
            for name, term in losses.items():
                if "of" in term:  # Without it, the entry only adjusts a term of the `gan` group.
                    by_pair.setdefault(term["of"], []).append(name)
            if listed := "; ".join(f"{names(found)} (`{pair}`)" for pair, found in by_pair.items()):
                networks_by_terms.setdefault(listed, []).append(network)
        cell = ". ".join(f"**{', '.join(found)}**: {listed}" for listed, found in networks_by_terms.items())
        rows.append((f"[`{file.stem}`](../conf/recipe/{file.name})", cell))
    return table(("Recipe", "Each network's terms, with their `of`"), rows)


def spelling(action: argparse.Action) -> str:
    """Write one argument as a usage line would. argparse's own formatting changes between Pythons."""
    value = "|".join(map(str, action.choices)) if action.choices else str(action.metavar or action.dest)
    if action.nargs == 0:
        value = ""
    elif action.nargs == argparse.OPTIONAL:
        value = f"[{value}]"
    elif action.nargs in (argparse.ZERO_OR_MORE, argparse.REMAINDER):
        value = f"[{value} ...]"
    return f"{'/'.join(action.option_strings)} {value}".strip()


def commands() -> str:
    """Give each command's usage and description, and explain each argument where it first appears."""
    sections, explained = [], set()
    for name, module in _COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        actions = parser._actions  # argparse has no public list of a parser's arguments.
        positional = [spelling(action) for action in actions if not action.option_strings]
        lines, repeated = [], []
        for action in actions:
            if (line := f"- `{spelling(action)}`: {action.help}") not in explained:
                lines.append(line)
            elif action.option_strings:
                repeated.append(action.option_strings[-1])
        explained.update(lines)
        if repeated:
            lines.append(f"- {names(repeated)}: as above")
        usage = " ".join(["cycletrain", name, *positional])
        sections.append("\n".join([f"**`{usage}`** {module.__doc__}", "", *lines]))
    return "\n\n".join(sections)


def kinds() -> str:
    rows = []
    for bug in catalogue():
        label = f"[`{bug.kind}`]({bug.report})" + ("" if bug.name == bug.kind else f" (`{bug.name}`)")
        rows.append((label, bug.summary + ("" if bug.kind in KINDS else " The doctor does not find it.")))
    return table(("Kind (and its example, if named otherwise)", "What goes wrong"), rows)


SECTIONS = {section.__name__: section for section in (keys, groups, terms, commands, kinds)}


def regenerate(page: str) -> str:
    for name, section in SECTIONS.items():
        before, start, rest = page.partition(f"<!-- generated: {name} -->")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            raise ValueError(f"{PAGE.name} lacks `<!-- generated: {name} -->`, or the `<!-- end -->` of it.")
        page = f"{before}{start}\n{section()}\n{end}{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(regenerate(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
