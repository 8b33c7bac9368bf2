"""How other trainers name and scale the weights of networks that we have too."""

import re
from collections.abc import Iterator
from contextlib import suppress

from torch import Tensor, nn

from cycletrain.config.keys import Config
from cycletrain.networks import RRDB, Spandrel
from cycletrain.networks.spandrel import import_spandrel
from cycletrain.runs.fitting import Fit

State = dict[str, Tensor]

LAYOUT_ARGUMENTS = {
    "cycletrain.networks.EDSR": ("pixel_range", "mean"),
    "cycletrain.networks.RRDB": ("unshuffle",),
    "cycletrain.networks.UNetCritic": ("original",),
}
"""The arguments that follow a network's first weights, unless its config gives them."""

_DIV2K_MEAN = [0.4488, 0.4371, 0.4040]
# Left by DataParallel or an averaged model, by torch.compile, and by KAIR.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|netG\.)+")
# Buffers that hold nothing learned: Swin's masks for one patch size, and a count that old files lack.
_DERIVED = re.compile(r"(^|\.)(attn_mask(_\d)?|num_batches_tracked)$")
_ESRGAN_NAMES = (
    (r"^model\.0\.", "conv_first."),
    (r"^(?:model\.1\.sub|RRDB_trunk)\.(\d+)\.RDB(\d)\.(conv\d)(?:\.0)?\.", r"body.\1.rdb\2.\3."),
    (r"^(model\.1\.sub\.\d+|trunk_conv)\.", "conv_body."),
    (r"^upconv", "conv_up"),
    (r"^HRconv", "conv_hr"),
)


def layout_of(state: State, node: Config) -> Config:
    """Return the `LAYOUT_ARGUMENTS` with which `node` computes what a plain state dict was trained as."""
    state, channels = _esrgan_renamed(_unwrapped(state)), node.get("channels")
    first = state.get("conv_first.weight")
    inputs = first.shape[1] if first is not None and first.ndim == 4 else None
    match node["_target_"]:
        case "cycletrain.networks.EDSR" if inputs == channels == 3:
            # The keys do not show this. Ours are saved with their arguments, so a plain file is BasicSR's.
            return {"pixel_range": 255.0, "mean": list(_DIV2K_MEAN)}
        case "cycletrain.networks.RRDB" if isinstance(channels, int) and inputs in (
            4 * channels,
            16 * channels,
        ):
            return {"unshuffle": True}
        case "cycletrain.networks.UNetCritic" if "conv1.weight_orig" in state:
            return {"original": True}
    return {}


def in_names_of(network: nn.Module, state: State) -> State:
    """Return a plain state dict under whichever of its known spellings suits `network` best."""
    derived = {key: value for key, value in network.state_dict().items() if _DERIVED.search(key)}
    best, most = state, -1
    for spelling in _spellings(network, state):
        learned = {key: value for key, value in spelling.items() if not _DERIVED.search(key)}
        own = Fit.of(spelling, network).fitting
        # Alone they are no sign that the file is meant for this network.
        candidate = learned | derived | own if own.keys() & learned.keys() else learned
        fit = Fit.of(candidate, network)
        if fit.faults() is None:
            return candidate
        if (known := len(candidate) - len(fit.unused)) > most:
            best, most = candidate, known
    return best


def _spellings(network: nn.Module, state: State) -> Iterator[State]:
    yield state
    yield (bare := _unwrapped(state))
    if isinstance(network, RRDB):
        yield _esrgan_renamed(bare)
    if isinstance(network, Spandrel):
        # spandrel renames some families' keys as it loads them, and raises anything if it knows none.
        with suppress(Exception):
            yield dict(import_spandrel().MAIN_REGISTRY.load(dict(bare)).model.state_dict())


def _unwrapped(state: State) -> State:
    """Strip wrappers' prefixes, and drop the count that `torch.optim.swa_utils.AveragedModel` adds."""
    bare = {_WRAPPERS.sub("", key): value for key, value in state.items()}
    if len(bare) < len(state):  # Two keys would become one.
        return state
    return {key: value for key, value in bare.items() if key != "n_averaged"}


def _esrgan_renamed(state: State) -> State:
    """Rename the keys of ESRGAN's two older layouts, in which most shared models come, to BasicSR's."""
    places = sorted(
        {int(found[1]) for key in state if (found := re.fullmatch(r"model\.([1-9]\d?)\.bias", key))}
    )
    layers = [*(f"conv_up{number}" for number in range(1, len(places) - 1)), "conv_hr", "conv_last"]
    tail = [(rf"^model\.{place}\.", f"{layer}.") for place, layer in zip(places, layers, strict=False)]
    for pattern, name in (*_ESRGAN_NAMES, *tail):
        state = {re.sub(pattern, name, key): value for key, value in state.items()}
    return state
