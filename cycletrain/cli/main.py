"""Choosing the command, and turning what goes wrong into a message and an exit status."""

import argparse
import logging
import sys
from collections.abc import Sequence

from cycletrain import __version__
from cycletrain.cli import bugs, compare, doctor, downscale, evaluate, export, train, upscale
from cycletrain.errors import Refusal

_COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "upscale": upscale,
    "downscale": downscale,
    "export": export,
    "compare": compare,
    "bugs": bugs,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="cycletrain", description="Train networks that are coupled by several losses."
    )
    parser.add_argument("--version", action="version", version=f"cycletrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    name = parser.parse_args(argv[:1]).command if not argv or argv[0] not in _COMMANDS else argv[0]
    # By the command's own parser, because only that lets flags stand between the overrides. The doctor's
    # flags end where the script's begin.
    command = commands.choices[name]
    arguments = command.parse_args(argv[1:]) if name == "doctor" else command.parse_intermixed_args(argv[1:])

    _show_messages()
    try:
        return _COMMANDS[name].run(arguments) or 0
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _show_messages() -> None:
    logger = logging.getLogger("cycletrain")
    logger.handlers = [_AboveProgressBar()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
