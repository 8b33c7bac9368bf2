"""List the known two-backward bugs, or run one beside the true answer and the fix."""

import argparse
import json
import textwrap

from cycletrain.bugs import Bug, Outcome, agree, catalogue, find
from cycletrain.errors import Refusal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a bug or a kind (default: list them all)")
    parser.add_argument("--source", action="store_true", help="print the bug as a stand-alone script")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
    if arguments.source and arguments.json:
        raise Refusal("--source prints a script, and --json prints results. Give one of them.")
    if arguments.name is None:
        if arguments.source:
            raise Refusal("--source needs the name of a bug. `cycletrain bugs` lists them all.")
        _list(as_json=arguments.json)
        return
    bug = find(arguments.name)
    if arguments.source:
        print(bug.source(), end="")
    elif arguments.json:
        print(json.dumps(bug.run()._asdict(), indent=2, allow_nan=False))
    else:
        _show(bug, bug.run())


def _list(*, as_json: bool) -> None:
    rows = [{"name": bug.name, "kind": bug.kind, "summary": bug.summary} for bug in catalogue()]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    names, kinds = (max(len(row[key]) for row in rows) for key in ("name", "kind"))
    for name, kind, summary in [tuple(rows[0]), *(tuple(row.values()) for row in rows)]:
        print(f"{name:<{names}}  {kind:<{kinds}}  {summary}")


def _show(bug: Bug, outcome: Outcome) -> None:
    title = bug.name if bug.name == bug.kind else f"{bug.name} ({bug.kind})"
    for paragraph in (f"{title}: {bug.summary}", bug.cause, f"Fix: {bug.fix}", f"Numbers: {bug.numbers}"):
        print(_wrap(paragraph), end="\n\n")

    answers = outcome._asdict()
    print("".join(f"{version:>14}" for version in answers))
    for index in range(max((len(answer) for answer in outcome if isinstance(answer, list)), default=0)):
        row = {version: answer[index] for version, answer in answers.items() if isinstance(answer, list)}
        cells = "".join(f"{row[version]:14.5g}" if version in row else f"{'-':>14}" for version in answers)
        wrong = [version for version in row if "true" in row and not agree(row["true"], row[version])]
        print(cells + "".join(f"   {version} is wrong" for version in wrong))
    for version, answer in answers.items():
        if isinstance(answer, str):
            print("\n" + _wrap(f"{version}: {answer}"))
    print(f"\nReport: {bug.report}")


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
