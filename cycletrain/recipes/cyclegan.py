"""CycleGAN (Zhu et al. 2017), written with the public API alone."""

from typing import Literal

from torch import Tensor

from cycletrain.recipes import ImageHistory, Pair, Recipe, ToneCurves


class CycleGAN(Recipe):
    """The generator maps the domain in data.lr to that in data.hr, and the degenerator maps it back."""

    comparisons = {
        "generator": ("scores", "cycle", "identity", "tones"),
        "degenerator": ("scores", "cycle", "identity", "tones"),
        "critic": ("scores",),
        "lr_critic": ("scores",),
    }
    data_kind = "domains"

    def __init__(self, history: int = 50, match_tones: bool | Literal["auto"] = False) -> None:
        super().__init__()
        self.past_hr, self.past_lr = ImageHistory(history), ImageHistory(history)
        self.tones = ToneCurves(match_tones)

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        for lr, hr in self.parts(batch):
            fake_hr, fake_lr = self.generator(lr), self.degenerator(hr)
            toned_lr, toned_hr = self.tones.as_hr(lr), self.tones.as_lr(hr)
            # Given its target domain in the other's tones, each should restore the tones and do no more.
            same_hr = (self.generator(toned_hr), hr) if self.terms_of("generator", "identity") else ()
            same_lr = (self.degenerator(toned_lr), lr) if self.terms_of("degenerator", "identity") else ()
            scores_hr, scores_lr = self.critic(fake_hr), self.lr_critic(fake_lr)
            forth = self.total(
                "generator",
                scores=scores_hr,
                cycle=(self.degenerator(fake_hr), lr),
                identity=same_hr,
                tones=_mean_colours(fake_hr, toned_lr),
            )
            back = self.total(
                "degenerator",
                scores=scores_lr,
                cycle=(self.generator(fake_lr), hr),
                identity=same_lr,
                tones=_mean_colours(fake_lr, toned_hr),
            )
            self.updater.backward(forth + back, "generator", "degenerator")

            seen_hr = self.past_hr(fake_hr, self.draws(hr).within("hr"))
            seen_lr = self.past_lr(fake_lr, self.draws(lr).within("lr"))
            loss = self.total("critic", scores=(self.critic(seen_hr), self.critic(hr)))
            self.updater.backward(loss, "critic")
            loss = self.total("lr_critic", scores=(self.lr_critic(seen_lr), self.lr_critic(lr)))
            self.updater.backward(loss, "lr_critic")
        # The critics learn from fakes made before the update, so all four networks can move at once.
        self.updater.step()


def _mean_colours(*patches: Tensor) -> tuple[Tensor, ...]:
    return tuple(images.mean((2, 3)) for images in patches)
