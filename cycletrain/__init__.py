"""Train networks that are coupled by several losses, with provably right gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cycletrain.doctor.context import Doctor
    from cycletrain.doctor.findings import Finding
    from cycletrain.doctor.functions.check import check_function
    from cycletrain.doctor.lightning import DoctorCallback
    from cycletrain.engine.fast.accelerate import accelerate
    from cycletrain.engine.lightning import lightning_updater
    from cycletrain.engine.updater import StepReport, Updater
    from cycletrain.inference.model import Model
    from cycletrain.training.api import build, train
    from cycletrain.training.strategy import RecipeStrategy

__version__ = "0.1.0"
__all__ = [
    "Doctor",
    "DoctorCallback",
    "Finding",
    "Model",
    "RecipeStrategy",
    "StepReport",
    "Updater",
    "accelerate",
    "build",
    "check_function",
    "lightning_updater",
    "train",
]

# Resolved on first use, so that `cycletrain --help` needs no torch, and `Updater` no Lightning.
_HOMES = {
    "Doctor": "cycletrain.doctor.context",
    "DoctorCallback": "cycletrain.doctor.lightning",
    "Finding": "cycletrain.doctor.findings",
    "check_function": "cycletrain.doctor.functions.check",
    "Model": "cycletrain.inference.model",
    "StepReport": "cycletrain.engine.updater",
    "Updater": "cycletrain.engine.updater",
    "accelerate": "cycletrain.engine.fast.accelerate",
    "build": "cycletrain.training.api",
    "RecipeStrategy": "cycletrain.training.strategy",
    "train": "cycletrain.training.api",
    "lightning_updater": "cycletrain.engine.lightning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cycletrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
