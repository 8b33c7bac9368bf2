"""From the `data` settings to training batches and validation images."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cycletrain.calibration.record import Calibration
from cycletrain.config.settings import Settings
from cycletrain.config.targets import build
from cycletrain.data.batches import Degradation, Pair, StreamedBatches
from cycletrain.data.draws import Draws
from cycletrain.data.items import ItemBatches, StepDataset, load_item
from cycletrain.data.source import Source
from cycletrain.errors import Refusal, refuse_all
from cycletrain.evaluation.linear import linear_scores, sums_of
from cycletrain.evaluation.pairs import Pairs
from cycletrain.evaluation.protocol import Score, at_8_bits, size_problems
from cycletrain.images.arrays import ImagePair, peak
from cycletrain.images.pixels import Color, to_pixels, to_tensor
from cycletrain.images.resize import bicubic_down
from cycletrain.recipes import Recipe, ToneCurves
from cycletrain.recipes.base.tones import tones_of
from cycletrain.runs.checkpoint import RECORD_KEY
from cycletrain.training.build import own_data
from cycletrain.training.build.calibration import aligned, begin_from, calibrate
from cycletrain.training.build.held_out import held_out_places
from cycletrain.training.build.plugins import written
from cycletrain.training.build.samplers import make_batches
from cycletrain.training.build.sources import (
    UNRELATED,
    Sources,
    read_sources,
    read_validation,
    read_validation_sets,
)
from cycletrain.training.build.start import Start

logger = logging.getLogger(__name__)


_MOST_FOR_LINEAR = 32
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Data:
    batches: StreamedBatches
    validation: Pairs
    validation_batches: Callable[[], Iterable[Any]]
    """For a `validation_step`: each image or item as a batch of one."""
    learned_validation: bool
    """There is no real LR to validate on, so the run's own degenerator is to make it."""
    description: str
    digest: str
    """Of the training images' names and sizes. Not of their pixels, which a new JPEG decoder may change."""
    calibration: Calibration | None = None
    linear: Callable[[Pairs], list[Score]] | None = None
    """Scores the linear filter on the validation pairs, if they are real."""
    validation_sets: dict[str, Pairs] = field(default_factory=dict)
    """Those of `data.val_sets`. Their LR is never the degenerator's."""

    @property
    def validation_pixels(self) -> int:
        return sum(pairs.pixels for pairs in (self.validation, *self.validation_sets.values()))


def load_data(start: Start, recipe: Recipe, device: torch.device, places: range) -> Data:
    """`places` are this rank's slice of each batch."""
    settings = start.settings
    if settings.data.val_sets and "generator" not in recipe.network_setups:
        raise Refusal("data.val_sets is set, but this recipe has no generator to score on them.")
    if settings.data.dataset:
        sets = _scored_sets(settings, read_validation_sets(settings), None)
        data = replace(_from_dataset(start, recipe, device, places), validation_sets=sets)
    else:
        data = _from_folders(start, recipe, device, places)
    if node := settings.data.val_dataset:
        dataset = own_data.build_dataset(node, "data.val_dataset")
        data = _validating_on(data, settings, device, "data.val_dataset", dataset, range(len(dataset)))
    return data if "generator" in recipe.network_setups else replace(data, validation=Pairs())


