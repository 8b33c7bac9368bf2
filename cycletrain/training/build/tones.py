"""Fitting a recipe's `ToneCurves` to its training images."""

import logging
from collections.abc import Iterable

from torch import Tensor

from cycletrain.recipes import Recipe, ToneCurves
from cycletrain.recipes.base.tones import tones_of

logger = logging.getLogger(__name__)

IMAGES_FOR_TONES = 200


def fit_tones(recipe: Recipe, lr: Iterable[Tensor], hr: Iterable[Tensor]) -> None:
    """The images, each 1 x C x H x W, are read only if the recipe has curves to fit."""
    found = [module for module in recipe.modules() if isinstance(module, ToneCurves) and module.match]
    if not found:
        return
    sides = list(map(tones_of, lr)), list(map(tones_of, hr))
    for curves in found:
        curves.fit(*sides)
        if curves.amount:
            logger.info("The two sets' tones are matched by %.0f%%.", 100 * curves.amount)
        else:
            logger.info(
                "The two sets' tones differ no more than their scenes do, so they are kept. To match them "
                "all the same, set recipe.match_tones=true."
            )
