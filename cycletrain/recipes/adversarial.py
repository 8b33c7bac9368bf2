"""A generator against a critic, in turns."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cycletrain.data.batches import Pair
from cycletrain.recipes.base import Recipe
from cycletrain.recipes.critique import CRITIC_PAIRS, critic_loss, verdict


class Adversarial(Recipe):
    """The critic learns to tell the generator's HR from the real; the generator learns to fool it."""

    comparisons = {"generator": ("reconstruction", "scores"), "critic": CRITIC_PAIRS}

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        generate = self.once(self.generator)
        for lr, hr in self.parts(batch):
            restored_hr, hr = self._off_grid(lr, generate(lr), hr)
            self.updater.backward(critic_loss(self, restored_hr, hr), "critic")
        self.updater.step()

        # The critic has moved, so it judges afresh.
        for lr, hr in self.parts(batch):
            restored_hr, hr = self._off_grid(lr, generate(lr), hr)
            scores = verdict(self, "generator", restored_hr, hr)
            loss = self.total("generator", reconstruction=(restored_hr, hr), scores=scores)
            self.updater.backward(loss, "generator")
        self.updater.step()

    def _off_grid(self, lr: Tensor, *batches: Tensor) -> Iterator[Tensor]:
        """Crops that start anywhere in an LR pixel. A strided network that always met the same phase
        would teach the generator a grid."""
        scale = batches[0].shape[-1] // lr.shape[-1]
        starts = (self.draws(lr).uniform("start", 2, 1) * scale).long()
        for images in batches:
            for axis, start in zip((2, 3), starts.unbind(1), strict=True):
                kept = start + torch.arange(images.shape[axis] - scale, device=images.device)
                images = images.take_along_dim(kept[:, None].unsqueeze(5 - axis), axis)
            yield images
