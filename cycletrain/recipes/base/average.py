"""What the losses that consult the generator's moving average are given."""

import torch
from torch import Tensor

from cycletrain.errors import Refusal
from cycletrain.recipes.base.recipe import Recipe


def with_average(recipe: Recipe, lr: Tensor, prediction: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """The pair, followed by the moving average's output for `lr`. It is empty if no term would read it."""
    terms = recipe.terms_of("generator", "with_average")
    if not terms:
        return ()
    if recipe.average is None:
        raise Refusal(
            f"losses.generator.{terms[0].name} is of with_average, but the generator has no moving average. "
            "Set ema_decay, such as 0.999."
        )
    with torch.no_grad():
        return prediction, target, recipe.average.network(lr)
