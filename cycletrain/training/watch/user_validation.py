"""The user's own part of a validation: `validation_step`, and Lightning's hooks around it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage

from cycletrain.engine.tally import Count, Tally
from cycletrain.evaluation.protocol import inference
from cycletrain.recipes.base.recipe import USERS, Recipe
from cycletrain.training.build.plugins import written


def call_hook(trainer: Trainer, name: str, *arguments: Any) -> None:
    module = trainer.lightning_module
    for callback in vars(trainer)["callbacks"]:
        getattr(callback, name)(trainer, module, *arguments)
    getattr(module, name)(*arguments)


def show_to_callbacks(trainer: Trainer, values: dict[str, float]) -> None:
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})


def validate(
    trainer: Trainer,
    recipe: Recipe,
    batches: Callable[[], Iterable[Any]],
    ours: dict[str, float],
    sanity_check: bool,
) -> dict[str, float]:
    """What was logged in it, as `val/` metrics. Callbacks see those and `ours` before it ends."""
    training, stage, recipe.tally = recipe.tally, trainer.state.stage, Tally()
    trainer.state.stage = RunningStage.SANITY_CHECKING if sanity_check else RunningStage.VALIDATING
    try:
        with inference(recipe), torch.random.fork_rng([recipe.device] if recipe.on_gpu else []):
            for name in written([recipe], ["on_validation_model_zero_grad", "on_validation_model_eval"]):
                getattr(recipe, name)()
            call_hook(trainer, "on_validation_start")
            call_hook(trainer, "on_validation_epoch_start")
            stepping = written([recipe], ["validation_step"])
            looking = written(
                [recipe, *vars(trainer)["callbacks"]],
                ["on_validation_batch_start", "on_validation_batch_end"],
            )
            for number, batch in enumerate(batches() if stepping or looking else ()):
                call_hook(trainer, "on_validation_batch_start", batch, number)
                result = _step(recipe, batch, number) if stepping else None
                call_hook(trainer, "on_validation_batch_end", result, batch, number)
            show_to_callbacks(trainer, _logged(counts := recipe.tally.take()) | ours)
            call_hook(trainer, "on_validation_epoch_end")
            logged = _logged(counts | recipe.tally.take())
            show_to_callbacks(trainer, logged | ours)
            recipe.tally = training  # A callback may save a checkpoint now.
            call_hook(trainer, "on_validation_end")
            for name in written([recipe], ["on_validation_model_train"]):
                getattr(recipe, name)()
    finally:
        recipe.tally, trainer.state.stage = training, stage
    scores = {name: value for name, value in logged.items() if name.startswith("val/")}
    return {f"val/own/{name[4:]}" if name in ours else name: value for name, value in scores.items()}


def _step(recipe: Recipe, batch: Any, number: int) -> Any:
    numbered = len(inspect.signature(recipe.validation_step).parameters) > 1
    return recipe.validation_step(batch, *[number] * numbered)


def _logged(counts: dict[str, Count]) -> dict[str, float]:
    """By the name that the user gave, which a callback may monitor, and by the one that is stored."""
    means = {name.removeprefix(USERS): count.mean for name, count in counts.items()}
    return means | {f"val/{name.removeprefix('val/')}": value for name, value in means.items()}
