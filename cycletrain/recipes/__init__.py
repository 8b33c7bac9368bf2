"""Ways of training coupled networks, each a short LightningModule with manual optimisation."""

from cycletrain.data.batches import Pair
from cycletrain.recipes.base.history import ImageHistory
from cycletrain.recipes.base.recipe import Recipe
from cycletrain.recipes.base.tones import ToneCurves

# isort: split
from cycletrain.recipes.adversarial import Adversarial
from cycletrain.recipes.cycle import Cycle
from cycletrain.recipes.cyclegan import CycleGAN
from cycletrain.recipes.dual import Dual
from cycletrain.recipes.esrgan import ESRGAN
from cycletrain.recipes.few_pairs import FewPairs
from cycletrain.recipes.supervised import Supervised
from cycletrain.recipes.texture import Texture
from cycletrain.recipes.unpaired import Unpaired

__all__ = [
    "ESRGAN",
    "Adversarial",
    "Cycle",
    "CycleGAN",
    "Dual",
    "FewPairs",
    "ImageHistory",
    "Pair",
    "Recipe",
    "Supervised",
    "Texture",
    "ToneCurves",
    "Unpaired",
]
