"""A degradation learned from a few real pairs, and used to make many."""

import torch

from cycletrain.data.batches import Triple
from cycletrain.errors import Refusal, require_counts
from cycletrain.images.pixels import trim
from cycletrain.recipes.base import Recipe
from cycletrain.recipes.camera import add_noise, blur, kernel_of, make_pair


class FewPairs(Recipe):
    """The degenerator learns the blur, and the noise network what is left. The generator undoes both."""

    comparisons = {
        "generator": ("reconstruction",),
        "degenerator": ("reconstruction", "kernel"),
        "noise": ("residual",),
    }
    data_kind = "few_pairs"

    def __init__(self, real_share: float = 0.05, margin: int = 3) -> None:
        super().__init__()
        require_counts(0, margin=margin)
        if not isinstance(real_share, int | float) or not 0 <= real_share <= 1:
            raise Refusal(f"real_share is {real_share!r}, but must be from 0 to 1.")
        self.real_share, self.margin = real_share, margin

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Triple) -> None:
        # The degradation is small, and its statistics are the whole batch's, so it takes no micro-batches.
        clean = blur(self, batch.hr)
        loss = self.total("degenerator", reconstruction=(clean, batch.lr), kernel=kernel_of(self))
        self.updater.backward(loss, "degenerator")

        # A pixel loss would average the noise away, so it is matched by its statistics.
        clean = clean.detach()
        loss = self.total("noise", residual=(add_noise(self, clean, "pairs"), batch.lr, clean))
        self.updater.backward(loss, "noise")

        for lr, hr, extra_hr in self.parts(batch):
            made_lr, made_hr = make_pair(self, extra_hr)
            real = self.draws(lr).uniform("real", 1, 1, 1) < self.real_share
            hr = trim(hr, (hr.shape[-1] - made_hr.shape[-1]) // 2)
            lr, hr = torch.where(real, lr, made_lr), torch.where(real, hr, made_hr)
            loss = self.total("generator", reconstruction=(self.generator(lr), hr))
            self.updater.backward(loss, "generator")
        self.updater.step()
