"""Building one of a run's networks, trying it on a patch, and giving it its first weights."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.evaluation.protocol import inference
from cycletrain.images.pixels import CHANNELS
from cycletrain.networks import Spandrel
from cycletrain.runs.keys import Config
from cycletrain.runs.settings import Settings
from cycletrain.runs.targets import OWN_NETWORKS
from cycletrain.runs.weights import SavedNetwork, build_network

logger = logging.getLogger(__name__)

_REMEDIES = {"degenerator": " Add degenerator=conv.", "critic": " Add critic=patch."}


def make_network(
    settings: Settings, role: str, weights: Mapping[str, SavedNetwork], critic_sees: str
) -> nn.Module:
    node: Config | None = getattr(settings, role)
    if node is None:
        raise Refusal(f"This recipe trains a {role}, but the config has none.{_REMEDIES.get(role, '')}")
    network = build_network(node, role)
    _try_on_a_patch(network, role, settings, critic_sees)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise Refusal(f"The {role} ({node['_target_']}) has no parameters to train.")
    saved = weights.get(role)
    if saved is not None and _continues(saved, node, network):
        saved.load_into(network)
    elif weights:
        # A GAN usually starts from a model that had no critic.
        level = logging.INFO if role == "critic" and saved is None else logging.WARNING
        logger.log(level, "%s holds no %s of this kind, so that starts untrained.", settings.init_from, role)
    # Convolutions are faster channels-last. Only ours are known to cope with it: `view` does not.
    if settings.fast and node["_target_"] in OWN_NETWORKS and not isinstance(network, Spandrel):
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def _continues(saved: SavedNetwork, node: Config, network: nn.Module) -> bool:
    """Whether these weights are meant for this network. If they are, they must fit it."""
    if saved.role == "generator":
        return True
    same_class = saved.node["_target_"] == node["_target_"]
    return same_class and (saved.role == "degenerator" or saved.mismatch(network) is None)


def _try_on_a_patch(network: nn.Module, role: str, settings: Settings, critic_sees: str) -> None:
    lr, hr = (
        (1, CHANNELS[settings.color], side, side)
        for side in (settings.patch_size, settings.patch_size * settings.scale)
    )
    given, wanted = {
        "generator": ([lr], hr),
        "degenerator": ([hr], lr),
        "noise": ([lr, lr], lr),
        "critic": ([lr if critic_sees == "lr" else hr], None),
    }[role]
    task = f"with scale={settings.scale} and color={settings.color}, it must turn shape {given[0]} into "
    task += str(wanted or "a tensor of scores")
    inputs = [torch.full(shape, 0.5) for shape in given]
    try:
        with inference(network):
            output = network(*inputs)
    except Exception as error:
        needs_colour = isinstance(network, Spandrel) and settings.color == "luma"
        advice = " Many of spandrel's architectures need color=rgb." * needs_colour
        raise Refusal(f"The {role} failed on a patch: {task}, but raised {error!r}.{advice}") from error
    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if not isinstance(output, Tensor) or found != (wanted or found):
        raise Refusal(f"The {role} returned {found}, but {task}.")
    if any((each != 0.5).any() for each in inputs):
        # Its input is some loss's target as well.
        logger.info("The %s changes its input in place, so it is given copies.", role)
        network.register_forward_pre_hook(lambda _, images: tuple(map(torch.clone, images)))
