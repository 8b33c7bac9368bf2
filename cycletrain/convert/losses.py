"""Carries over the losses, and the step that BasicSR's `model_type` stands for."""

import math

from cycletrain.config.keys import Config
from cycletrain.convert.options import Options
from cycletrain.errors import Refusal

_GAN_KINDS = {
    "vanilla": "non_saturating",
    "wgan_softplus": "non_saturating",
    "lsgan": "least_squares",
    "wgan": "wasserstein",
    "hinge": "hinge",
}
_LAYERS = {"conv1_2": 0.1, "conv2_2": 0.1, "conv3_4": 1, "conv4_4": 1, "conv5_4": 1}
_NAMES = {
    **dict.fromkeys(("l1loss", "mseloss", "charbonnierloss"), "pixel"),
    **dict.fromkeys(("perceptualloss", "perceptualfp16loss"), "perceptual"),
    **dict.fromkeys(("colorloss", "hsluvloss"), "color"),
    "mssimloss": "ms_ssim",
    "distsloss": "dists",
    "lpipsloss": "lpips",
    "ldlloss": "ldl",
    "ffloss": "focal_frequency",
    "ganloss": "adversarial",
}


def convert_losses(train: Options, *, relativistic: bool, sharpened: set[str]) -> Config:
    """Return the terms of the generator, and of the critic if there is a GAN loss.

    The terms that are named in `sharpened` get the sharpened target.
    """
    named = [(key, train.section(key)) for key in train.unread() if key.endswith("_opt")]
    terms: Config = {}
    losses = {"generator": terms}
    for key, options in [*named, *(("", options) for options in train.sections("losses"))]:
        kind = options.kind()
        name = "ldl" if key == "ldl_opt" else _NAMES.get(kind)
        weight = options.number("loss_weight", 1.0, least=-math.inf)
        if not weight:
            options.skip_whole()
            continue
        if name is None or weight < 0 or (name == "adversarial" and "critic" in losses):
            options.lose_whole("cycletrain has no such loss. Add your own under `losses`.")
            continue
        options.expect("reduction", "mean", "Every loss is a mean.")
        term: Config = {"weight": weight, "of": "reconstruction"}
        if name == "adversarial":
            term, losses["critic"] = _adversarial(options, weight, relativistic)
        elif name == "perceptual":
            term |= _perceptual(options, weight)
        elif name == "ldl":
            term |= _ldl(options, train)
        else:
            term["loss"] = _plain(options)
        if name in sharpened:
            term["loss"] = _loss("Sharpened", loss=term["loss"])
        terms[f"{name}_{len(terms) + 1}" if name in terms else name] = term
    return losses


def _loss(name: str, **arguments: object) -> Config:
    return {"_target_": f"cycletrain.losses.{name}", **arguments}


def _adversarial(options: Options, weight: float, relativistic: bool) -> tuple[Config, Config]:
    """The generator's term, and the critic's terms."""
    kind = _GAN_KINDS.get(options.text("gan_type", "vanilla").lower())
    if kind is None:
        options.lose("gan_type", "This objective is unknown here. The vanilla one takes its place.")
    elif kind == "hinge" and relativistic:
        options.lose("gan_type", "The generator's relativistic hinge has a margin here, and BasicSR's none.")
    options.expect("real_label_val", 1, "Labels are not smoothed.")
    options.expect("fake_label_val", 0, "Labels are not smoothed.")
    # ESRGAN averages its real and its fake half, where our losses add them.
    kind, half = kind or "non_saturating", 0.5 if relativistic else 1.0
    fooling = _loss("FoolingLoss", kind=kind, relativistic=relativistic)
    judging = {"weight": half, "of": "scores", "loss": _loss("CriticLoss", kind=kind)}
    return {"weight": weight * half, "of": "scores", "loss": fooling}, {"adversarial": judging}


def _perceptual(options: Options, weight: float) -> Config:
    layers = options.section("layer_weights")
    # Only traiNNer-redux's has a loss_weight.
    criterion = _criterion(options, "charbonnier" if "loss_weight" in options else "l1")
    network = options.text("vgg_type", "vgg19")
    if network not in ("vgg16", "vgg19"):
        options.lose("vgg_type", "VGG19 takes its place.")
        network = "vgg19"
    content, style = options.number("perceptual_weight", 1.0), options.number("style_weight", 0)
    loss = _loss(
        "VGGFeatures",
        layers={layer: layers.number(layer) for layer in layers} or dict(_LAYERS),
        network=network,
        criterion=criterion,
        feature_weight=content,
        style_weight=style,
        normalize=options.flag("use_input_norm", True),
        range_norm=options.flag("range_norm", False),
        weights=None,
    )
    return {"weight": weight if content or style else 0, "loss": loss}


def _ldl(options: Options, train: Options) -> Config:
    if not train.number("ema_decay", 0):
        raise Refusal(f"{options.name} is LDL, which needs a moving average. Set train.ema_decay.")
    # BasicSR names the distance as the type.
    criteria = {"ldlloss": "l1", "l1loss": "l1", "mseloss": "l2", "charbonnierloss": "charbonnier"}
    if options.kind() not in criteria:
        options.lose("type", "This distance is unknown here. L1 takes its place.")
    criterion = _criterion(options, criteria.get(options.kind(), "l1"))
    return {"of": "with_average", "loss": _loss("LDL", criterion=criterion)}


def _plain(options: Options) -> Config:
    """A loss that needs only the prediction and the target."""
    kind = options.kind()
    if kind == "mseloss":
        return {"_target_": "torch.nn.MSELoss"}
    if kind == "charbonnierloss":  # Their eps is the square of ours.
        return _loss("Charbonnier", epsilon=math.sqrt(options.number("eps", 1e-12, least=1e-30)))
    if kind == "mssimloss":
        options.remark(
            "type", "MS-SSIM is the paper's, on RGB. traiNNer-redux's is on luma, less brightness."
        )
        return _loss("MSSSIMLoss", padded=True)
    if kind == "ffloss":
        options.expect("ave_spectrum", False, "Each image has its own spectrum.")
        options.expect("batch_matrix", False, "Each image has its own weights.")
        return _loss(
            "FocalFrequency",
            alpha=options.number("alpha", 1),
            patch_factor=options.count("patch_factor", 1),
            log_matrix=options.flag("log_matrix", False),
        )
    if kind == "colorloss":
        return _loss("ColorLoss", criterion=_criterion(options, "l1"), scale=options.count("scale", 4))
    if kind == "hsluvloss":
        options.lose_whole("There is no loss in HSLuv. ColorLoss, on the chroma, takes its place.")
        return _loss("ColorLoss")
    return _loss({"l1loss": "L1", "distsloss": "DISTSLoss", "lpipsloss": "LPIPSLoss"}[kind])


def _criterion(options: Options, default: str) -> str:
    if (criterion := str(options.text("criterion", default))) in ("l1", "l2", "charbonnier"):
        return criterion
    options.lose("criterion", "This distance is unknown here. L1 takes its place.")
    return "l1"
