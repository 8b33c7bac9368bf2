"""A degradation learned from a few real pairs, and used to make many."""

from typing import Literal

import torch
from torch import Tensor

from cycletrain.calibration.record import Calibration
from cycletrain.data.augment import randomly_turned
from cycletrain.data.batches import Triple
from cycletrain.errors import Refusal
from cycletrain.images.pixels import trim
from cycletrain.recipes.base.camera import CameraRecipe

_UNCALIBRATED_SHARE = 0.05


class FewPairs(CameraRecipe):
    """The degenerator learns the blur, and the noise network what is left. The generator undoes both."""

    comparisons = {
        "generator": ("reconstruction",),
        "degenerator": ("reconstruction", "kernel"),
        "noise": ("residual",),
    }
    data_kind = "few_pairs"

    def __init__(self, real_share: float | Literal["auto"] = "auto", margin: int = 3) -> None:
        super().__init__(margin)
        if real_share != "auto" and not (isinstance(real_share, int | float) and 0 <= real_share <= 1):
            raise Refusal(f"real_share is {real_share!r}, but must be auto, or from 0 to 1.")
        self.real_share = _UNCALIBRATED_SHARE if real_share == "auto" else real_share
        self._chooses_share, self._turns = real_share == "auto", False

    def adopt(self, calibration: Calibration) -> None:
        super().adopt(calibration)
        self._turns = calibration.symmetric
        if self._chooses_share:
            self.real_share = calibration.real_share

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Triple) -> None:
        # The degradation is small, and its statistics are the whole batch's, so it takes no micro-batches.
        clean = self.blur(batch.hr)
        loss = self.total("degenerator", reconstruction=(clean, batch.lr), kernel=self.learned_kernel())
        self.updater.backward(loss, "degenerator")

        # A pixel loss would average the noise away, so it is matched by its statistics.
        clean = clean.detach()
        loss = self.total("noise", residual=(self.add_noise(clean, "pairs"), batch.lr, clean))
        self.updater.backward(loss, "noise")

        for lr, hr, extra_hr in self.parts(batch):
            made_lr, made_hr = self.make_pair(extra_hr)
            real = self.draws(lr).uniform("real", 1, 1, 1) < self.real_share
            lr, hr = self._turned(lr), self._turned(trim(hr, (hr.shape[-1] - made_hr.shape[-1]) // 2))
            lr, hr = torch.where(real, lr, made_lr), torch.where(real, hr, made_hr)
            loss = self.total("generator", reconstruction=(self.generator(lr), hr))
            self.updater.backward(loss, "generator")
        self.updater.step()

    def _turned(self, patches: Tensor) -> Tensor:
        """In one of eight ways, if the camera would not show it."""
        return randomly_turned(patches, self.draws(patches)) if self._turns else patches
