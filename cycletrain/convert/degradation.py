"""Carries over the degradations of Real-ESRGAN, and traiNNer-redux's extensions of them."""

from cycletrain.config.keys import Config
from cycletrain.convert.options import Options, Reference
from cycletrain.data import degradations
from cycletrain.data.degradations.blur import KINDS
from cycletrain.data.degradations.resample import MODES
from cycletrain.errors import Refusal

_PACKAGE = "cycletrain.data.degradations"
_KERNELS = {kind.removesuffix("tropic"): kind for kind in KINDS if kind != "sinc"}
_MODES = {mode: mode for mode in MODES if mode != "nearest"} | {"nearest-exact": "nearest"}
# Their Poisson noise counts 256 photons at white, where its deviation is therefore 16 levels.
_LEVELS_AT_WHITE = 16


def convert_degradation(root: Options, *, sharpen: bool, is_redux: bool) -> Config:
    """Return the pipeline that makes LR. With `sharpen`, it starts from the sharpened HR."""
    dataset = root.section("datasets").section("train")
    # The queue mixes batches, because each of theirs shares one resize. Here each sample has its own.
    root.skip("queue_size", "high_order_degradations_debug", "high_order_degradations_debug_limit")
    dataset.skip("blur_kernel_size", "blur_kernel_size2")  # They never read these.
    root.expect("thicklines_prob", 0, "There is no such stage.")
    root.expect("lq_usm", False, "There is no stage that sharpens by a random radius.")
    root.skip("lq_usm_radius_range")

    stages = {}
    for order in ("", "2"):
        key = "second_blur_prob" if order and not is_redux else f"blur_prob{order}"
        stages[f"blur{order}"] = _blur(dataset, order, root.number(key, 0 if is_redux else 1, most=1))
        up, down, keep = root.numbers(f"resize_prob{order}", length=3)
        stages[f"resample{order}"] = _stage(
            "Resample",
            zoom=root.numbers(f"resize_range{order}", length=2),
            of="lr" if order else "hr",
            directions={"down": down, "keep": keep, "up": up},
            **_resizers(root, order, is_redux),
        )
        stages[f"noise{order}"] = _noise(root, order)
        quality = root.numbers(f"jpeg_range{order}", length=2)
        chance = root.number(f"jpeg_prob{order}", 1, most=1) / (2 if order else 1)
        stages[f"jpeg{order}"] = _stage("Jpeg", quality=quality, probability=chance)
    stages["resample3"] = _stage("Resample", **_resizers(root, "3", is_redux))
    stages["ringing"] = _stage(
        "Blur",
        kinds="sinc",
        cutoff=[0.333, 1],
        size=dataset.numbers("final_kernel_range", [7, 21], 2),
        probability=dataset.number("final_sinc_prob", 0, most=1),
    )
    # The second JPEG is as likely to come after the last resize as before it.
    stages["jpeg3"] = _stage("Jpeg", quality=quality, probability=chance / (1 - chance), unless="jpeg2")
    for name, stage in stages.items():
        _require_valid(name, stage)
    return {
        "_target_": f"{_PACKAGE}.Pipeline",
        "scale": Reference("${scale}"),
        "sharpen": sharpen,
        "stages": stages,
    }


def _stage(kind: str, **arguments: object) -> Config:
    return {"_target_": f"{_PACKAGE}.{kind}", **arguments}


def _require_valid(name: str, stage: Config) -> None:
    arguments = dict(stage)
    try:
        getattr(degradations, arguments.pop("_target_").rpartition(".")[2])(**arguments)
    except Refusal as error:
        raise Refusal(f"Its degradations make a stage, {name}, that cannot be. {error}") from None


def _blur(dataset: Options, order: str, probability: float) -> Config:
    shares = _shares(dataset, f"kernel_list{order}", f"kernel_prob{order}", _KERNELS)
    sinc = dataset.number(f"sinc_prob{order}", 0, most=1)
    return _stage(
        "Blur",
        kinds={kind: round(share * (1 - sinc), 9) for kind, share in shares.items()} | {"sinc": sinc},
        sigma=dataset.numbers(f"blur_sigma{order}", length=2),
        beta=dataset.numbers(f"betag_range{order}", [0.5, 4], 2),
        plateau_beta=dataset.numbers(f"betap_range{order}", [1, 2], 2),
        size=dataset.numbers(f"kernel_range{order}", [7, 21], 2),
        probability=probability,
    )


def _noise(root: Options, order: str) -> Config:
    gaussian = root.number(f"gaussian_noise_prob{order}", 0, most=1)
    sigma = root.numbers(f"noise_range{order}", [0, 0], 2)
    poisson = [
        round(_LEVELS_AT_WHITE * end, 9) for end in root.numbers(f"poisson_scale_range{order}", [0, 0], 2)
    ]
    return _stage(
        "Noise",
        kinds={"gaussian": gaussian, "poisson": round(1 - gaussian, 9)},
        sigma=sigma,
        poisson_sigma=poisson,
        grey=root.number(f"gray_noise_prob{order}", 0, most=1),
        probability=int(any(sigma + poisson)),
    )


def _resizers(root: Options, order: str, is_redux: bool) -> Config:
    usual = ["bilinear", "bicubic", "nearest", "lanczos"] if is_redux else ["area", "bilinear", "bicubic"]
    key = f"resize_mode_list{order}"
    modes = _shares(root, key, f"resize_mode_prob{order}", _MODES) if key in root else usual
    return {"modes": modes, "antialias": is_redux}


def _shares(section: Options, key: str, weights_key: str, known: dict[str, str]) -> dict[str, float]:
    """The share of each name in a list, under our name for it."""
    names = section.texts(key)
    weights = section.numbers(weights_key, length=len(names))
    if unknown := [name for name in names if name not in known]:
        section.lose(key, f"{', '.join(unknown)} is unknown here, so the others take its share.")
    shares: dict[str, float] = {}
    for name, weight in zip(names, weights, strict=True):
        if name in known:
            shares[known[name]] = shares.get(known[name], 0) + weight
    if (total := sum(shares.values())) <= 0:
        raise section.wrong(key, f"a list that gives a chance to one of {', '.join(known)}")
    return {name: round(share / total, 9) for name, share in shares.items()}
