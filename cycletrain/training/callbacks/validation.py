"""Scores the networks in each of Lightning's validations."""

from dataclasses import replace
from math import inf
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from cycletrain.engine.tally import Count, Tally
from cycletrain.recipes.base.recipe import USERS, Recipe
from cycletrain.training.strategy import RunsRecipeSteps
from cycletrain.training.validator import Validation, Validator


def show_to_callbacks(trainer: Trainer, values: dict[str, float]) -> None:
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})


class ScoreValidation(Callback):
    """Computes `val/psnr` and the rest, and adds what the user's validation hooks log.

    It scores before those hooks run, so its scores are those of the weights that get saved.
    """

    def __init__(self, recipe: Recipe, validator: Validator) -> None:
        self._recipe, self.validator = recipe, validator
        self.has_images = True
        """False while the Trainer validates on a loader other than the one that was built."""
        self.result: Validation | None = None
        """Of the current step, if it has been validated."""
        self._ours, self._training_tally = Validation({}, {}, None), recipe.tally
        self._counts: dict[str, Count] = {}

    def on_fit_start(self, *_: Any) -> None:
        self.result = None

    def on_train_batch_end(self, *_: Any) -> None:
        self.result = None

    def on_validation_start(self, trainer: Trainer, _: LightningModule) -> None:
        if isinstance(trainer.strategy, RunsRecipeSteps) and trainer.strategy.runner:
            trainer.strategy.runner.release_graphs()  # Whole images need their memory.
        partial = trainer.sanity_checking and trainer.num_sanity_val_steps != inf
        scoring = self.has_images and not partial
        self._ours = self.validator.validate(self._recipe.results()) if scoring else Validation({}, {}, None)
        self._training_tally, self._recipe.tally = self._recipe.tally, Tally()

    def on_validation_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._counts = self._recipe.tally.take()
        logged = _means(self._counts) | self._ours.scores
        show_to_callbacks(trainer, logged)
        if trainer.state.fn == "validate":  # `trainer.validate` returns what goes through Lightning's log.
            for name in (name for name in logged if name.startswith("val/")):
                LightningModule.log(self._recipe, name, logged[name])

    def on_validation_end(self, trainer: Trainer, _: LightningModule) -> None:
        logged, ours = _means(self._counts | self._recipe.tally.take()), self._ours.scores
        self._recipe.tally = self._training_tally
        show_to_callbacks(trainer, logged | ours)
        own = {
            f"val/own/{name[4:]}" if name in ours else name: value
            for name, value in logged.items()
            if name.startswith("val/")
        }
        self.result = replace(self._ours, scores=ours | own)


def _means(counts: dict[str, Count]) -> dict[str, float]:
    """By the name that the user gave, which a callback may monitor, and by the one that is stored."""
    means = {name.removeprefix(USERS): count.mean for name, count in counts.items()}
    return means | {f"val/{name.removeprefix('val/')}": value for name, value in means.items()}
