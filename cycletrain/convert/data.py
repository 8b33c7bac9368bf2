"""Carries over `datasets` and `val`: the images, the batches, and how the run is scored."""

import re
from pathlib import Path

from cycletrain.config.keys import Config
from cycletrain.convert.options import Options
from cycletrain.errors import Refusal

SYNTHETIC = "realesrgandataset"
_PAIRED = ("pairedimagedataset", "realesrganpaireddataset")
_LOADER = (
    *("num_worker_per_gpu", "dataset_enlarge_ratio", "prefetch_mode", "num_prefetch_queue"),
    *("prefetch_factor", "pin_memory", "persistent_workers"),
)
_SHAPE = re.compile(r"\s+\(\d+(, ?\d+)+\)(\s+\d+)?$")


def convert_training_set(root: Options, scale: int, list_file: Path) -> tuple[Config, list[str]]:
    """Return the keys for the images and their batches, and the lines of `list_file` if those name it."""
    dataset = root.section("datasets").section("train", required=True)
    dataset.skip("name", *_LOADER)
    dataset.expect("use_shuffle", True, "Patches are always drawn at random.")
    hr, lr = _folders(dataset)
    data: Config = {"hr": hr[0] if len(hr) == 1 else hr}
    if lr:
        data["lr"] = lr[0] if len(lr) == 1 else lr
    if lines := _listed_images(dataset, hr, lr):
        data = dict.fromkeys(data, str(list_file.absolute()))

    mirrors = dataset.flag("use_hflip", dataset.flag("use_flip", "lq_size" in dataset))
    turns = dataset.flag("use_rot", "lq_size" in dataset)
    if turns and not mirrors:
        dataset.lose("use_rot", "Quarter turns come only with flips, so there are neither.")
    data |= {"flip": mirrors and (turns or "horizontal"), "zooms": [1]}

    devices = 1 if root.value("num_gpu", "auto") == "auto" else max(root.count("num_gpu", least=0), 1)
    if devices > 1:
        root.remark("num_gpu", f"batch_size is that of all GPUs together. Add devices={devices} to use them.")
    elif root.value("num_gpu", None) == "auto":
        root.remark("num_gpu", "batch_size is one GPU's. For N GPUs, multiply it by N and add devices=N.")
    accumulate = dataset.count("accum_iter", 1)
    config = {
        "data": data,
        "patch_size": _patch_size(root, dataset, scale),
        "batch_size": dataset.count("batch_size_per_gpu") * devices * accumulate,
        "accumulate": accumulate,
    }
    return config, lines


def convert_validation(root: Options, scale: int) -> Config:
    """Return the keys for the validation sets, their interval and their scores."""
    datasets, val = root.section("datasets"), root.section("val")
    names = [name for name in datasets if name.split("_")[0] == "val" and name in datasets]
    if not names or "val" not in root or not val.flag("val_enabled", True):
        datasets.skip(*names)
        val.skip(*val)
        root.remark("val", "There is no validation, so up to five training images are held out for it.")
        return {"data": {}}

    sets: dict[str, Config] = {}
    for dataset in map(datasets.section, names):
        stem = re.sub(r"\W+", "_", dataset.text("name", "val"), flags=re.ASCII).strip("_")
        stem = stem if stem[:1].isalpha() else f"set_{stem}"
        hr, lr = _folders(dataset)
        for index, folder in enumerate(hr):
            name = f"{stem}_{len(sets) + 1}" if stem in sets else stem
            sets[name] = {"hr": folder} | ({"lr": lr[index]} if lr else {})
        if len(hr) > 1:
            dataset.remark("dataroot_gt", "Each folder is scored apart, and the first decides best/.")
    first = sets.pop(next(iter(sets)))
    data = {f"val_{side}": folder for side, folder in first.items()} | ({"val_sets": sets} if sets else {})
    config: Config = {"data": data}
    if "val_freq" in val:
        config["validate_every"] = val.count("val_freq")
    if val.flag("save_img", False):
        val.remark("save_img", "report.html shows crops. For whole images, run `upscale` on a snapshot.")
    val.skip("pbar", "suffix", "tile_size", "tile_overlap")
    if not val.flag("metrics_enabled", True):
        val.skip("metrics")
        return config
    return config | _metrics(val.section("metrics"), scale)


