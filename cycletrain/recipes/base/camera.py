"""What the recipes that learn a degradation share: the degenerator and the noise, acting as one camera."""

import torch
from torch import Tensor

from cycletrain.calibration.family import Family
from cycletrain.calibration.record import Calibration
from cycletrain.errors import require_counts
from cycletrain.images.pixels import trim
from cycletrain.recipes.base.recipe import Recipe


class CameraRecipe(Recipe):
    def __init__(self, margin: int = 3) -> None:
        super().__init__()
        require_counts(0, margin=margin)
        self.margin = margin
        self._family: Family | None = None

    def adopt(self, calibration: Calibration) -> None:
        """Before the first step of every launch."""
        self._family = Family(calibration) if calibration.variation else None

    def blur(self, hr: Tensor) -> Tensor:
        """The noiseless LR inside the margin, which keeps the degenerator's padding out of it."""
        return trim(self.degenerator(hr), self.margin)

    def learned_kernel(self) -> tuple[Tensor, ...]:
        kernel = getattr(self.degenerator, "kernel", None)
        return (kernel,) if isinstance(kernel, Tensor) else ()

    def add_noise(self, clean: Tensor, name: str) -> Tensor:
        """Each `name` has noise of its own."""
        white = self.draws(clean).normal(name, *clean.shape[1:]).to(clean.dtype)
        noise = self.noise(clean, white)
        self.tally.add({"noise/sigma": 255 * noise.detach().float().std()})
        return (clean + noise).clamp(0, 1)

    @torch.no_grad()
    def make_pair(self, extra_hr: Tensor) -> tuple[Tensor, Tensor]:
        """LR as the camera might give it, and what the generator should make of that."""
        clean = self.blur(extra_hr)
        scale = extra_hr.shape[-1] // (clean.shape[-1] + 2 * self.margin)
        target = trim(extra_hr, self.margin * scale)
        if self._family is not None:
            clean, target = self._family(clean, extra_hr, self.margin, self.draws(clean))
        return self.add_noise(clean, "extra"), target
