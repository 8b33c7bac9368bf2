"""Which crops of which images make up a recipe's batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from cycletrain.config.settings import Settings
from cycletrain.data.augment import Variant, automatic_zooms, bicubic_variants, hr_variants, supplied_variants
from cycletrain.data.batches import Batches, Degradation, DegradingSampler, Sampler
from cycletrain.data.cache import cached_pool
from cycletrain.data.patches import Flip, PatchSampler
from cycletrain.data.pool import Pool, pool_in_memory
from cycletrain.data.source import Source
from cycletrain.images.pixels import Color
from cycletrain.recipes import Recipe
from cycletrain.training.build.sources import Sources, cache_dir, pixel_count


def make_batches(
    settings: Settings,
    sources: Sources,
    recipe: Recipe,
    degradation: Degradation | None,
    device: torch.device,
    places: range,
) -> Batches:
    samplers = _Samplers(settings, sources, device, places)
    if recipe.data_kind == "domains":
        return Batches(*samplers.real(0))
    if recipe.data_kind != "pairs":
        return Batches(*samplers.real(recipe.margin), samplers.extra(recipe.margin))
    return Batches(samplers.pairs() if degradation is None else samplers.degrading(degradation))


class _Samplers:
    def __init__(self, settings: Settings, sources: Sources, device: torch.device, places: range) -> None:
        self._settings, self._sources, self._device, self._places = settings, sources, device, places

    def pairs(self, **options: Any) -> Sampler:
        data, scale, sources = self._settings.data, self._settings.scale, self._sources.hr
        flip = self._flip(auto=data.lr is None)
        turn = flip is True
        zooms = self._zooms(sources) if data.lr is None else None

        def variants(source: Source) -> Iterable[Variant]:
            pairs = [source.pair(scale)]
            return (
                supplied_variants(pairs, turn)
                if zooms is None
                else bicubic_variants(pairs, scale, zooms, turn)
            )

        return self._crops(self._pool(sources, variants, ("pairs", zooms, turn)), flip, **options)

    def real(self, margin: int) -> list[Sampler]:
        """What a degradation is learned from. Negatives would turn its noise's dependence on light around."""
        if not self._sources.unpaired_lr:
            return [self.pairs(margin=margin, invert=False)]
        flip = self._flip(auto=False)
        turn = flip is True
        lr = self._pool(
            self._sources.unpaired_lr, lambda each: [Variant(each.load()[0], None, turn)], ("lr", turn)
        )
        # Zoomed HR is sharper than the scenes behind the real LR, and the blur would grow to make up for it.
        hr = self._hr(self._sources.hr, [1], flip)
        return [
            self._crops(lr, flip, invert=False, stream=2),
            self._crops(hr, flip, invert=False, margin=margin),
        ]

    def extra(self, margin: int) -> Sampler:
        sources = self._sources.extra_hr
        if self._sources.unpaired_lr or not sources:
            sources = sources + self._sources.hr
        flip = self._flip(auto=True)
        return self._crops(self._hr(sources, self._zooms(sources), flip), flip, margin=margin, stream=1)

    def degrading(self, degradation: Degradation) -> Sampler:
        settings, sources, margin = self._settings, self._sources.hr, getattr(degradation, "margin", 0)
        flip = self._flip(auto=True)
        return DegradingSampler(
            self._crops(self._hr(sources, self._zooms(sources), flip, "rgb"), flip, margin=margin),
            degradation,
            scale=settings.scale,
            color=settings.color,
            margin=margin,
            seed=settings.seed,
            places=torch.tensor(self._places, device=self._device),
        )

    def _flip(self, *, auto: bool) -> Flip:
        asked = self._settings.data.flip
        return auto if asked == "auto" else asked

    def _hr(
        self, sources: list[Source], zooms: Sequence[float], flip: Flip, color: Color | None = None
    ) -> Pool:
        def variants(source: Source) -> Iterable[Variant]:
            return hr_variants([source.load()[0]], self._settings.scale, zooms, flip is True)

        return self._pool(sources, variants, ("hr", list(map(float, zooms)), flip is True), color)

    def _zooms(self, sources: list[Source]) -> list[float]:
        zooms = self._settings.data.zooms
        return list(automatic_zooms(pixel_count(sources)) if zooms == "auto" else zooms)

    def _pool(
        self,
        sources: list[Source],
        variants: Callable[[Source], Iterable[Variant]],
        kind: object,
        color: Color | None = None,
    ) -> Pool:
        settings, color = self._settings, color or self._settings.color
        if not self._sources.too_large or not all(source.files for source in sources):
            return pool_in_memory((variant for source in sources for variant in variants(source)), color)
        corrections = self._sources.corrections if sources is self._sources.hr else ""
        key = kind, settings.scale, not settings.data.val_hr, *["corrected"] * bool(corrections)
        return cached_pool(sources, variants, color, key, cache_dir(settings), corrections)

    def _crops(self, pool: Pool, flip: Flip, **options: Any) -> PatchSampler:
        settings = self._settings
        return PatchSampler(
            pool,
            scale=settings.scale,
            patch_size=settings.patch_size,
            batch_size=len(self._places),
            first_place=self._places.start,
            flip=flip,
            seed=settings.seed,
            device=self._device,
            **{"invert": settings.data.invert, **options},
        )
