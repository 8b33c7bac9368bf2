"""Ways of training a generator, each a short LightningModule with manual optimisation."""

from cycletrain.data.batches import Pair
from cycletrain.recipes.adversarial import Adversarial
from cycletrain.recipes.base import Recipe
from cycletrain.recipes.cycle import Cycle
from cycletrain.recipes.dual import Dual
from cycletrain.recipes.few_pairs import FewPairs
from cycletrain.recipes.supervised import Supervised
from cycletrain.recipes.unpaired import Unpaired

__all__ = ["Adversarial", "Cycle", "Dual", "FewPairs", "Pair", "Recipe", "Supervised", "Unpaired"]
