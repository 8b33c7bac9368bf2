"""The GAN step of BasicSR, which ESRGAN, Real-ESRGAN and traiNNer-redux train with."""

from cycletrain.data.batches import Pair
from cycletrain.images.unsharp import unsharp_mask
from cycletrain.losses.arguments import flag
from cycletrain.losses.whole_batch import over_whole_batch
from cycletrain.recipes.base.average import with_average
from cycletrain.recipes.base.critic import log_scores, verdict
from cycletrain.recipes.base.recipe import Recipe


class ESRGAN(Recipe):
    """The generator and the critic both learn from the weights that the step began with.

    With `sharpen_real`, the critic's real images are sharpened. With `relativistic`, the critic's terms get
    each score less the mean score of the other side. As in BasicSR, no gradient flows through those means;
    `CriticLoss(relativistic=True)` has the whole gradient.
    """

    comparisons = {"generator": ("reconstruction", "scores", "with_average"), "critic": ("scores",)}

    def __init__(self, relativistic: bool = False, sharpen_real: bool = False) -> None:
        super().__init__()
        self.relativistic = flag("relativistic", relativistic)
        self.sharpen_real = flag("sharpen_real", sharpen_real)

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        for lr, hr in self.parts(batch):
            restored_hr = self.generator(lr)
            real_hr = unsharp_mask(hr) if self.sharpen_real else hr
            scores = verdict(self, "generator", restored_hr, real_hr)
            averaged = with_average(self, lr, restored_hr, hr)
            loss = self.total("generator", reconstruction=(restored_hr, hr), scores=scores, **averaged)
            self.updater.backward(loss, "generator")

            # In BasicSR's order, because spectral norm refines its estimate at each forward pass.
            real = self.critic(real_hr)
            fake = self.critic(restored_hr.detach())
            log_scores(self, fake, real)
            if self.relativistic:
                fake_mean, real_mean = (
                    over_whole_batch(side.detach().float().mean()) for side in (fake, real)
                )
                fake, real = fake - real_mean, real - fake_mean
            self.updater.backward(self.total("critic", scores=(fake, real)), "critic")
        self.updater.step()
