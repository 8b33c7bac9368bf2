"""Reads the weights that `init_from` and `weights` name, and suits the run's networks to them."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from cycletrain.config.keys import Config
from cycletrain.config.settings import OWN_KEYS, Settings, check_settings
from cycletrain.errors import Refusal
from cycletrain.images.pixels import CHANNELS
from cycletrain.networks.spandrel import CHANNEL_NAMES, SCALE_NAMES
from cycletrain.runs.conventions import LAYOUT_ARGUMENTS, layout_of
from cycletrain.runs.weights import SavedNetwork, read_model, recognise

logger = logging.getLogger(__name__)


def read_initial_weights(settings: Settings, *, named: bool) -> dict[str, SavedNetwork]:
    """Read `init_from`. A plain state dict is for the run's generator if the user has `named` that."""
    if settings.init_from is None:
        return {}
    path = Path(settings.init_from)
    if path.name == "bicubic" and not path.exists():
        raise Refusal("init_from is bicubic, which has no weights. Name a run folder or a weights file.")
    describe = partial(_for_named_generator, settings) if named else _for_unnamed_generator
    return read_model(path, trust=settings.trust, describe=describe)


def read_given_weights(settings: Settings) -> dict[str, SavedNetwork]:
    """Read each entry of `weights` whose network the config has. The recipe refuses the others."""
    given = {}
    for name, path in settings.weights.items():
        if (name in OWN_KEYS or name in settings.networks) and settings.network(name):
            held = read_model(Path(path), trust=settings.trust, describe=partial(_plain, settings, name))
            given[name] = replace(held.get(name) or next(iter(held.values())), role=name)
    return given


def with_layouts_of(weights: Mapping[str, SavedNetwork], settings: Settings) -> Settings:
    """Give our networks the arguments that their first weights were trained with, where the config has none.

    Otherwise the weights would not fit, or would fit and compute something else.
    """
    config, changed = copy.deepcopy(settings.stored()), False
    for name, saved in weights.items():
        node = config[name] if name in OWN_KEYS else config["networks"].get(name)
        if not node or node["_target_"] != saved.node["_target_"]:
            continue
        trained = layout_of(saved.state, node) if saved.plain else saved.node
        keys = LAYOUT_ARGUMENTS.get(node["_target_"], ())
        if added := {key: trained[key] for key in keys if key in trained and key not in node}:
            said = " ".join(f"{name}.{key}={value}" for key, value in added.items())
            logger.info("Taking %s to suit %s, as the config does not say.", said, saved.path)
            node.update(added)
            changed = True
    return check_settings(config) if changed else settings


def resized_node(saved: SavedNetwork, scale: int, channels: int) -> Config:
    """Return a saved network's node, for a run that may have another scale or colour."""
    node = copy.deepcopy(saved.node)
    changes = dict.fromkeys(SCALE_NAMES, (saved.scale, scale))
    changes |= dict.fromkeys(("channels", *CHANNEL_NAMES), (CHANNELS[saved.color], channels))
    for arguments in (node, node.get("arguments")):
        for key, (old, new) in changes.items():
            if isinstance(arguments, dict) and arguments.get(key) == old:
                arguments[key] = new
    return node


def _plain(settings: Settings, name: str, path: Path, state: dict[str, Tensor]) -> SavedNetwork:
    node = settings.stored_network(name)
    return SavedNetwork(path, name, node, settings.scale, settings.color, state, plain=True)


def _for_named_generator(settings: Settings, path: Path, state: dict[str, Tensor]) -> SavedNetwork:
    """spandrel is not needed, but where it knows the file, it supplies the scale and the colour."""
    saved = _plain(settings, "generator", path, state)
    with suppress(Refusal):
        known = recognise(path, state)
        return replace(saved, scale=known.scale, color=known.color)
    return saved


def _for_unnamed_generator(path: Path, state: dict[str, Tensor]) -> SavedNetwork:
    try:
        return recognise(path, state)
    except Refusal as refusal:
        raise Refusal(f"{refusal} To load it into a network that you name, add generator=NAME.") from refusal