def _metrics(metrics: Options, scale: int) -> Config:
    """The first one that cycletrain has becomes the monitor."""
    names = []
    for metric in map(metrics.section, metrics):
        name = metric.kind().removeprefix("calculate_").removesuffix("_pt")
        if name in ("psnr", "ssim"):
            metric.expect("crop_border", scale, f"Scores leave out a border of the scale, {scale} pixels.")
            metric.expect("better", "higher", "Higher is better.")
            names.append(name if metric.flag("test_y_channel", False) else f"rgb_{name}")
        elif name in ("lpips", "dists"):
            metric.expect("better", "lower", "Lower is better.")
            names.append(name)
        else:
            metric.lose_whole("This score is unknown here. Add your own under `metrics`.")
    config: Config = {"monitor": f"val/{names[0]}"} if names else {}
    if perceptual := [name for name in ("lpips", "dists") if name in names]:
        config["perceptual"] = {"metrics": perceptual}
    return config


def _folders(dataset: Options) -> tuple[list[str], list[str]]:
    """The HR folders, and as many LR folders or none."""
    kind = dataset.kind()
    if kind not in (SYNTHETIC, *_PAIRED):
        dataset.lose("type", "This kind of dataset is unknown here. Its folders are read as plain images.")
    hr = dataset.texts("dataroot_gt")
    lr = dataset.texts("dataroot_lq") if kind in _PAIRED or "dataroot_lq" in dataset else []
    if kind == SYNTHETIC and lr:
        dataset.lose("dataroot_lq", "This kind of dataset makes its own LR.")
        lr = []
    if lr and len(lr) != len(hr):
        raise dataset.wrong("dataroot_lq", f"as many folders as dataroot_gt, which has {len(hr)}")
    dataset.section("io_backend").expect(
        "type", "disk", "Only image files are read. Name their folders in place of the databases."
    )
    if dataset.text("filename_tmpl", "{}") != "{}":
        dataset.remark("filename_tmpl", "The rule that pairs the names is inferred, and printed.")
    return hr, lr


def _patch_size(root: Options, dataset: Options, scale: int) -> int:
    # Real-ESRGAN crops by the key at the top, and never reads its dataset's.
    owner = root if "gt_size" in root and dataset.kind() == SYNTHETIC else dataset
    if "lq_size" in dataset:
        size = dataset.count("lq_size")
    elif owner.count("gt_size") % scale:
        raise owner.wrong("gt_size", f"a multiple of the scale, {scale}")
    else:
        size = owner.count("gt_size") // scale
    for section in (root, dataset):
        section.expect(
            "gt_size", size * scale, f"The file also sets an HR patch of {size * scale}, which won."
        )
    return size


def _listed_images(dataset: Options, hr: list[str], lr: list[str]) -> list[str]:
    """The lines of a `meta_info` file with whole paths, since theirs start from the data's folders."""
    key = "meta_info" if "meta_info" in dataset else "meta_info_file"
    if key not in dataset:
        return []
    instead = "so the whole of dataroot_gt is used"
    if len(hr) > 1:
        dataset.lose(key, f"One list cannot serve several folders, {instead}.")
        return []
    try:
        text = Path(dataset.text(key)).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError):
        dataset.lose(key, f"It cannot be read, {instead}. Convert in the folder that you trained from.")
        return []
    lines = []
    for line in filter(None, map(str.strip, text.splitlines())):
        names = [_SHAPE.sub("", line)]
        if lr and dataset.kind() == "realesrganpaireddataset":
            names = [name.strip() for name in line.split(",")]
            if len(names) != 2:
                raise Refusal(f"{dataset.full(key)} has the line {line!r}, but each must read `HR, LR`.")
        elif lr:
            name = Path(names[0])
            names.append(dataset.text("filename_tmpl", "{}").replace("{}", name.stem) + name.suffix)
        folders = (Path(folder).expanduser().absolute() for folder in (*hr, *lr))
        lines.append(", ".join(str(folder / name) for folder, name in zip(folders, names, strict=True)))
    if not lines:
        raise dataset.wrong(key, "a list of images, and that file is empty")
    return lines
