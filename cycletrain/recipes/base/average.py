"""What the losses that consult the generator's moving average are given."""

import torch
from torch import Tensor

from cycletrain.errors import Refusal
from cycletrain.recipes.base.recipe import Recipe


def with_average(
    recipe: Recipe, lr: Tensor, prediction: Tensor, target: Tensor
) -> dict[str, tuple[Tensor, ...]]:
    """The keyword for `total`: the pair, and the moving average's output. Empty if no term would read it."""
    offered = "with_average" in recipe.comparisons["generator"]  # A subclass may have its own comparisons.
    terms = recipe.terms_of("generator", "with_average") if offered else []
    if not terms:
        return {}
    if recipe.average is None:
        raise Refusal(
            f"losses.generator.{terms[0].name} is of with_average, but the generator has no moving average. "
            "Set ema_decay, such as 0.999."
        )
    with torch.no_grad():
        return {"with_average": (prediction, target, recipe.average.network(lr))}
