"""Rank runs, show the settings in which they differ, and write a page that overlays their curves."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN_DIR", type=Path, nargs="+", help="a run, or a folder of runs")
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        default=Path("compare.html"),
        help="the page (default: compare.html)",
    )


def run(arguments: argparse.Namespace) -> None:
    from cycletrain.runs.pages.compare import compare

    print(compare(arguments.runs, arguments.output))
