"""Calibrating a run's camera on its training images, and starting its networks from that."""

import logging
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from cycletrain.calibration.correction import corrected, shift_of
from cycletrain.calibration.measure import measure_few_pairs, measure_unpaired
from cycletrain.calibration.record import Calibration, PairFit
from cycletrain.calibration.words import MISMATCH, cautions, headline, mismatched
from cycletrain.data.source import Images, Source
from cycletrain.errors import Refusal
from cycletrain.networks import CameraNoise, LensDegenerator, LinearDegenerator, SensorNoise
from cycletrain.recipes import Recipe
from cycletrain.recipes.base.camera import CameraRecipe
from cycletrain.runs.checkpoint import RECORD_KEY
from cycletrain.training.build.sources import Sources
from cycletrain.training.build.start import Start

logger = logging.getLogger(__name__)

_LEAST_SIGMA = 0.1


def calibrate(start: Start, sources: Sources) -> Calibration | None:
    """A resumed run keeps the one that it started with."""
    settings = start.settings
    if settings.calibration is None:
        return None
    if start.checkpoint:
        return Calibration.model_validate(start.checkpoint[RECORD_KEY]["calibration"])
    if sources.unpaired_lr:
        found = measure_unpaired(sources.hr, sources.unpaired_lr, settings.scale)
    else:
        found = measure_few_pairs(sources.hr, sources.extra_hr or sources.hr, settings.scale)
        if len(mismatched(found)) == len(found.pairs):
            raise Refusal(
                f"No image in data.lr matches its partner in data.hr. {MISMATCH} For unrelated images use "
                "recipe=unpaired. To train on these as they are, set calibration=null."
            )
    if (jpeg := settings.calibration.jpeg) != "auto":
        found = found.model_copy(update={"jpeg": [jpeg] if jpeg else []})
    if (variation := settings.calibration.variation) != "auto":
        found = found.model_copy(update={"variation": variation})
    logger.info("%s", headline(found))
    for caution in cautions(found):
        logger.warning("%s", caution)
    return found


def aligned(sources: Sources, calibration: Calibration | None, patch_size: int) -> Sources:
    """With each pair's shift and tones corrected, and without those that do not match."""
    if calibration is None or not calibration.pairs:
        return sources
    kept = []
    for source, fit in zip(sources.hr, calibration.pairs, strict=True):
        scale, shift = calibration.scale, shift_of(fit, calibration)
        height, width = (
            side + abs(round(by)) // -scale * scale for side, by in zip(source.size, shift, strict=True)
        )
        if fit.verdict != "mismatch" and min(height, width) >= patch_size * scale:
            load = partial(_load_corrected, source, fit, calibration)
            kept.append(replace(source, size=(height, width), load=load))
    if not kept:
        raise Refusal(f"Once aligned, no pair holds a patch of {patch_size} LR pixels. Lower patch_size.")
    return replace(sources, hr=kept, corrections=calibration.model_dump_json(exclude={"kernel"}))


def _load_corrected(source: Source, fit: PairFit, calibration: Calibration) -> Images:
    pair = source.pair(calibration.scale)
    return corrected(pair.hr, pair.lr, fit, calibration)


def begin_from(calibration: Calibration, recipe: Recipe, start: Start) -> None:
    if isinstance(recipe, CameraRecipe):
        recipe.adopt(calibration)
    networks = {name: setup.network for name, setup in recipe.network_setups.items()}
    noise, fresh = networks.get("noise"), start.checkpoint is None
    if fresh and isinstance(noise, CameraNoise):
        noise.compress_at(calibration.jpeg)
    elif calibration.jpeg and not isinstance(noise, CameraNoise):
        logger.warning(
            "The LR is compressed, but only cycletrain.networks.CameraNoise as `noise` models that."
        )
    for name in ("degenerator", "noise") if fresh else ():
        given = name in start.settings.weights or (name in start.inherited and name in start.settings.freeze)
        if name in networks and not given:
            averages = [recipe.moving_averages[name].network] if name in recipe.moving_averages else []
            for network in (networks[name], *averages):
                _set_weights(network, calibration, start.settings.color == "luma")


@torch.no_grad()
def _set_weights(network: nn.Module, calibration: Calibration, luma: bool) -> None:
    """Other kinds of network start as they are, and learn from their losses alone."""
    if isinstance(network, LinearDegenerator):
        room = (len(network.weight) - len(calibration.kernel)) // 2
        network.weight.copy_(F.pad(calibration.taps, [room] * 4) * calibration.scale**2)
    elif isinstance(network, LensDegenerator) and calibration.lens:
        network.centre.copy_(torch.tensor(calibration.lens))
        network.room.copy_(torch.tensor(calibration.lens_room))
        network.departure.zero_()
    elif isinstance(network, SensorNoise):
        unit = (219 / 255 if luma else 1) / 255
        network.set_levels(
            *(unit * max(each, _LEAST_SIGMA) for each in (calibration.noise.black, calibration.noise.white))
        )
