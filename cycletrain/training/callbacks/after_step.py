"""A callback with two hooks that Lightning lacks."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class AfterStepCallback(Callback):
    """Acts once a step is wholly over: after the user's hooks, and after its validation if it has one.

    Lightning calls a module's hooks after those of all callbacks, so a checkpoint that is saved in
    `on_train_batch_end` would miss what the recipe does there. The first moment after them is the start of
    the next batch, or the end of the epoch.
    """

    _starting = _stepped = False

    def before_first_step(self, trainer: Trainer) -> None:
        """Called after the sanity check and every `on_train_start`."""

    def after_step(self, trainer: Trainer) -> None:
        """Called once for each step. `trainer.global_step` counts that step."""

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._starting, self._stepped = True, False

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._catch_up(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._stepped = True

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._catch_up(trainer)

    def _catch_up(self, trainer: Trainer) -> None:
        starting, stepped, self._starting, self._stepped = self._starting, self._stepped, False, False
        if starting:
            self.before_first_step(trainer)
        if stepped:
            self.after_step(trainer)
