"""Which images a run reads, and which of them it holds out."""

import logging
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from cycletrain.data import demo
from cycletrain.data.folders import find_images, read_pairs
from cycletrain.data.source import Source, decoded
from cycletrain.errors import Refusal, refuse_all
from cycletrain.evaluation.protocol import size_problems
from cycletrain.images.pixels import ImagePair
from cycletrain.images.similarity import SSIM_WINDOW
from cycletrain.runs.settings import Settings, as_list

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 5
_FEW = 10
_LEAST_SCORED = 8
_BYTES_PER_PIXEL = 3


@dataclass(frozen=True)
class Sources:
    hr: list[Source]
    """With their LR partners, if the data has pairs."""
    extra_hr: list[Source]
    unpaired_lr: list[Source]
    validation: list[ImagePair]
    real_validation: bool
    """Whether the validation LR was supplied. If not, it is bicubic so far."""
    too_large: bool
    """For memory. Only the validation images have been decoded then."""


def read_sources(settings: Settings, kind: str) -> Sources:
    """`kind` is the recipe's `data_kind`."""
    refuse_all("The config", _conflicts(settings, kind))
    data, scale = settings.data, settings.scale
    problems: list[str] = []

    def find(folders: str | list[str] | None, partners: str | list[str] | None, unit: int) -> list[Source]:
        return [
            source
            for folder, lr in zip_longest(as_list(folders), as_list(partners))
            for source in find_images(Path(folder), Path(lr) if lr else None, unit, problems)
        ]

    partners, unrelated = (None, data.lr) if kind == "unpaired" else (data.lr, None)
    groups = [find(data.hr, partners, scale), find(data.extra_hr, None, 1), find(unrelated, None, 1)]
    zooms = 1 if data.zooms == "auto" else sum(factor**2 for factor in data.zooms)
    too_large = (
        bool(data.hr) and _BYTES_PER_PIXEL * zooms * sum(map(pixel_count, groups)) > data.memory_gb * 1e9
    )
    hr, extra_hr, unpaired_lr = groups if too_large else (decoded(group, problems) for group in groups)
    validation = []
    if not data.hr:
        pairs, validation = (demo.demo_pairs(names, scale) for names in (demo.TRAINING, demo.HELD_OUT))
        hr = [Source.holding(pair.name, pair.hr) for pair in pairs]
        if kind == "unpaired":
            hr, unpaired_lr = hr[::2], [Source.holding(pair.name, pair.lr) for pair in pairs[1::2]]
    if data.val_hr:
        validation, faults = read_pairs(Path(data.val_hr), Path(data.val_lr) if data.val_lr else None, scale)
        problems += faults + size_problems(validation, scale)
    refuse_all("The data", list(dict.fromkeys(problems)))

    hr = _large_enough(hr, scale, settings, "image")
    extra_hr = _large_enough(extra_hr, scale, settings, "extra image")
    unpaired_lr = _large_enough(unpaired_lr, 1, settings, "LR image")
    if data.overfit:
        pair = _middle(hr[0].pair(scale), max(settings.patch_size, _LEAST_SCORED), scale)
        hr = [Source.holding(pair.name, pair.hr, pair.lr if partners else None)]
        return Sources(hr, extra_hr, unpaired_lr, [pair], partners is not None, too_large)
    if not validation:
        hr, held = _hold_out(hr, scale, precious=kind == "few_pairs")
        validation = [source.pair(scale) for source in held]
    real_validation = (data.val_lr if data.val_hr else partners) is not None
    if partners and not real_validation:
        logger.warning("data.lr is set but data.val_lr is not, so validation scores bicubic LR, not yours.")
    return Sources(hr, extra_hr, unpaired_lr, validation, real_validation, too_large)


def pixel_count(sources: list[Source]) -> int:
    return sum(source.size[0] * source.size[1] for source in sources)


def _conflicts(settings: Settings, kind: str) -> list[str]:
    data, problems = settings.data, []
    if kind != "unpaired" and data.lr and len(as_list(data.lr)) != len(as_list(data.hr)):
        problems.append("data.lr must name as many folders as data.hr does, in the same order.")
    if kind == "pairs" and data.lr and data.zooms not in ("auto", [1]):
        problems.append("data.zooms needs LR that is made from HR, but data.lr is set. Leave zooms at auto.")
    if kind == "pairs" and data.extra_hr:
        problems.append("data.extra_hr is set, but this recipe would not use it. Choose recipe=few_pairs.")
    if kind == "few_pairs" and data.hr and not data.extra_hr:
        problems.append("This recipe makes LR for HR images that have none. Name them with data.extra_hr.")
    if kind == "unpaired" and data.hr and not data.lr:
        problems.append("This recipe learns from real LR images, of any scenes. Name them with data.lr.")
    if kind != "pairs" and settings.degradation:
        problems.append("degradation is set, but this recipe learns the degradation from data.lr.")
    return problems


def _large_enough(images: list[Source], unit: int, settings: Settings, noun: str) -> list[Source]:
    def lr_side(image: Source) -> int:
        return min(image.size) // unit

    small = [image.name for image in images if lr_side(image) < settings.patch_size]
    need = f"{settings.patch_size * settings.scale} HR pixels a side at patch_size={settings.patch_size}"
    if small and len(small) == len(images):
        largest = max(map(lr_side, images))
        raise Refusal(
            f"Every {noun} is smaller than the patch, {need}. The largest allows patch_size={largest}."
        )
    if small:
        names = ", ".join(small[:20]) + (", ..." if len(small) > 20 else "")
        count = f"{len(small)} of {len(images)} {noun}s"
        logger.warning("Left out %s, smaller than the patch (%s): %s", count, need, names)
    return [image for image in images if lr_side(image) >= settings.patch_size]


def _middle(pair: ImagePair, side: int, scale: int) -> ImagePair:
    top, left = (max(length - side, 0) // 2 for length in pair.lr.shape[:2])
    hr = pair.hr[top * scale : (top + side) * scale, left * scale : (left + side) * scale]
    return ImagePair(pair.name, pair.lr[top : top + side, left : left + side], hr)


def _hold_out(pairs: list[Source], scale: int, *, precious: bool) -> tuple[list[Source], list[Source]]:
    """A tenth, up to five, spread evenly by name. The seed has no say, so that runs can be compared."""
    candidates = [pair for pair in pairs if min(pair.size) >= SSIM_WINDOW + 2 * scale]
    if not candidates:
        raise Refusal(
            f"{size_problems([pairs[0].pair(scale)], scale)[0]} No image is large enough; set data.val_hr."
        )
    if len(pairs) == 1:
        logger.warning("With one image, none can be held out: the scores are of the training image.")
        return pairs, pairs
    if precious and len(pairs) < _FEW:
        logger.warning("With so few pairs, none is held out: the scores are of the training pairs.")
        return pairs, candidates
    count = min(max(len(pairs) // 10, 1), _MOST_HELD_OUT, len(candidates))
    held = [candidates[(2 * index + 1) * len(candidates) // (2 * count)] for index in range(count)]
    return [pair for pair in pairs if pair not in held], held
