"""Puts the converted parts together as one experiment."""

import re
from dataclasses import dataclass
from pathlib import Path

from cycletrain.config.keys import Config
from cycletrain.convert.data import SYNTHETIC, convert_training_set, convert_validation
from cycletrain.convert.degradation import convert_degradation
from cycletrain.convert.losses import convert_losses
from cycletrain.convert.networks import convert_critic, convert_generator, convert_weights
from cycletrain.convert.optim import convert_optimizer, convert_schedule
from cycletrain.convert.options import Account, Options
from cycletrain.errors import Refusal
from cycletrain.scales import SCALES, SCALES_IN_WORDS

_MODELS = (
    "srmodel",
    "swinirmodel",
    "hatmodel",
    "srganmodel",
    "esrganmodel",
    "realesrnetmodel",
    "realesrganmodel",
)
_MACHINERY = (
    *("dist_params", "find_unused_parameters", "use_channels_last", "fast_matmul", "compile_mode"),
    "auto_resume",
)


@dataclass(frozen=True)
class Experiment:
    groups: dict[str, str | None]
    """The file that it chooses in each config group."""
    config: Config
    images: list[str]
    """The lines of the list of training images that the config names, if it names one."""
    account: Account


def convert_options(root: Options, list_file: Path) -> Experiment:
    """Convert a whole option file. `list_file` is where a list of its training images would be written."""
    if "train" not in root:
        raise Refusal("It has no `train` section. Convert the file that you train with, not one for testing.")
    train, scale = root.section("train"), root.count("scale")
    if scale not in SCALES:
        raise root.wrong("scale", SCALES_IN_WORDS)
    is_redux = "model_type" not in root
    model = root.text("model_type", "SRModel").lower().removesuffix("_basicsr")
    if model not in _MODELS:
        root.lose("model_type", "This model's own step is unknown here. BasicSR's usual one takes its place.")

    batches, images = convert_training_set(root, scale, list_file)
    validation = convert_validation(root, scale)
    batches["data"] |= validation.pop("data")
    synthetic = root.section("datasets").section("train").kind() == SYNTHETIC
    if root.flag("high_order_degradation", synthetic) != synthetic:
        root.lose("high_order_degradation", "The training set's type decides whether LR is made.")
    if not is_redux and model in _MODELS:
        # BasicSR's other models pass these over.
        train.skip(*["gan_opt"] * ("gan" not in model), *["ldl_opt"] * (model != "realesrganmodel"))
    sharpened, sharpens_input, sharpens_real = _sharpening(root, model, synthetic)
    losses = convert_losses(train, relativistic=model == "esrganmodel", sharpened=sharpened)
    if not losses["generator"] and not any(key.startswith("train.") for key in root.account.lost):
        raise Refusal("Its `train` section has no loss with a weight above 0.")

    groups: dict[str, str | None] = {"recipe": None}
    config: Config = {"recipe": {"_target_": "cycletrain.recipes.Supervised"}, "scale": scale}
    groups["generator"], config["generator"] = convert_generator(
        root.section("network_g", required=True), scale
    )
    schedule = {"schedule": convert_schedule(train)}
    optim = {"generator": convert_optimizer(train.section("optim_g", required=True)) | schedule}
    if "critic" in losses:
        config["recipe"] = {
            "_target_": "cycletrain.recipes.ESRGAN",
            "relativistic": model == "esrganmodel",
            "sharpen_real": sharpens_real,
        }
        groups["critic"], config["critic"] = convert_critic(root.section("network_d", required=True))
        optim["critic"] = convert_optimizer(train.section("optim_d", required=True)) | schedule
        train.expect("net_d_iters", 1, "Both networks move at every step.")
        train.expect("net_d_init_iters", 0, "Both networks move from the first step.")
    root.skip("network_d")
    train.skip("optim_d", "net_d_iters", "net_d_init_iters")

    config |= convert_weights(root.section("path"), with_critic="critic" in losses)
    config |= batches | {"losses": losses, "optim": optim} | _training(root, train) | validation | _logs(root)
    if synthetic:
        config["degradation"] = convert_degradation(root, sharpen=sharpens_input, is_redux=is_redux)
    root.skip(*_MACHINERY)
    root.lose_unread()
    return Experiment(
        groups, {key: value for key, value in config.items() if value != {}}, images, root.account
    )


def _sharpening(root: Options, model: str, synthetic: bool) -> tuple[set[str], bool, bool]:
    """The terms with a sharpened target, whether LR is made from that, and whether the critic sees it."""
    if model == "realesrganmodel":
        keys = {"pixel": "l1_gt_usm", "perceptual": "percep_gt_usm"}
        return (
            {term for term, key in keys.items() if root.flag(key, True)},
            True,
            root.flag("gan_gt_usm", True),
        )
    if model == "realesrnetmodel" and synthetic and root.flag("gt_usm", False):
        return {"pixel", "perceptual"}, True, False
    if model == "realesrnetmodel":
        root.skip("gt_usm")  # With pairs, that model ignores it.
    return set(), False, False


def _training(root: Options, train: Options) -> Config:
    config: Config = {"steps": train.count("total_iter"), "max_norm": None, "precision": "fp32"}
    if "manual_seed" in root:
        config["seed"] = root.count("manual_seed", least=0)
    if train.flag("grad_clip", False):
        config["max_norm"] = train.number("grad_clip_max_norm", 1.0, least=1e-30)
    if root.flag("use_amp", False):
        config["precision"] = "bf16" if root.flag("amp_bf16", False) else "fp16"
    if root.flag("use_compile", False):
        config["compile"] = True
    if decay := train.number("ema_decay", 0, most=1 - 1e-9):
        config["ema_decay"] = decay
        train.remark(
            "ema_decay", "At step n the decay is at most (1 + n) / (10 + n), so it forgets the start."
        )
        if "ema_power" in train:
            train.lose("ema_power", "The moving average has a warm-up of its own.")
    train.expect("use_moa", False, "There is no mixture of augmentations.")
    train.skip("grad_clip_max_norm", "ema_power", "moa_augs", "moa_probs", "moa_debug", "moa_debug_limit")
    root.skip("amp_bf16")
    return config


def _logs(root: Options) -> Config:
    logger, config = root.section("logger"), Config()
    if "print_freq" in logger:
        config["log_every"] = logger.count("print_freq")
    if "save_checkpoint_freq" in logger:
        config |= dict.fromkeys(("checkpoint_every", "keep_every"), logger.count("save_checkpoint_freq"))
    if logger.flag("use_tb_logger", False):
        logger.remark("use_tb_logger", "Metrics go to metrics.csv. Add TensorBoard's logger under `loggers`.")
    logger.skip("save_checkpoint_format")
    wandb = logger.section("wandb")
    config["wandb"] = {"project": wandb.text("project")} if "project" in wandb else {"mode": "disabled"}
    if "name" in root:
        config["run_dir"] = "runs/" + re.sub(r"[^\w+-]+", "_", root.text("name"))
    return config
