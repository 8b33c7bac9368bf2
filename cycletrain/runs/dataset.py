"""From the `data` settings to training patches and validation images."""

import hashlib
import logging
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import torch

from cycletrain.data import demo
from cycletrain.data.augment import automatic_zooms, bicubic_variants, supplied_variants
from cycletrain.data.folders import read_pairs
from cycletrain.data.patches import PatchSampler
from cycletrain.errors import Refusal, refuse_all
from cycletrain.evaluation.protocol import at_8_bits, can_score, size_problems
from cycletrain.images.pixels import ImagePair
from cycletrain.runs.settings import Settings, as_list

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 5


@dataclass(frozen=True)
class Dataset:
    sampler: PatchSampler
    validation: list[ImagePair]
    training_count: int
    digest: str
    """Of the training images' names and sizes. Not of their pixels, which a new JPEG decoder may change."""


def load_dataset(settings: Settings, device: torch.device) -> Dataset:
    data, scale = settings.data, settings.scale
    training, validation = _read(settings)
    training = _large_enough(training, settings)
    bicubic_validation = (data.val_lr if data.val_hr else data.lr) is None
    if not validation:
        training, validation = _hold_out(training, scale)
    elif data.lr and bicubic_validation:
        logger.warning("data.lr is set but data.val_lr is not, so validation scores bicubic LR, not yours.")

    flip = data.lr is None if data.flip == "auto" else data.flip
    if data.lr is None:
        zooms = automatic_zooms(training) if data.zooms == "auto" else data.zooms
        variants = bicubic_variants(training, scale, zooms, turn=flip)
    else:
        variants = supplied_variants(training, turn=flip)
    sampler = PatchSampler(
        variants,
        scale=scale,
        color=settings.color,
        patch_size=settings.patch_size,
        batch_size=settings.batch_size,
        flip=flip,
        invert=data.invert,
        seed=settings.seed,
        device=device,
    )
    listing = repr([data.lr is None, *((pair.name, *pair.hr.shape[:2]) for pair in training)])
    return Dataset(
        sampler,
        [at_8_bits(pair, scale, bicubic=bicubic_validation) for pair in validation],
        len(training),
        hashlib.sha256(listing.encode()).hexdigest(),
    )


def _read(settings: Settings) -> tuple[list[ImagePair], list[ImagePair]]:
    data, scale = settings.data, settings.scale
    problems: list[str] = []

    def read(hr: str, lr: str | None) -> list[ImagePair]:
        pairs, faults = read_pairs(Path(hr), Path(lr) if lr else None, scale)
        problems.extend(faults)
        return pairs

    if data.hr:
        folders = zip_longest(as_list(data.hr), as_list(data.lr or []))
        training = [pair for hr, lr in folders for pair in read(hr, lr)]
    else:
        training = demo.demo_pairs(demo.TRAINING, scale)
    if data.val_hr:
        validation = read(data.val_hr, data.val_lr)
        problems += size_problems(validation, scale)
    else:
        validation = [] if data.hr else demo.demo_pairs(demo.HELD_OUT, scale)
    refuse_all("The data", list(dict.fromkeys(problems)))
    return training, validation


def _large_enough(pairs: list[ImagePair], settings: Settings) -> list[ImagePair]:
    kept = [pair for pair in pairs if min(pair.lr.shape[:2]) >= settings.patch_size]
    need = f"{settings.patch_size * settings.scale} HR pixels a side at patch_size={settings.patch_size}"
    if not kept:
        largest = max(min(pair.lr.shape[:2]) for pair in pairs)
        raise Refusal(
            f"Every image is smaller than the patch, {need}. The largest allows patch_size={largest}."
        )
    small = [pair.name for pair in pairs if min(pair.lr.shape[:2]) < settings.patch_size]
    if small:
        names = ", ".join(small[:20]) + (", ..." if len(small) > 20 else "")
        logger.warning(
            "Left out %d of %d images, smaller than the patch (%s): %s", len(small), len(pairs), need, names
        )
    return kept


def _hold_out(pairs: list[ImagePair], scale: int) -> tuple[list[ImagePair], list[ImagePair]]:
    """A tenth, up to five, spread evenly by name. The seed has no say, so that runs can be compared."""
    candidates = [pair for pair in pairs if can_score(pair.hr, scale)]
    if not candidates:
        raise Refusal(f"{size_problems(pairs, scale)[0]} No image is large enough; set data.val_hr.")
    if len(pairs) == 1:
        logger.warning("With one image, none can be held out: the scores are of the training image.")
        return pairs, pairs
    count = min(max(len(pairs) // 10, 1), _MOST_HELD_OUT, len(candidates))
    held = [candidates[(2 * index + 1) * len(candidates) // (2 * count)] for index in range(count)]
    # By identity, because two folders may use the same names.
    return [pair for pair in pairs if all(pair is not each for each in held)], held
