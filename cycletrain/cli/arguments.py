"""The arguments that several commands share."""

import argparse

from cycletrain.scales import SCALES


def add_model(parser: argparse.ArgumentParser, *, bicubic: bool = True) -> None:
    kinds = (
        "a run folder, a weights file, or the word bicubic" if bicubic else "a run folder or a weights file"
    )
    parser.add_argument("model", metavar="MODEL", help=kinds)
    if bicubic:
        parser.add_argument("--scale", type=int, choices=SCALES, help="needed for bicubic")
    parser.add_argument("--trust", action="store_true", help="let MODEL build a class that is not ours")


def add_blend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--blend",
        metavar="AMOUNT",
        type=float,
        help="mix the generator's weights: 0 is what its run began with, and 1 is MODEL",
    )
    parser.add_argument("--blend-with", metavar="MODEL", help="another model for --blend 0")


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", help="an image, or a folder with its subfolders")
    parser.add_argument("output", metavar="OUTPUT", help="a file, or a folder for PNGs of the same stems")
    add_overwrite(parser)


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace files that cycletrain did not write"
    )