def _from_dataset(start: Start, recipe: Recipe, device: torch.device, places: range) -> Data:
    settings = start.settings
    assert settings.data.dataset is not None
    if recipe.data_kind in ("few_pairs", "unpaired"):
        raise Refusal("This recipe crops folders with a margin of its own, so it takes no data.dataset.")
    if settings.calibration:
        raise Refusal("calibration is set, but this recipe would not use it. Choose recipe=few_pairs.")
    key, chosen = "data.dataset", settings.data
    dataset = own_data.build_dataset(settings.data.dataset, key)
    # Unrelated images, and items that only the recipe understands, give our scores nothing to compare.
    scorable = recipe.data_kind == "pairs" and own_data.is_pair(load_item(dataset, 0))
    holding = not (chosen.val_hr or chosen.val_dataset) and (
        scorable or written([recipe], ["validation_step"])
    )
    held = held_out_places(len(dataset), len(dataset)) if holding else []
    indices = [index for index in range(len(dataset)) if index not in held] or held
    finish = partial(own_data.as_batch, settings, key)
    steps = StepDataset(
        dataset, indices, finish, seed=settings.seed, batch_size=settings.batch_size, places=places
    )
    batches = ItemBatches(steps, chosen.workers, device)
    batches.seek(0)
    if recipe.data_kind == "domains" and isinstance(batches.current(), Pair):
        items = partial(
            own_data.single_items,
            settings,
            key,
            dataset,
            _spread(indices, IMAGES_FOR_TONES),
            torch.device("cpu"),
        )
        fit_tones(recipe, (item.lr for item in items()), (item.hr for item in items()))
    data = Data(
        batches, Pairs(), tuple, False, f"{len(indices)} items", f"{len(indices)} of {len(dataset)} items"
    )
    if chosen.val_hr:
        if scorable:
            require_validation_lr(
                start, own_data.validation_pairs(settings, key, dataset, _spread(indices, PAIRS_TO_CHECK))
            )
        pairs = _scored(read_validation(settings), settings.scale, bicubic=not chosen.val_lr)
        return replace(data, validation=pairs, validation_batches=partial(_whole, pairs, settings, device))
    data = _validating_on(data, settings, device, key, dataset, held)
    return data if scorable else replace(data, validation=Pairs())


def _validating_on(
    data: Data, settings: Settings, device: torch.device, key: str, dataset: Any, indices: Sequence[int]
) -> Data:
    pairs = own_data.validation_pairs(settings, key, dataset, indices)
    refuse_all(key, size_problems(pairs, settings.scale))
    items = partial(own_data.single_items, settings, key, dataset, indices, device)
    return replace(data, validation=Pairs.of(pairs), validation_batches=items)


def _scored(
    sources: list[Source],
    scale: int,
    *,
    bicubic: bool,
    degrade: Callable[[ImagePair, int], ImagePair] = lambda pair, place: pair,
) -> Pairs:
    return Pairs(
        sources, lambda each, place: degrade(at_8_bits(each.pair(scale), scale, bicubic=bicubic), place)
    )


def _scored_sets(
    settings: Settings,
    sets: dict[str, list[Source]],
    degrade: Callable[[ImagePair, int], ImagePair] | None,
) -> dict[str, Pairs]:
    """Make the LR that a set lacks as that of `data.val_hr` is made: by `degrade`, or else by bicubic."""
    scored = {}
    for name, sources in sets.items():
        made = settings.data.val_sets[name].lr is None
        if made and degrade:
            scored[name] = _scored(sources, settings.scale, bicubic=True, degrade=degrade)
        else:
            scored[name] = _scored(sources, settings.scale, bicubic=made)
    return scored


def _whole(pairs: Pairs, settings: Settings, device: torch.device) -> Iterator[Pair]:
    for pair in pairs:
        yield Pair(*(to_tensor(image, settings.color).to(device) for image in (pair.lr, pair.hr)))


