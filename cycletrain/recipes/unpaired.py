"""A degradation learned without any pair: four optimisers, two updates, one loss scale."""

from cycletrain.data.batches import Triple
from cycletrain.recipes.base.camera import CameraRecipe
from cycletrain.recipes.base.critic import CRITIC_PAIRS, critic_loss, verdict


class Unpaired(CameraRecipe):
    """Blur and noise learn to make LR that passes for the real. The generator learns to undo both."""

    comparisons = {
        "generator": ("reconstruction", "cycle"),
        "degenerator": ("distribution", "scores"),
        "noise": (),
        "critic": CRITIC_PAIRS,
    }
    data_kind = "unpaired"
    critic_sees = "lr"

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Triple) -> None:
        # The degradation is small, and its statistics are the whole batch's, so it takes no micro-batches.
        fake_lr = self.add_noise(self.blur(batch.hr), "judged")
        self.updater.backward(critic_loss(self, fake_lr, batch.lr), "critic")
        self.updater.step()

        scores = verdict(self, "degenerator", fake_lr, batch.lr)
        loss = self.total("degenerator", distribution=(fake_lr, batch.lr), scores=scores)
        self.updater.backward(loss, "degenerator", "noise")

        for lr, _, extra_hr in self.parts(batch):
            # HR -> LR -> HR, and the real LR -> HR -> LR.
            made_lr, made_hr = self.make_pair(extra_hr)
            cycle = (self.degenerator(self.generator(lr)), lr) if self.terms_of("generator", "cycle") else ()
            loss = self.total("generator", reconstruction=(self.generator(made_lr), made_hr), cycle=cycle)
            self.updater.backward(loss, "generator")
        self.updater.step()
