"""Ways of training a generator, each a short LightningModule with manual optimisation."""

from cycletrain.data.patches import Pair
from cycletrain.recipes.base import Recipe
from cycletrain.recipes.cycle import Cycle
from cycletrain.recipes.dual import Dual
from cycletrain.recipes.supervised import Supervised

__all__ = ["Cycle", "Dual", "Pair", "Recipe", "Supervised"]
