"""Bugs in what a loss term is given, or in what is done with its value."""

from cycletrain.bugs.live.fault import Fault


class WrongSign(Fault):
    """The generator minimises SSIM, in place of 1 - SSIM."""

    needs = "a generator with a loss term"

    def install(self) -> None:
        for term in self.term_of("generator", "SSIMLoss"):
            self.wrap_term(term, lambda compute, images: 1 - compute(*images))


class UnusedTerm(Fault):
    """The generator's L1 term is computed and logged, and no backward reaches it."""

    needs = "a generator with at least two loss terms"

    def install(self) -> None:
        for term in self.term_of("generator", "L1"):
            if len(self.recipe.network_setups["generator"].terms) > 1:
                self.wrap_term(term, lambda compute, images: compute(*images).detach())


class Broadcast(Fault):
    """The generator's L1 term sets each output against every target of the batch."""

    needs = "a generator with an L1 term"

    def install(self) -> None:
        for term in self.term_of("generator", "L1"):
            if type(term.loss).__name__ == "L1":
                self.wrap_term(term, lambda _, images: (images[0][:, None] - images[1]).abs().mean())


class SquashedScores(Fault):
    """The critic's scores go through a sigmoid, into losses that expect logits."""

    needs = "a critic, as in recipe=adversarial"

    def install(self) -> None:
        for setup in self.recipe.network_setups.values():
            for term in (each for each in setup.terms if each.of == "scores"):
                self.wrap_term(term, lambda compute, scores: compute(*(each.sigmoid() for each in scores)))
