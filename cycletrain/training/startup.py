"""What a process does before it trains: loading the libraries, and showing our log messages."""

import gc
import logging
import sys
from importlib import import_module


def load_the_libraries() -> None:
    """They make millions of objects that live for ever, which the collector would walk again and again."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            import_module("cycletrain.training.run")
        finally:
            gc.freeze()
            gc.enable()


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
