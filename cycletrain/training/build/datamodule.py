"""A run's data as a LightningDataModule."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Tensor

from cycletrain.engine.internals import tree_map_only
from cycletrain.engine.lightning import callbacks_of
from cycletrain.training.build.job import Job
from cycletrain.training.build.plugins import AROUND_THE_STEP, WITH_A_VALIDATION_BATCH, written
from cycletrain.training.strategy import RunsRecipeSteps


class RecipeData(LightningDataModule):
    """One epoch that holds all of the run's batches. Each depends only on the seed and on its step."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def train_dataloader(self) -> "_TrainingBatches":
        return _TrainingBatches(self)

    def val_dataloader(self) -> "_ValidationBatches":
        return _ValidationBatches(self)

    def training_batches(self) -> Iterator[Any]:
        batches, trainer = self._job.data.batches, self.trainer
        drawn_in_step = trainer and isinstance(trainer.strategy, RunsRecipeSteps)
        wanted = not drawn_in_step or self._is_shown_to(AROUND_THE_STEP)
        steps = range(trainer.global_step if trainer else 0, len(self.train_dataloader()))
        for step in batches.loading(steps):
            if wanted:
                batches.seek(step)
            yield tree_map_only(Tensor, Tensor.clone, batches.current()) if wanted else _DrawnInStep()

    def validation_batches(self) -> Iterator[Any]:
        """Each whole image or item, as a batch of one. They are read only if some hook takes them."""
        if self._is_shown_to(WITH_A_VALIDATION_BATCH):
            yield from self._job.data.validation_batches()

    def _is_shown_to(self, hooks: tuple[str, ...]) -> bool:
        trainer = self.trainer
        return trainer is None or bool(written([trainer.lightning_module, *callbacks_of(trainer)], hooks))


class _DrawnInStep:
    """Stands for a batch that no hook looks at, and that our strategy draws inside the step."""


class _TrainingBatches:
    def __init__(self, data: RecipeData) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data._job.start.settings.steps

    def __iter__(self) -> Iterator[Any]:
        return self._data.training_batches()

    # These tell Lightning that it may resume in mid-epoch. The step's number is all the state there is.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _ValidationBatches:
    """It has no length, which Lightning would compare with that on ranks that do not validate."""

    def __init__(self, data: RecipeData) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Any]:
        return self._data.validation_batches()
