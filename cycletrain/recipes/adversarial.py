"""A generator against a critic, in turns."""

from cycletrain.data.batches import Pair
from cycletrain.recipes.base.average import with_average
from cycletrain.recipes.base.critic import CRITIC_PAIRS, critic_loss, verdict
from cycletrain.recipes.base.recipe import Recipe


class Adversarial(Recipe):
    """The critic learns to tell the generator's HR from the real; the generator learns to fool it."""

    comparisons = {"generator": ("reconstruction", "scores", "with_average"), "critic": CRITIC_PAIRS}

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        generate = self.once(self.generator)
        for lr, hr in self.parts(batch):
            self.updater.backward(critic_loss(self, generate(lr), hr), "critic")
        self.updater.step()

        # The critic has moved, so it judges afresh.
        for lr, hr in self.parts(batch):
            restored_hr = generate(lr)
            scores = verdict(self, "generator", restored_hr, hr)
            averaged = with_average(self, lr, restored_hr, hr)
            loss = self.total("generator", reconstruction=(restored_hr, hr), scores=scores, **averaged)
            self.updater.backward(loss, "generator")
        self.updater.step()
