"""Showing our log messages on the terminal, in a command's process or a launcher's worker."""

import logging
import sys


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_messages(level: int = logging.INFO) -> None:
    logger = logging.getLogger("cycletrain")
    logger.handlers = [_AboveProgressBar()]
    logger.setLevel(level)
    logger.propagate = False
