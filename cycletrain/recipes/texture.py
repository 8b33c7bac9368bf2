"""A GAN for small budgets: the critic compares two versions of the detail that bicubic lacks."""

import torch.nn.functional as F

from cycletrain.data.batches import Pair
from cycletrain.recipes.base.critic import critic_loss_of_scores
from cycletrain.recipes.base.recipe import Recipe


class Texture(Recipe):
    """Each score is taken relative to that of the same patch's other version, so the scene cancels."""

    comparisons = {"generator": ("reconstruction", "scores"), "critic": ("scores",)}

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        for lr, hr in self.parts(batch):
            restored_hr = self.generator(lr)
            # The critic sees detail on mid-grey.
            coarse = F.interpolate(lr, hr.shape[-2:], mode="bicubic") - 0.5
            lead = self.critic(hr - coarse) - self.critic(restored_hr - coarse)
            scores = -lead, lead
            self.updater.backward(critic_loss_of_scores(self, scores), "critic", retain_graph=True)

            loss = self.total("generator", reconstruction=(restored_hr, hr), scores=scores)
            self.updater.backward(loss, "generator")
        # Both move at once, so one pass through the critic serves both.
        self.updater.step()
