"""Carries over `network_g`, `network_d`, and the weights that they start from."""

from collections.abc import Callable

from cycletrain.config.keys import Config
from cycletrain.convert.options import Options

_CHANNELS = ("num_in_ch", "num_out_ch", "in_nc", "out_nc", "in_ch", "out_ch", "in_chans")
_MEAN = [0.4488, 0.4371, 0.404]
# Their names for networks that have another here. The others are named as in traiNNer-redux.
_RENAMED = {"rrdbnet": "esrgan", "srvggnetcompact": "compact", "swinir": "swinir_m", "hat": "hat_m"}

# The arguments that an option file may set, each with our name for it and the way to read it.
_Arguments = dict[str, tuple[str, Callable[[Options, str], object]]]


def _same_names(read: Callable[[Options, str], object], *keys: str) -> _Arguments:
    return {key: (key, read) for key in keys}


_WIDTH: _Arguments = {"num_feat": ("width", Options.count)}
_COMPACT = _WIDTH | {"num_conv": ("depth", Options.count)}
_ESRGAN: _Arguments = _WIDTH | {
    "num_filters": ("width", Options.count),
    "num_block": ("depth", Options.count),
    "num_blocks": ("depth", Options.count),
    "num_grow_ch": ("growth", Options.count),
    "use_pixel_unshuffle": ("unshuffle", Options.flag),
}
_EDSR: _Arguments = _WIDTH | {
    "num_block": ("depth", Options.count),
    "res_scale": ("residual_scale", Options.number),
}
_OWN: dict[str, _Arguments] = {
    **dict.fromkeys(("compact", "ultracompact", "superultracompact"), _COMPACT),
    **dict.fromkeys(("esrgan", "esrgan_lite"), _ESRGAN),
    "edsr": _EDSR,
}

_SPAN = (
    _same_names(Options.count, "feature_channels")
    | _same_names(Options.flag, "norm", "bias")
    | _same_names(Options.number, "img_range")
    | _same_names(Options.numbers, "rgb_mean")
)
_PLKSR = (
    _same_names(Options.count, "dim", "n_blocks", "kernel_size", "norm_groups")
    | _same_names(Options.flag, "use_ea", "layer_norm")
    | _same_names(Options.number, "split_ratio", "dropout")
)
_TRANSFORMER = (
    _same_names(Options.count, "img_size", "embed_dim")
    | _same_names(Options.flag, "qkv_bias")
    | _same_names(Options.number, "img_range", "drop_rate", "attn_drop_rate", "drop_path_rate")
    | _same_names(Options.numbers, "num_heads")
    | _same_names(Options.text, "upsampler", "resi_connection")
)
_SWINIR = (
    _TRANSFORMER
    | _same_names(Options.count, "window_size")
    | _same_names(Options.number, "mlp_ratio")
    | _same_names(Options.numbers, "depths")
)
_HAT = _SWINIR | _same_names(
    Options.number, "compress_ratio", "squeeze_factor", "conv_scale", "overlap_ratio"
)
_DAT = (
    _TRANSFORMER
    | _same_names(Options.number, "expansion_factor")
    | _same_names(Options.numbers, "depth", "split_size")
)
_SPANDREL = {
    **dict.fromkeys(("span", "span_s"), _SPAN),
    **dict.fromkeys(("realplksr", "realplksr_tiny", "realplksr_large"), _PLKSR),
    **dict.fromkeys(("swinir_s", "swinir_m", "swinir_l"), _SWINIR),
    **dict.fromkeys(("hat_s", "hat_m", "hat_l"), _HAT),
    **dict.fromkeys(("dat", "dat_s", "dat_2", "dat_light"), _DAT),
    # Only at their named sizes.
    **{name: {} for name in ("swin2sr_s", "swin2sr_m", "swin2sr_l", "drct", "drct_l", "omnisr")},
    **{name: {} for name in ("plksr", "plksr_tiny", "safmn", "safmn_l")},
}


