"""One network and one loss: the baseline for every claim."""

from cycletrain.data.batches import Pair
from cycletrain.recipes.base.average import with_average
from cycletrain.recipes.base.recipe import Recipe


class Supervised(Recipe):
    """The generator learns LR -> HR from the pairs alone."""

    comparisons = {"generator": ("reconstruction", "with_average")}

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        for lr, hr in self.parts(batch):
            restored_hr = self.generator(lr)
            averaged = with_average(self, lr, restored_hr, hr)
            loss = self.total("generator", reconstruction=(restored_hr, hr), **averaged)
            self.updater.backward(loss, "generator")
        self.updater.step()
