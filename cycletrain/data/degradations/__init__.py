"""Synthetic degradations: LR images made from HR ones on their device, with a random recipe for each."""

from cycletrain.data.degradations.blur import Blur
from cycletrain.data.degradations.jpeg import Jpeg
from cycletrain.data.degradations.noise import Noise
from cycletrain.data.degradations.pipeline import Pipeline
from cycletrain.data.degradations.resample import Resample

__all__ = ["Blur", "Jpeg", "Noise", "Pipeline", "Resample"]
