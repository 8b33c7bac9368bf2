"""Whether spandrel, and so chaiNNer and ComfyUI, would give our picture from a network's weights alone."""

import warnings
from typing import Any

from torch import nn

from cycletrain.errors import Refusal, first_line
from cycletrain.evaluation.resizer import Resizer
from cycletrain.images.pixels import CHANNELS, as_grey, to_tensor
from cycletrain.inference.probes import SIZES, TOLERANCE, gap_in_levels, probe
from cycletrain.networks import EDSR, RRDB, Spandrel
from cycletrain.networks.spandrel import import_spandrel
from cycletrain.runs.weights import SavedNetwork

ESRGAN_GROWTH = 32
"""spandrel does not read this from the weights."""


def why_spandrel_differs(saved: SavedNetwork, network: nn.Module) -> str | None:
    """Return the reason why spandrel would not give `network`'s picture from `saved`'s weights, or None.

    A class of the user's own that spandrel does not know passes, since its weights are for the user's code.
    """
    ours = saved.node["_target_"].startswith("cycletrain.")
    if ours and (reason := _known_obstacle(saved, network)):
        return reason
    try:
        spandrel = import_spandrel()
    except Refusal:  # What is left of our own networks is tested against spandrel.
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            theirs = spandrel.MAIN_REGISTRY.load({key: value.clone() for key, value in saved.state.items()})
        except Exception as error:
            return f"spandrel cannot load these weights ({first_line(error)})" if ours else None
        try:
            gap = max(_gap(theirs, saved, network, size) for size in SIZES[:2])
        except Exception as error:
            return f"spandrel takes these weights for another network ({first_line(error)})"
    if gap <= TOLERANCE:
        return None
    return f"spandrel's picture would be up to {gap:.1f} levels off{_lost_arguments(theirs, network)}"


def _known_obstacle(saved: SavedNetwork, network: nn.Module) -> str | None:
    if isinstance(network, EDSR):
        return "spandrel reads no EDSR"
    if isinstance(network, RRDB) and (network.stages in ([], [3]) or network.growth > ESRGAN_GROWTH):
        return f"spandrel reads no RRDB at x3, at x1 without unshuffle, or with growth above {ESRGAN_GROWTH}"
    if saved.color == "luma" and not (isinstance(network, Spandrel) and network.full_range):
        return "it has color=luma, and spandrel would neither feed it studio-range Y nor add the colour back"
    return None


def _gap(theirs: Any, saved: SavedNetwork, network: nn.Module, size: tuple[int, int]) -> float:
    channels = CHANNELS[saved.color]
    picture = probe(*size)[..., :channels]
    expected = Resizer(saved.scale, True, network, saved.color).in_colour(picture)
    expected = expected if channels == 3 else as_grey(expected)
    return gap_in_levels(theirs(to_tensor(picture, "rgb")[:, :channels].clone()), expected.clamp(0, 1))


def _lost_arguments(theirs: Any, network: nn.Module) -> str:
    """Name the arguments that spandrel guesses otherwise, but for dropout, which no picture depends on."""
    given = getattr(network.model, "hyperparameters", {}) if isinstance(network, Spandrel) else {}
    guessed = getattr(theirs.model, "hyperparameters", {})
    lost = [
        f"{name}={guessed[name]} for {value}"
        for name, value in given.items()
        if name in guessed and "drop" not in name and _plain(guessed[name]) != _plain(value)
    ]
    return f", because weights do not record every argument, and it assumes {', '.join(lost)}" * bool(lost)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
