"""Which of a run's pixels are kept from training, so that its scores mean something."""

import hashlib
import logging
from dataclasses import replace
from functools import partial

import numpy as np

from cycletrain.config.settings import Settings
from cycletrain.data.source import Images, Source
from cycletrain.data.survey import Survey
from cycletrain.errors import Refusal
from cycletrain.evaluation.protocol import size_problems
from cycletrain.images.arrays import crop_to_multiple
from cycletrain.images.similarity import SSIM_WINDOW

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 5
_FEW, _MANY = 10, 100


def hold_out(
    images: list[Source], extra: list[Source], settings: Settings, facts: Survey, *, precious: bool
) -> tuple[list[Source], list[Source], list[Source]]:
    """What is left to train on of `images` and `extra`, and what is held out. A copy goes the same way."""

    def identity(image: Source) -> object:
        return facts[image.files[0]].digest if image.files and settings.data.rules > 1 else image

    distinct = list({identity(image): image for image in images}.values())
    # Parts of images are held out only where they are few, and a copy would have the whole.
    few = len(distinct) == 1 or (precious and len(distinct) < _FEW)
    kept, extra, held = _hold_out(distinct if few else images, extra, settings, precious)
    copies = set() if few else set(map(identity, held))
    others = [each for each in kept if identity(each) not in copies]
    return (others, extra, held) if others else _hold_out(distinct, extra, settings, precious)


def _hold_out(
    images: list[Source], extra: list[Source], settings: Settings, precious: bool
) -> tuple[list[Source], list[Source], list[Source]]:
    """A tenth, up to five. The seed has no say, so that runs can be compared."""
    scale, share = settings.scale, settings.data.val_share
    candidates = [each for each in images if min(each.size) >= SSIM_WINDOW + 2 * scale]
    if not candidates:
        raise Refusal(f"{size_problems(images, scale)[0]} No image is large enough; set data.val_hr.")
    if len(images) == 1 or (precious and len(images) < _FEW):
        if strips := {each: parts for each in candidates if (parts := _split(each, settings))}:
            logger.info("With so few images, the last %.0f%% of each is held out.", 100 * share)
            left: dict[Source, Source | None] = {each: parts[0] for each, parts in strips.items()}
            held = [strip for _, strip in strips.values()]
            return [left.get(each) or each for each in images], _without(extra, left, scale), held
        if len(images) == 1 or not share:
            logger.warning("With so few images, none is held out: the scores are of the training images.")
            return images, extra, candidates
    held = [candidates[place] for place in held_out_places(len(images), len(candidates))]
    if len(images) >= _MANY and settings.data.rules > 1:
        # By a hash of the name, so that adding an image changes one of them at most, and seldom.
        drawn = set(
            sorted(candidates, key=lambda each: hashlib.sha256(ascii(each.name).encode()).digest())[
                : len(held)
            ]
        )
        held = [each for each in candidates if each in drawn]
    extra = _without(extra, dict.fromkeys(held), scale) if share else extra
    return [each for each in images if each not in held], extra, held


def held_out_places(images: int, candidates: int) -> list[int]:
    count = min(max(images // 10, 1), _MOST_HELD_OUT, candidates)
    return [(2 * index + 1) * candidates // (2 * count) for index in range(count)]


def _split(image: Source, settings: Settings) -> tuple[Source, Source] | None:
    """Across its longer side, if the first part still holds a patch and the last can be scored."""
    scale, axis = settings.scale, int(image.size[1] > image.size[0])
    length = image.size[axis] // scale
    edge = length - max(round(settings.data.val_share * length), 2 - SSIM_WINDOW // -scale)
    if not settings.data.val_share or edge < settings.patch_size:
        return None
    return _part(image, axis, 0, edge, scale), _part(image, axis, edge, length, scale)


def _part(image: Source, axis: int, first: int, last: int, scale: int) -> Source:
    def load() -> Images:
        hr, lr = image.load()
        return hr.take(range(first * scale, last * scale), axis), None if lr is None else lr.take(
            range(first, last), axis
        )

    length = (last - first) * scale
    return replace(image, size=(image.size[0], length) if axis else (length, image.size[1]), load=load)


def _without(extra: list[Source], left: dict[Source, Source | None], scale: int) -> list[Source]:
    """An extra image may be a copy of one that is held out. It is then cut to what is left of that."""

    def remainder(image: Source) -> Source | None:
        size = tuple(side - side % scale for side in image.size)
        for whole, part in left.items():
            if size == whole.size and np.array_equal(
                crop_to_multiple(image.load()[0], scale), whole.load()[0]
            ):
                return part and replace(image, size=part.size, load=partial(_hr_alone, part))
        return image

    return [each for each in map(remainder, extra) if each]


def _hr_alone(image: Source) -> Images:
    return image.load()[0], None
