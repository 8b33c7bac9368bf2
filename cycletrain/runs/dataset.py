"""From the `data` settings to training batches and validation images."""

import hashlib
import logging
from dataclasses import dataclass, replace

import torch

from cycletrain.data.batches import Batches, Degradation
from cycletrain.data.draws import Draws
from cycletrain.errors import Refusal
from cycletrain.evaluation.protocol import at_8_bits
from cycletrain.images.pixels import ImagePair, to_pixels, to_tensor
from cycletrain.recipes import Recipe
from cycletrain.runs.samplers import make_batches
from cycletrain.runs.settings import Settings
from cycletrain.runs.sources import Sources, read_sources
from cycletrain.runs.targets import build

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    batches: Batches
    validation: list[ImagePair]
    learned_validation: bool
    """There is no real LR to validate on, so the run's own degenerator is to make it."""
    description: str
    digest: str
    """Of the training images' names and sizes. Not of their pixels, which a new JPEG decoder may change."""


def load_dataset(settings: Settings, recipe: Recipe, device: torch.device, places: range) -> Dataset:
    """`places` are this rank's slice of each batch."""
    degradation = _degradation(settings, device)
    sources = read_sources(settings, recipe.data_kind)
    validation = [
        at_8_bits(pair, settings.scale, bicubic=not sources.real_validation) for pair in sources.validation
    ]
    if degradation is not None and not sources.real_validation:
        validation = [_degraded(pair, place, degradation, device) for place, pair in enumerate(validation)]
    learned = recipe.data_kind == "unpaired" and settings.data.lr is not None and not sources.real_validation
    if learned:
        logger.warning(
            "Without data.val_hr and data.val_lr, validation scores LR that the run's own degenerator makes. "
            "That shows the generator's progress, and not whether the degenerator is right."
        )

    batches = make_batches(settings, sources, recipe, degradation, device, places)
    return Dataset(batches, validation, learned, _describe(sources), _digest(settings, sources))


def _degradation(settings: Settings, device: torch.device) -> Degradation | None:
    if settings.degradation is None:
        return None
    degradation = build(settings.degradation, "degradation")
    hr = torch.full((1, 3, *[settings.patch_size * settings.scale] * 2), 0.5, device=device)
    task = (
        f"degradation must turn HR of shape {tuple(hr.shape)} into LR of {settings.patch_size} pixels a side"
    )
    try:
        found = tuple(degradation.to(device)(hr, Draws(0, 0, torch.arange(1, device=device))).shape)
    except Exception as error:
        raise Refusal(f"{task}, but raised {error!r}.") from error
    if found != (1, 3, settings.patch_size, settings.patch_size):
        raise Refusal(f"{task}, but returned {found}.")
    return degradation


def _degraded(pair: ImagePair, place: int, degradation: Degradation, device: torch.device) -> ImagePair:
    """The same LR whatever the run's seed, so that runs can be compared."""
    draws = Draws(0, 0, torch.tensor([place], device=device)).within("validation")
    with torch.no_grad():
        return replace(pair, lr=to_pixels(degradation(to_tensor(pair.hr, "rgb").to(device), draws)))


def _describe(sources: Sources) -> str:
    counts = {"extra HR": len(sources.extra_hr), "unrelated LR": len(sources.unpaired_lr)}
    return " and ".join([f"{len(sources.hr)} images", *(f"{n} {kind}" for kind, n in counts.items() if n)])


def _digest(settings: Settings, sources: Sources) -> str:
    listing = [
        settings.data.lr is None,
        *((image.name, *image.size) for image in sources.hr),
        *(("extra", image.name, *image.size) for image in sources.extra_hr),
        *(("lr", image.name, *image.size) for image in sources.unpaired_lr),
    ]
    return hashlib.sha256(repr(listing).encode()).hexdigest()
