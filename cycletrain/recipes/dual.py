"""One loss with two owners: dual regression (DRN, Guo et al. 2020)."""

from cycletrain.data.batches import Pair
from cycletrain.recipes.base.recipe import Recipe


class Dual(Recipe):
    """The generator's output must match HR, and must also lead the degenerator back to LR."""

    comparisons = {"generator": ("reconstruction",), "degenerator": ("reconstruction",)}

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        for lr, hr in self.parts(batch):
            restored_hr = self.generator(lr)
            cycled_lr = self.degenerator(restored_hr)
            primal = self.total("generator", reconstruction=(restored_hr, hr))
            dual = self.total("degenerator", reconstruction=(cycled_lr, lr))
            self.updater.backward(primal + dual, "generator", "degenerator")
        self.updater.step()
