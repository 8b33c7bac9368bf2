"""List the known gradient bugs, or run one beside the true answer and the fix, or train with it."""

import argparse
import json
import textwrap
from pathlib import Path

from cycletrain.bugs import Bug, Outcome, agree, catalogue, find
from cycletrain.bugs.live import require_live
from cycletrain.errors import Refusal
from cycletrain.training.startup import load_the_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a bug or a kind (default: list them all)")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="with --train: as for train"
    )
    parser.add_argument(
        "--train", action="store_true", help="train a broken and a right twin, on real photos"
    )
    parser.add_argument(
        "-cd", "--config-dir", metavar="DIR", type=Path, help="with --train: your own configs"
    )
    parser.add_argument("--source", action="store_true", help="print the bug as a stand-alone script")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
    if arguments.source and arguments.json:
        raise Refusal("--source prints a script, and --json prints results. Give one of them.")
    if arguments.source and arguments.train:
        raise Refusal("--source prints a script, and --train trains. Give one of them.")
    if (arguments.overrides or arguments.config_dir) and not arguments.train:
        raise Refusal("Overrides and --config-dir go with --train.")
    if arguments.name is None:
        for flag in ("source", "train"):
            if getattr(arguments, flag):
                raise Refusal(f"--{flag} needs the name of a bug. `cycletrain bugs` lists them all.")
        _list(as_json=arguments.json)
        return
    bug = find(arguments.name)
    if arguments.train:
        _train(bug, arguments)
    elif arguments.source:
        print(bug.source(), end="")
    elif arguments.json:
        print(json.dumps(bug.run()._asdict(), indent=2, allow_nan=False))
    else:
        _show(bug, bug.run())


def _train(bug: Bug, arguments: argparse.Namespace) -> None:
    require_live(bug.name)
    load_the_libraries()
    from cycletrain.reports.render import number
    from cycletrain.training.twins import train_twins

    twins = train_twins(bug, arguments.overrides, arguments.config_dir)
    if arguments.json:
        print(json.dumps(twins, indent=2))
        return
    for name, twin in twins.items():
        if not isinstance(twin, str):
            twin = f"PSNR {number(twin.get('psnr'), '.2f')} dB, SSIM {number(twin.get('ssim'), '.4f')}"
        print(f"{name}: {twin}")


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
