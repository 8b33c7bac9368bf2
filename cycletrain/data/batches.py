"""The batch that a recipe is handed, put together from one sampler or several."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from cycletrain.data.draws import Draws
from cycletrain.data.patches import PatchSampler
from cycletrain.images.pixels import Color, luma, standard_layout, trim

Degradation: TypeAlias = Callable[[Tensor, Draws], Tensor]
"""From RGB HR to RGB LR."""


class Pair(NamedTuple):
    """A batch: N x C x H x W values from 0 to 1."""

    lr: Tensor
    hr: Tensor


class Triple(NamedTuple):
    """A batch for learning a degradation. Both kinds of HR have the recipe's `margin` around them."""

    lr: Tensor
    hr: Tensor
    """As it was supplied, to teach the degenerator. In unpaired data it shows something other than `lr`."""
    extra_hr: Tensor
    """Zoomed and turned, to teach the generator."""


class Sampler(Protocol):
    def seek(self, step: int) -> None: ...

    def current(self) -> list[Tensor]: ...


class BatchSource(Protocol):
    steady: bool
    """Whether all batches so far have been tensors of the same shapes, so that a graph can read them."""

    def seek(self, step: int) -> None: ...

    def current(self) -> Any: ...


class StreamedBatches(BatchSource, Protocol):
    def loading(self, steps: range) -> Iterable[int]:
        """Yields each step once its batch is ready for `seek`."""
        ...


class Batches:
    steady = True

    def __init__(self, *samplers: Sampler) -> None:
        self._samplers = samplers

    def loading(self, steps: range) -> Iterable[int]:
        return steps

    def seek(self, step: int) -> None:
        for sampler in self._samplers:
            sampler.seek(step)

    def current(self) -> Sequence[Tensor]:
        images = [each for sampler in self._samplers for each in sampler.current()]
        return Pair(*images) if len(images) == 2 else Triple(*images)


class DegradingSampler:
    """Makes LR from RGB crops of HR that have `margin` LR pixels around them."""

    def __init__(
        self,
        crops: PatchSampler,
        degradation: Degradation,
        *,
        scale: int,
        color: Color,
        margin: int,
        seed: int,
        places: Tensor,
    ) -> None:
        self._crops, self._degradation, self._color = crops, degradation, color
        self._margins = margin, margin * scale
        self._step = places.new_zeros(())
        self._draws = Draws(seed, self._step, places)

    def seek(self, step: int) -> None:
        self._crops.seek(step)
        self._step.fill_(step)

    def current(self) -> list[Tensor]:
        (hr,) = self._crops.current()
        with torch.no_grad():
            pair = map(trim, (self._degradation(hr, self._draws), hr), self._margins)
        return [standard_layout(luma(images) if self._color == "luma" else images) for images in pair]
