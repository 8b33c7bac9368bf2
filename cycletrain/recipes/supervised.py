"""One network and one loss: the baseline for every claim."""

from cycletrain.data.batches import Pair
from cycletrain.recipes.base.recipe import Recipe


class Supervised(Recipe):
    """The generator learns LR -> HR from the pairs alone."""

    comparisons = {"generator": ("reconstruction",)}

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        for lr, hr in self.parts(batch):
            loss = self.total("generator", reconstruction=(self.generator(lr), hr))
            self.updater.backward(loss, "generator")
        self.updater.step()
