"""The progress bar, and the clock behind `steps_per_second`."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from tqdm import tqdm

_WARM_UP_STEPS = 10


class ProgressBar:
    def __init__(self, step: int, steps: int) -> None:
        self._bar = tqdm(
            initial=step,
            total=steps,
            dynamic_ncols=True,
            # A log file gets a line now and then, not ten a second.
            mininterval=0.1 if sys.stderr.isatty() else 10,
            maxinterval=60,
            # Short enough that an 80-column terminal shows all four numbers.
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} {desc}",
        )
        self._started = False

    def advance(self) -> None:
        if not self._started:
            # The first step may have been compiled, and must not count towards the time that remains.
            self._bar.unpause()
            self._started = True
        self._bar.update()

    def show(self, values: Mapping[str, float]) -> None:
        parts = [
            f"{letter} loss={values[f'{prefix}/loss']:.4f} ssim={values[f'{prefix}/ssim']:.4f}"
            for letter, prefix in (("G", "train/generator"), ("D", "train/degenerator"))
            if f"{prefix}/ssim" in values
        ]
        self._bar.set_description_str("  ".join(parts), refresh=False)

    def close(self) -> None:
        self._bar.close()


class Stopwatch:
    """Times whole steps, with their logging, and without warm-up, validation or saving."""

    def __init__(self, device: torch.device, steps: int, seconds: float) -> None:
        self.steps, self.seconds = steps, seconds
        self._device = device
        self._warm_up = 0
        self._since: float | None = None

    def start(self, steps_to_make: int) -> None:
        self._warm_up = min(_WARM_UP_STEPS, steps_to_make // 2)
        self._since = None if self._warm_up else self._now()

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    def count_step(self) -> None:
        if self._since is not None:
            self.steps += 1
            return
        self._warm_up -= 1
        if not self._warm_up:
            self._since = self._now()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._since is not None:
            self.seconds += self._now() - self._since
        yield
        if self._since is not None:
            self._since = self._now()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
