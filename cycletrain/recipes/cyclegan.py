"""CycleGAN (Zhu et al. 2017), written with the public API alone."""

from cycletrain.recipes import ImageHistory, Pair, Recipe


class CycleGAN(Recipe):
    """The generator maps the domain in data.lr to that in data.hr, and the degenerator maps it back."""

    comparisons = {
        "generator": ("scores", "cycle", "identity"),
        "degenerator": ("scores", "cycle", "identity"),
        "critic": ("scores",),
        "lr_critic": ("scores",),
    }
    data_kind = "domains"

    def __init__(self, history: int = 50) -> None:
        super().__init__()
        self.past_hr, self.past_lr = ImageHistory(history), ImageHistory(history)

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        forth, back = self.generator, self.degenerator
        for lr, hr in self.parts(batch):
            fake_hr, fake_lr = forth(lr), back(hr)
            # Each should leave alone an image that is in its target domain already.
            same_hr = (forth(hr), hr) if self.terms_of("generator", "identity") else ()
            same_lr = (back(lr), lr) if self.terms_of("degenerator", "identity") else ()
            scores_hr, scores_lr = self.critic(fake_hr), self.lr_critic(fake_lr)
            one = self.total("generator", scores=scores_hr, cycle=(back(fake_hr), lr), identity=same_hr)
            other = self.total("degenerator", scores=scores_lr, cycle=(forth(fake_lr), hr), identity=same_lr)
            self.updater.backward(one + other, "generator", "degenerator")

            seen_hr = self.past_hr(fake_hr, self.draws(hr).within("hr"))
            seen_lr = self.past_lr(fake_lr, self.draws(lr).within("lr"))
            loss = self.total("critic", scores=(self.critic(seen_hr), self.critic(hr)))
            self.updater.backward(loss, "critic")
            loss = self.total("lr_critic", scores=(self.lr_critic(seen_lr), self.lr_critic(lr)))
            self.updater.backward(loss, "lr_critic")
        # The critics learn from fakes made before the update, so all four networks can move at once.
        self.updater.step()
