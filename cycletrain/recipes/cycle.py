"""Two losses, two backward passes, one graph."""

from cycletrain.data.batches import Pair
from cycletrain.recipes.base.recipe import Recipe


class Cycle(Recipe):
    """The degenerator learns HR -> LR; the generator learns to undo it."""

    comparisons = {
        "generator": ("reconstruction", "cycle"),
        "degenerator": ("reconstruction", "cycle"),
    }

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        for lr, hr in self.parts(batch):
            fake_lr = self.degenerator(hr)
            restored_hr = self.generator(fake_lr)
            loss = self.total("degenerator", reconstruction=(fake_lr, lr), cycle=(restored_hr, hr))
            # The generator's loss goes back through restored_hr again.
            self.updater.backward(loss, "degenerator", retain_graph=True)

            cycled_lr = self.degenerator(restored_hr)
            loss = self.total("generator", reconstruction=(restored_hr, hr), cycle=(cycled_lr, lr))
            self.updater.backward(loss, "generator")

        # Both gradients were taken at the same weights; now both networks move.
        self.updater.step()
