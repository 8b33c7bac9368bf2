"""Loading torch, Lightning and wandb, which takes longer than all else in a short run."""

import gc
import sys
from importlib import import_module


def load_the_libraries() -> None:
    """They make millions of objects that live for ever, which the collector would walk again and again."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            import_module("cycletrain.training.train")
        finally:
            gc.freeze()
            gc.enable()
