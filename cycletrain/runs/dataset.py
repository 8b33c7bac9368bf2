"""From the `data` settings to training batches and validation images."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cycletrain.data.augment import Variant, automatic_zooms, bicubic_variants, hr_variants, supplied_variants
from cycletrain.data.batches import Batches, Degradation, DegradingSampler, Sampler
from cycletrain.data.draws import Draws
from cycletrain.data.patches import PatchSampler
from cycletrain.errors import Refusal
from cycletrain.evaluation.protocol import at_8_bits
from cycletrain.images.pixels import ImagePair, Pixels, to_pixels, to_tensor
from cycletrain.recipes import Recipe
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


def load_dataset(settings: Settings, recipe: Recipe, device: torch.device) -> Dataset:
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

    samplers = _Samplers(settings, sources, device)
    if recipe.data_kind != "pairs":
        batches = Batches(*samplers.real(recipe.margin), samplers.extra(recipe.margin))
    else:
        batches = Batches(samplers.pairs() if degradation is None else samplers.degrading(degradation))
    return Dataset(batches, validation, learned, _describe(sources), _digest(settings, sources))


class _Samplers:
    def __init__(self, settings: Settings, sources: Sources, device: torch.device) -> None:
        self._settings, self._sources, self._device = settings, sources, device
        self._hr = [pair.hr for pair in sources.pairs]

    def pairs(self, **options: Any) -> Sampler:
        data, pairs = self._settings.data, self._sources.pairs
        flip = data.lr is None if data.flip == "auto" else data.flip
        if data.lr is not None:
            return self._crops(supplied_variants(pairs, flip), flip, **options)
        variants = bicubic_variants(pairs, self._settings.scale, self._zooms(self._hr), flip)
        return self._crops(variants, flip, **options)

    def real(self, margin: int) -> list[Sampler]:
        """What a degradation is learned from. Negatives would turn its noise's dependence on light around."""
        if not self._sources.unpaired_lr:
            return [self.pairs(margin=margin, invert=False)]
        flip = self._settings.data.flip is True
        lr = (Variant(image.pixels, None, flip) for image in self._sources.unpaired_lr)
        # Zoomed HR is sharper than the scenes behind the real LR, and the blur would grow to make up for it.
        hr = hr_variants(self._hr, self._settings.scale, [1], flip)
        return [
            self._crops(lr, flip, invert=False, stream=2),
            self._crops(hr, flip, invert=False, margin=margin),
        ]

    def extra(self, margin: int) -> Sampler:
        images = [image.pixels for image in self._sources.extra_hr]
        if self._sources.unpaired_lr or not images:
            images += self._hr
        return self._augmented_hr(images, margin=margin, stream=1)

    def degrading(self, degradation: Degradation) -> Sampler:
        settings, margin = self._settings, getattr(degradation, "margin", 0)
        return DegradingSampler(
            self._augmented_hr(self._hr, margin=margin, color="rgb"),
            degradation,
            scale=settings.scale,
            color=settings.color,
            margin=margin,
            seed=settings.seed,
            places=torch.arange(settings.batch_size, device=self._device),
        )

    def _augmented_hr(self, images: list[Pixels], **options: Any) -> PatchSampler:
        flip = self._settings.data.flip is not False
        return self._crops(
            hr_variants(images, self._settings.scale, self._zooms(images), flip), flip, **options
        )

    def _zooms(self, images: list[Pixels]) -> Sequence[float]:
        zooms = self._settings.data.zooms
        return automatic_zooms(images) if zooms == "auto" else zooms

    def _crops(self, variants: Iterable[Variant], flip: bool, **options: Any) -> PatchSampler:
        settings = self._settings
        return PatchSampler(
            variants,
            scale=settings.scale,
            patch_size=settings.patch_size,
            batch_size=settings.batch_size,
            flip=flip,
            seed=settings.seed,
            device=self._device,
            **{"color": settings.color, "invert": settings.data.invert, **options},
        )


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
    return " and ".join([f"{len(sources.pairs)} images", *(f"{n} {kind}" for kind, n in counts.items() if n)])


def _digest(settings: Settings, sources: Sources) -> str:
    listing = [
        settings.data.lr is None,
        *((pair.name, *pair.hr.shape[:2]) for pair in sources.pairs),
        *(("extra", image.name, *image.pixels.shape[:2]) for image in sources.extra_hr),
        *(("lr", image.name, *image.pixels.shape[:2]) for image in sources.unpaired_lr),
    ]
    return hashlib.sha256(repr(listing).encode()).hexdigest()
