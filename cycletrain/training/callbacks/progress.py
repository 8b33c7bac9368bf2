"""The progress bar, and the clock behind `steps_per_second`."""

import sys
import time
from typing import Any

import torch
from lightning.pytorch import Trainer
from tqdm import tqdm

from cycletrain.training.callbacks.after_step import AfterStepCallback
from cycletrain.training.callbacks.metrics import LogMetrics

_WARM_UP_STEPS = 10


class ShowProgress(AfterStepCallback):
    """Draws the progress bar, with each network's loss and SSIM."""

    def __init__(self, metrics: LogMetrics) -> None:
        self._metrics = metrics
        self._bar: tqdm[Any] | None = None

    def before_first_step(self, trainer: Trainer) -> None:
        self._first_step = trainer.global_step + 1
        self._bar = tqdm(
            initial=trainer.global_step,
            total=trainer.max_steps,
            dynamic_ncols=True,
            # A log file gets a line now and then, not ten a second.
            mininterval=0.1 if sys.stderr.isatty() else 10,
            maxinterval=60,
            # Short enough that an 80-column terminal shows all four numbers.
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} {desc}",
        )

    def after_step(self, trainer: Trainer) -> None:
        assert self._bar is not None
        if trainer.global_step == self._first_step:
            self._bar.unpause()  # The first step may have been compiled, and says nothing of the time left.
        if row := self._metrics.row_of(trainer.global_step):
            parts = [
                f"{letter} loss={row.values[f'{prefix}/loss']:.4f} ssim={row.values[f'{prefix}/ssim']:.4f}"
                for letter, prefix in (("G", "train/generator"), ("D", "train/degenerator"))
                if f"{prefix}/ssim" in row.values
            ]
            self._bar.set_description_str("  ".join(parts), refresh=False)
        self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


class Stopwatch:
    """Times whole steps, with their logging, and without warm-up, validation or saving."""

    def __init__(self, device: torch.device, steps: int, seconds: float) -> None:
        self.steps, self.seconds = steps, seconds
        self._device = device
        self._warm_up = 0
        self._since: float | None = None

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    def expect(self, steps_to_make: int) -> None:
        self._warm_up = min(_WARM_UP_STEPS, steps_to_make // 2)

    def run(self) -> None:
        if self._since is None and not self._warm_up:
            self._since = self._now()

    def pause(self) -> None:
        if self._since is not None:
            self.seconds, self._since = self.seconds + self._now() - self._since, None

    def count_step(self) -> None:
        if self._warm_up:
            self._warm_up -= 1
        else:
            self.steps += 1

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