def convert_generator(network: Options, scale: int) -> tuple[str | None, Config]:
    """Return the generator's file in its group, and the keys to set on top of that."""
    name = _RENAMED.get(network.kind(), network.kind())
    if name not in _OWN | _SPANDREL:
        network.lose_whole(
            "This network is unknown here, so training is refused until you add generator=NAME."
        )
        return None, {}
    _require_rgb(network)
    for key in ("scale", "upscale"):
        if network.count(key, scale) != scale:
            raise network.wrong(key, f"the file's scale, {scale}")
    if name in _SPANDREL:
        arguments = _read(network, _SPANDREL[name])
        if name.startswith("realplksr") and "upsampler" in network:
            arguments["dysample"] = network.text("upsampler") == "dysample"
            if network.text("upsampler") not in ("dysample", "pixelshuffle"):
                network.lose("upsampler", "spandrel's RealPLKSR has only pixelshuffle and dysample.")
        for key in ("use_checkpoint", "use_chk"):
            if network.flag(key, False):
                network.remark(key, "Activations are not checkpointed. To save memory, raise accumulate.")
        return name, {"arguments": arguments} if arguments else {}
    node = _read(network, _OWN[name])
    if name == "edsr":
        node["pixel_range"] = network.number("img_range", 255.0)
        node["mean"] = network.numbers("rgb_mean", _MEAN, 3)
    elif name.endswith("compact"):
        network.expect("act_type", "prelu", "The compact network has PReLU.")
        network.expect("learn_residual", True, "The compact network always adds its input.")
    return name, node


def convert_critic(network: Options) -> tuple[str, Config]:
    """Return the critic's file in its group, and the keys to set on top of that."""
    node: Config
    kind = network.kind().removesuffix("_basicsr")
    if kind == "unetdiscriminatorsn":
        name, node = "unet", {"original": True, "skips": network.flag("skip_connection", True)}
    elif kind in ("vggstylediscriminator", "vggstylediscriminator128", "vggstylediscriminator256"):
        size = network.count("input_size", 256 if kind.endswith("256") else 128)
        if size not in (128, 256):
            raise network.wrong("input_size", "128 or 256")
        name, node = "vgg", {"depth": 5 if size == 128 else 6}
    else:
        network.lose_whole("This critic is unknown here. Real-ESRGAN's U-Net takes its place.")
        return "unet", {"original": True}
    _require_rgb(network)
    return name, {"width": network.count("num_feat", 64)} | node


def convert_weights(path: Options, *, with_critic: bool) -> Config:
    """Return the keys that name the pretrained weights."""
    config: Config = {}
    for side in "gd":
        keys = f"pretrain_network_{side}", f"strict_load_{side}", f"param_key_{side}"
        if keys[0] not in path or (side == "d" and not with_critic):
            path.skip(*keys)
            continue
        file = path.text(keys[0])
        config |= {"init_from": file} if side == "g" else {"weights": {"critic": file}}
        if not path.flag(keys[1], True):
            config["partial_weights"] = True
        chosen = path.text(keys[2], "params_ema")
        if chosen not in ("params_ema", "params", "state_dict"):
            path.lose(keys[2], "Weights are read bare, or from params_ema, params or state_dict.")
        elif chosen != "params_ema" and side == "g":
            path.remark(keys[2], "If the file has params_ema too, those weights are taken.")
    if "resume_state" in path:
        path.lose("resume_state", "Another trainer's run cannot be resumed. Name its weights as init_from.")
    return config


def _require_rgb(network: Options) -> None:
    for key in _CHANNELS:
        network.expect(key, 3, "The experiment is in RGB. For one channel, add color=luma.")


def _read(network: Options, arguments: _Arguments) -> Config:
    return {ours: read(network, theirs) for theirs, (ours, read) in arguments.items() if theirs in network}
