"""Which images a run reads, and which of them it holds out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

from cycletrain.data import demo
from cycletrain.data.folders import read_images, read_pairs
from cycletrain.errors import Refusal, refuse_all
from cycletrain.evaluation.protocol import can_score, size_problems
from cycletrain.images.pixels import ImagePair, NamedImage
from cycletrain.runs.settings import Settings, as_list

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 5
_FEW = 10
_LEAST_SCORED = 8
_Image = TypeVar("_Image", ImagePair, NamedImage)


@dataclass(frozen=True)
class Sources:
    pairs: list[ImagePair]
    """In unpaired data, their LR is bicubic and goes unused."""
    extra_hr: list[NamedImage]
    unpaired_lr: list[NamedImage]
    validation: list[ImagePair]
    real_validation: bool
    """Whether the validation LR was supplied. If not, it is bicubic so far."""


def read_sources(settings: Settings, kind: str) -> Sources:
    """`kind` is the recipe's `data_kind`."""
    refuse_all("The config", _conflicts(settings, kind))
    data, scale = settings.data, settings.scale
    problems: list[str] = []

    def paired(hr: str, lr: str | None) -> list[ImagePair]:
        pairs, faults = read_pairs(Path(hr), Path(lr) if lr else None, scale)
        problems.extend(faults)
        return pairs

    def alone(folders: str | list[str] | None) -> list[NamedImage]:
        found = [read_images(Path(folder)) for folder in as_list(folders)]
        problems.extend(fault for _, faults in found for fault in faults)
        return [NamedImage(*item) for images, _ in found for item in images.items()]

    partners = None if kind == "unpaired" else data.lr
    extra_hr, unpaired_lr = alone(data.extra_hr), alone(data.lr if kind == "unpaired" else None)
    if data.hr:
        folders = zip_longest(as_list(data.hr), as_list(partners))
        pairs = [pair for hr, lr in folders for pair in paired(hr, lr)]
    else:
        pairs = demo.demo_pairs(demo.TRAINING, scale)
        if kind == "unpaired":
            pairs, unpaired_lr = pairs[::2], [NamedImage(pair.name, pair.lr) for pair in pairs[1::2]]
    if data.val_hr:
        validation = paired(data.val_hr, data.val_lr)
        problems += size_problems(validation, scale)
    else:
        validation = [] if data.hr else demo.demo_pairs(demo.HELD_OUT, scale)
    refuse_all("The data", list(dict.fromkeys(problems)))

    pairs = _large_enough(pairs, lambda pair: min(pair.lr.shape[:2]), settings, "image")
    extra_hr = _large_enough(
        extra_hr, lambda each: min(each.pixels.shape[:2]) // scale, settings, "extra image"
    )
    unpaired_lr = _large_enough(unpaired_lr, lambda each: min(each.pixels.shape[:2]), settings, "LR image")
    if data.overfit:
        pairs = validation = [_middle(pairs[0], max(settings.patch_size, _LEAST_SCORED), scale)]
        return Sources(pairs, extra_hr, unpaired_lr, validation, partners is not None)
    if not validation:
        pairs, validation = _hold_out(pairs, scale, precious=kind == "few_pairs")
    real_validation = (data.val_lr if data.val_hr else partners) is not None
    if partners and not real_validation:
        logger.warning("data.lr is set but data.val_lr is not, so validation scores bicubic LR, not yours.")
    return Sources(pairs, extra_hr, unpaired_lr, validation, real_validation)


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


def _large_enough(
    images: Sequence[_Image], lr_side: Callable[[_Image], int], settings: Settings, noun: str
) -> list[_Image]:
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


def _hold_out(
    pairs: list[ImagePair], scale: int, *, precious: bool
) -> tuple[list[ImagePair], list[ImagePair]]:
    """A tenth, up to five, spread evenly by name. The seed has no say, so that runs can be compared."""
    candidates = [pair for pair in pairs if can_score(pair.hr, scale)]
    if not candidates:
        raise Refusal(f"{size_problems(pairs, scale)[0]} No image is large enough; set data.val_hr.")
    if len(pairs) == 1:
        logger.warning("With one image, none can be held out: the scores are of the training image.")
        return pairs, pairs
    if precious and len(pairs) < _FEW:
        logger.warning("With so few pairs, none is held out: the scores are of the training pairs.")
        return pairs, candidates
    count = min(max(len(pairs) // 10, 1), _MOST_HELD_OUT, len(candidates))
    held = [candidates[(2 * index + 1) * len(candidates) // (2 * count)] for index in range(count)]
    # By identity, because two folders may use the same names.
    return [pair for pair in pairs if all(pair is not each for each in held)], held
