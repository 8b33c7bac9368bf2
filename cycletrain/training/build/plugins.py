"""The user's own callbacks, loggers, metrics and hooks. Each takes effect, or is refused by name."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, callbacks
from lightning.pytorch.loggers import Logger

from cycletrain.config.monitor import OUR_SCORES, PERCEPTUAL, summary_key
from cycletrain.config.settings import Settings
from cycletrain.config.targets import build, build_callable
from cycletrain.errors import Refusal, refuse_all
from cycletrain.recipes import Recipe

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
    """Builds those of the config. The recipe's own are only checked: Lightning asks for them itself."""
    named = _each("callbacks", settings.callbacks, Callback)
    own = recipe.configure_callbacks()
    refuse_unfit_callbacks(
        named | {type(each).__name__: each for each in ([own] if isinstance(own, Callback) else own or ())}
    )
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


INSIDE_THE_STEP = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)
AROUND_THE_STEP = ("on_train_batch_start", "on_train_batch_end")
WITH_A_VALIDATION_BATCH = ("validation_step", "on_validation_batch_start", "on_validation_batch_end")
IN_VALIDATION = tuple(
    name for name in dir(LightningModule) if name.startswith(("on_validation_", "validation_step"))
)

_NEVER_CALLED = {
    "Name your data as data.dataset and data.val_dataset": ("train_dataloader", "val_dataloader"),
    "Change the batch in training_step": (
        "transfer_batch_to_device",
        "on_before_batch_transfer",
        "on_after_batch_transfer",
    ),
    "Lightning 2 has removed it. Use an on_train_* or on_validation_* hook": (
        *("training_step_end", "validation_step_end", "training_epoch_end", "validation_epoch_end"),
        *("test_epoch_end", "on_epoch_start", "on_epoch_end"),
    ),
    "Set max_norm": ("configure_gradient_clipping",),
    "Set optim.<network>.schedule": ("lr_scheduler_step",),
    "Set optim.<network>.optimizer, or do it in training_step": (
        "backward",
        "optimizer_step",
        "optimizer_zero_grad",
    ),
    "Use validation_step, or `cycletrain evaluate` afterwards": tuple(
        name
        for name in dir(LightningModule)
        if name.startswith(("test_", "on_test_", "predict_", "on_predict_"))
    ),
}
UNFIT_CALLBACKS: dict[type[Callback], str] = {
    callbacks.GradientAccumulationScheduler: "Set accumulate",
    callbacks.StochasticWeightAveraging: "Set ema_decay",
    callbacks.LearningRateFinder: "Sweep optim.<network>.learning_rate",
    callbacks.BatchSizeFinder: "Sweep batch_size",
}


# Their hooks look at no batch.
_NOT_THE_USERS = (callbacks.ProgressBar, callbacks.ModelCheckpoint, callbacks.Timer)


def written(owners: Iterable[LightningModule | Callback], hooks: Sequence[str]) -> list[str]:
    """Those of `hooks` that the user's recipe or callbacks define."""
    found = []
    for owner in owners:
        module = type(owner).__module__
        if module.startswith(("cycletrain.training.", "cycletrain.engine.")) or (
            module.startswith("lightning.") and isinstance(owner, _NOT_THE_USERS)
        ):
            continue
        base = Callback if isinstance(owner, Callback) else Recipe
        found += [
            hook
            for hook in hooks
            if getattr(type(owner), hook, None) is not getattr(base, hook, None) or hook in vars(owner)
        ]
    return found


def refuse_uncalled_hooks(recipe: LightningModule) -> None:
    name = type(recipe).__name__
    problems = [
        f"{name} has a {hook}, which training would never call. {remedy}."
        for remedy, hooks in _NEVER_CALLED.items()
        for hook in written([recipe], hooks)
    ]
    if not written([recipe], ["training_step"]):
        problems.append(f"{name} has no training_step.")
    if recipe.automatic_optimization:
        problems.append(
            f"{name} sets automatic_optimization, but a recipe steps for itself, with self.updater."
        )
    refuse_all("The recipe", problems)


def refuse_unfit_callbacks(named: dict[str, Callback]) -> None:
    problems = [
        f"callbacks.{name} is a {kind.__name__}, which cannot work in a run. {remedy}."
        for name, callback in named.items()
        for kind, remedy in (
            UNFIT_CALLBACKS | {callbacks.ProgressBar: "A run has its own progress bar"}
        ).items()
        if isinstance(callback, kind)
    ]
    refuse_all("The callbacks", problems)
