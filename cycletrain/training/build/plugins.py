"""The user's own callbacks, loggers and metrics."""

from collections.abc import Callable
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import Logger

from cycletrain.config.monitor import OUR_SCORES, PERCEPTUAL, summary_key
from cycletrain.config.settings import Settings
from cycletrain.config.targets import build, build_callable
from cycletrain.errors import Refusal
from cycletrain.training.build.hooks import refuse_unfit_callbacks

_Kind = TypeVar("_Kind")
# Ours, in metrics.csv or summary.json.
_TAKEN = {
    *map(summary_key, OUR_SCORES),
    *(f"bicubic_{name}" for name in PERCEPTUAL),
    *("degenerator", "round_trip", "samples", "kernel", "steps", "skipped_steps", "loss_scale", "device"),
    *("precision", "compiled", "captured", "versions", "format_version", "steps_per_second"),
    *("bug", "made_lr", "stopped_by"),
}


def make_callbacks(settings: Settings, recipe: LightningModule) -> list[Callback]:
    named = _each("callbacks", settings.callbacks, Callback)
    own = recipe.configure_callbacks()
    # Lightning would ask again, and put them ahead of the loop's own.
    vars(recipe)["configure_callbacks"] = list
    named |= {type(each).__name__: each for each in ([own] if isinstance(own, Callback) else own or ())}
    refuse_unfit_callbacks(named)
    return list(named.values())


def make_loggers(settings: Settings) -> list[Logger]:
    return list(_each("loggers", settings.loggers, Logger).values())  # type: ignore[type-abstract]


def make_metrics(settings: Settings) -> dict[str, Callable[..., Any]]:
    for name in settings.metrics.keys() & _TAKEN:
        raise Refusal(f"metrics.{name} needs another name, because a run reports its own {name}.")
    return {name: build_callable(node, f"metrics.{name}") for name, node in settings.metrics.items()}


def _each(key: str, nodes: dict[str, Any], kind: type[_Kind]) -> dict[str, _Kind]:
    made = {name: build(node, f"{key}.{name}") for name, node in nodes.items()}
    for name, each in made.items():
        if not isinstance(each, kind):
            raise Refusal(
                f"{key}.{name} must be a lightning.pytorch {kind.__name__}, not {type(each).__name__}."
            )
    return made
