"""Two losses, two backward passes, one graph."""

import torch
from torch import Tensor

from cycletrain.data.augment import randomly_turned
from cycletrain.data.batches import Pair
from cycletrain.recipes.base.recipe import Recipe

Pairs = dict[str, tuple[Tensor, Tensor]]
"""Each (prediction, target), by the name that a loss term gives as its `of`."""


class Cycle(Recipe):
    """The generator G learns LR -> HR, the degenerator D learns HR -> LR, and each teaches the other.

    The config's loss terms choose among the pairs below. A forward pass that no term needs is skipped.
    """

    comparisons = {
        "generator": ("paired", "paired_cycle", "turned", "symmetry", "reconstruction", "cycle"),
        "degenerator": ("reconstruction", "paired_cycle", "cycle"),
    }

    def variant(self, step: int) -> str:
        return "plain"

    def training_step(self, batch: Pair) -> None:
        G, D = self.generator, self.degenerator
        for lr, hr in self.parts(batch):
            fake_lr = D(hr)
            for_g: Pairs = {}
            for_d: Pairs = {"reconstruction": (fake_lr, lr)}
            if self._uses("paired", "paired_cycle", "symmetry"):  # LR -> HR -> LR, from the real LR.
                enlarged = G(lr)
                for_g["paired"] = enlarged, hr
            if self._uses("paired_cycle"):
                for_g["paired_cycle"] = for_d["paired_cycle"] = D(enlarged), lr
            if self._uses("turned", "symmetry"):  # The same scenes, flipped or turned.
                turned_lr, turned_hr = self._turned_pair(lr, hr, fake_lr)
                for_g["turned"] = (output := G(turned_lr)), turned_hr
            if self._uses("symmetry"):
                for_g["symmetry"] = output, randomly_turned(enlarged, self.draws(lr))
            if self._uses("cycle") or self.terms_of("generator", "reconstruction"):  # HR -> LR -> HR -> LR.
                restored = G(fake_lr)
                for_g["reconstruction"] = for_d["cycle"] = restored, hr
                for_g["cycle"] = D(restored), lr

            # The generator's loss goes back through the same graph again.
            self.updater.backward(self.total("degenerator", **for_d), "degenerator", retain_graph=True)
            self.updater.backward(self.total("generator", **for_g), "generator")

        # Both gradients were taken at the same weights; now both networks move.
        self.updater.step()

    @torch.no_grad()
    def _turned_pair(self, lr: Tensor, hr: Tensor, fake_lr: Tensor) -> Pair:
        """The pair as the camera would have shot it, had the scene been flipped or turned.

        Turning the real LR would turn the camera's blur too. So D makes LR of the turned HR, and only
        what D cannot explain, such as noise, is taken from the real LR and turned.
        """
        draws = self.draws(lr)
        turned_hr = randomly_turned(hr, draws)
        return Pair(self.degenerator(turned_hr) + randomly_turned(lr - fake_lr, draws), turned_hr)

    def _uses(self, *pairs: str) -> bool:
        """Whether either network has a term on any of these pairs, at this step."""
        return any(
            self.terms_of(network, pair)
            for network, offered in self.comparisons.items()
            for pair in pairs
            if pair in offered
        )
