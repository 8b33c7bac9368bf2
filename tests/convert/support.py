"""Option files in the manner of each trainer, with tiny networks."""

import yaml

from tests.support import cycletrain

_ADAM = {"type": "Adam", "lr": 1e-4, "weight_decay": 0, "betas": [0.9, 0.99]}
_RRDB = {"type": "RRDBNet", "num_in_ch": 3, "num_out_ch": 3, "num_feat": 8, "num_block": 1, "num_grow_ch": 4}
_KERNELS = ["iso", "aniso", "generalized_iso", "generalized_aniso", "plateau_iso", "plateau_aniso"]


def merged(base, **changes):
    """Sections are merged, and None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], **value) if is_section else value
    return {key: value for key, value in result.items() if value is not None}


def edsr(hr="hr", lr="lr"):
    pairs = {"type": "PairedImageDataset", "dataroot_gt": str(hr), "dataroot_lq": str(lr)}
    return {
        "name": "small",
        "model_type": "SRModel",
        "scale": 4,
        "num_gpu": 0,
        "manual_seed": 3,
        "datasets": {
            "train": pairs | {"gt_size": 32, "use_hflip": True, "use_rot": True, "batch_size_per_gpu": 2}
        },
        "network_g": {"type": "EDSR", "num_feat": 8, "num_block": 1, "upscale": 4, "res_scale": 0.1},
        "path": {},
        "train": {
            "ema_decay": 0.999,
            "optim_g": dict(_ADAM),
            "scheduler": {"type": "MultiStepLR", "milestones": [2], "gamma": 0.5},
            "total_iter": 4,
            "warmup_iter": -1,
            "pixel_opt": {"type": "L1Loss", "loss_weight": 1.0, "reduction": "mean"},
        },
        "logger": {"print_freq": 1},
    }


def esrgan(hr="hr", lr="lr"):
    return merged(
        edsr(hr, lr) | {"network_g": _RRDB},
        model_type="ESRGANModel",
        datasets={"train": {"gt_size": 128}},
        network_d={"type": "VGGStyleDiscriminator", "num_in_ch": 3, "num_feat": 2},
        train={
            "optim_d": dict(_ADAM),
            "pixel_opt": {"loss_weight": 0.01},
            "perceptual_opt": {"type": "PerceptualLoss", "layer_weights": {"conv2_1": 1}, "criterion": "l1"},
            "gan_opt": {"type": "GANLoss", "gan_type": "vanilla", "loss_weight": 0.05},
        },
    )


def real_esrgan(hr="hr", scale=4):
    """With the ranges of Real-ESRGAN's paper."""
    options = merged(
        esrgan(hr),
        model_type="RealESRGANModel",
        scale=scale,
        gt_size=32,
        l1_gt_usm=True,
        percep_gt_usm=True,
        gan_gt_usm=False,
        resize_prob=[0.2, 0.7, 0.1],
        resize_range=[0.15, 1.5],
        noise_range=[1, 30],
        poisson_scale_range=[0.05, 3],
        second_blur_prob=0.8,
        resize_prob2=[0.3, 0.4, 0.3],
        resize_range2=[0.3, 1.2],
        noise_range2=[1, 25],
        poisson_scale_range2=[0.05, 2.5],
        datasets={
            "train": {"type": "RealESRGANDataset", "dataroot_lq": None, "gt_size": 32, "use_rot": False}
        },
        network_g={"scale": scale},
        network_d={"type": "UNetDiscriminatorSN", "num_feat": 4},
        train={
            "pixel_opt": {"loss_weight": 1.0},
            "perceptual_opt": {"layer_weights": {"conv1_2": 0.1, "conv5_4": 1}, "perceptual_weight": 0.7},
        },
    )
    for order, sigma in (("", 3), ("2", 1.5)):
        shared = {"gaussian_noise_prob": 0.5, "gray_noise_prob": 0.4, "jpeg_range": [30, 95]}
        options |= {key + order: value for key, value in shared.items()}
        blur = {"kernel_list": _KERNELS, "kernel_prob": [0.45, 0.25, 0.12, 0.03, 0.12, 0.03]}
        blur |= {"sinc_prob": 0.1, "blur_sigma": [0.2, sigma]}
        options["datasets"]["train"] |= {key + order: value for key, value in blur.items()}
    options["datasets"]["train"]["final_sinc_prob"] = 0.8
    return options


def redux(hr="hr", lr="lr"):
    dataset = {"type": "pairedimagedataset", "dataroot_gt": [str(hr)], "dataroot_lq": [str(lr)]}
    return {
        "name": "4x_small",
        "scale": 4,
        "use_amp": True,
        "num_gpu": "auto",
        "datasets": {"train": dataset | {"lq_size": 8, "batch_size_per_gpu": 1, "accum_iter": 2}},
        "network_g": {"type": "ultracompact", "num_feat": 8},
        "train": {
            "ema_decay": 0.99,
            "grad_clip": True,
            "grad_clip_max_norm": 10,
            "optim_g": {"type": "AdamW", "lr": "5e-4", "betas": [0, 0.99]},
            "total_iter": 2,
            "losses": [
                {"type": "charbonnierloss", "loss_weight": 1.0},
                {"type": "mssimloss", "loss_weight": 0.5},
                {"type": "ldlloss", "loss_weight": 1.0},
                {"type": "ffloss", "loss_weight": 0.2},
                {"type": "colorloss", "loss_weight": 1.0},
                {"type": "fliploss", "loss_weight": 0},
            ],
        },
        "logger": {"print_freq": 1},
    }


def convert(folder, options, *flags):
    """Convert a dict or a text to the experiment `mine` of the config folder `folder`."""
    source = folder / "theirs.yml"
    source.write_text(options if isinstance(options, str) else yaml.safe_dump(options, sort_keys=False))
    return cycletrain("convert", source, folder / "experiment/mine.yaml", *flags)