def _from_folders(start: Start, recipe: Recipe, device: torch.device, places: range) -> Data:
    settings = start.settings
    sources = read_sources(settings, recipe.data_kind)
    if settings.data.lr and recipe.data_kind not in UNRELATED and not settings.data.overfit:
        require_validation_lr(
            start, (pair.pair(settings.scale) for pair in _spread(sources.hr, PAIRS_TO_CHECK))
        )
    degradation = _degradation(settings, device)
    validation = _scored(sources.validation, settings.scale, bicubic=not sources.real_validation)
    degrade = None if degradation is None else partial(_degraded, degradation=degradation, device=device)
    if degrade is not None and not sources.real_validation:
        validation = _scored(sources.validation, settings.scale, bicubic=True, degrade=degrade)
    learned = (
        recipe.data_kind in UNRELATED
        and not sources.real_validation
        and "degenerator" in recipe.network_setups
    )
    learned &= settings.data.lr is not None or settings.scale == 1
    if learned:
        logger.warning(
            "Without data.val_hr and data.val_lr, validation scores LR that the run's own degenerator makes. "
            "That shows the generator's progress, and not whether the degenerator is right."
        )

    if recipe.data_kind == "domains":
        fit_tones(recipe, *(_images(side, settings.color) for side in (sources.unpaired_lr, sources.hr)))
    if calibration := calibrate(start, sources):
        begin_from(calibration, recipe, start)
    used = aligned(sources, calibration, settings.patch_size)
    batches = make_batches(settings, used, recipe, degradation, device, places)
    whole, digest = partial(_whole, validation, settings, device), _digest(settings, sources)
    # As they were shot, not as we aligned them.
    names = {each.name for each in used.hr} if settings.data.lr and recipe.data_kind not in UNRELATED else ()
    paired = [each for each in sources.hr if each.name in names]
    linear = partial(_score_linear, paired, settings.scale) if sources.real_validation else None
    sets = _scored_sets(settings, sources.validation_sets, degrade)
    return Data(batches, validation, whole, learned, _describe(used), digest, calibration, linear, sets)


def _spread(items: Sequence[_Item], most: int) -> Sequence[_Item]:
    """At most that many of them, from all over the sequence."""
    return items[:: len(items) // most + 1]


def _images(sources: list[Source], color: Color) -> Iterator[Tensor]:
    return (to_tensor(source.load()[0], color) for source in _spread(sources, IMAGES_FOR_TONES))


def _score_linear(paired: list[Source], scale: int, validation: Pairs) -> list[Score]:
    chosen = _spread(paired, _MOST_FOR_LINEAR)
    return linear_scores(validation, [sums_of(each.pair(scale), scale) for each in chosen], scale)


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


PAIRS_TO_CHECK = 8
# In 8-bit levels. Antialiased bicubic resizers differ by their rounding, and at the border.
_TOLERANCE, _BORDER = 0.6, 2


def require_validation_lr(start: Start, training_pairs: Iterable[ImagePair]) -> None:
    """Refuse `data.val_hr` without `data.val_lr`, unless the supplied training LR is bicubic too.

    Validation LR would be made by bicubic, and `best/` would be chosen for another task than the user's.
    """
    data, scale = start.settings.data, start.settings.scale
    if not data.val_hr or data.val_lr:
        return
    if scale == 1 and start.checkpoint is None:
        raise Refusal(
            "At scale=1 the inputs for data.val_hr cannot be made from it. Name them with data.val_lr."
        )
    other = next((pair for pair in training_pairs if not _is_bicubic(pair, scale)), None)
    if other is None:
        return
    problem = (
        f"data.val_hr has no data.val_lr, so validation would score bicubic LR. But the training LR of "
        f"{other.name} is not bicubic, so that is another task. Name the partners with data.val_lr"
    )
    if start.checkpoint is None:
        raise Refusal(f"{problem}, or drop data.val_hr to hold out some training pairs.")
    if start.checkpoint[RECORD_KEY]["config"]["data"]["val_lr"]:
        raise Refusal(f"{problem}.")
    logger.warning("%s. The run goes on as it was started.", problem)


def _is_bicubic(pair: ImagePair, scale: int) -> bool:
    errors = 255 * (pair.lr / peak(pair.lr) - bicubic_down(pair.hr, scale) / peak(pair.hr))
    inside = errors[_BORDER:-_BORDER, _BORDER:-_BORDER]
    return bool(np.sqrt(np.square(inside if inside.size else errors).mean()) <= _TOLERANCE)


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
