"""Reading an HR folder, and pairing it with an LR folder."""

import re
from functools import partial
from pathlib import Path

from cycletrain.data.source import Images, Source, in_parallel
from cycletrain.errors import Refusal
from cycletrain.images.listing import list_folder
from cycletrain.images.pixels import ImagePair, crop_to_multiple, narrow
from cycletrain.images.read import read_image, read_size

# DIV2K names the LR of 0001.png 0001x4.png.
_SCALE_SUFFIX = re.compile(r"(?P<stem>.+?)_?[xX](?P<scale>\d)")


def read_pairs(hr_dir: Path, lr_dir: Path | None, scale: int) -> tuple[list[ImagePair], list[str]]:
    """The sound pairs, sorted by name, and every problem found. Without `lr_dir`, LR is made by bicubic."""
    problems: list[str] = []
    sources = find_images(hr_dir, lr_dir, scale, problems)
    return list(in_parallel(lambda source: source.pair(scale), sources, "Reading", problems)), problems


def find_images(folder: Path, lr_dir: Path | None, scale: int, problems: list[str]) -> list[Source]:
    """By their headers alone, sorted by name. Each will be cropped to a multiple of `scale`."""
    files, partners = _list_images(folder, problems), {}
    if lr_dir is not None:
        lr_files = _list_images(lr_dir, problems)
        if not files or not lr_files:
            return []
        partners = _match(files, lr_files, folder, lr_dir, scale, problems)
    sources = []
    for name, path in files.items():
        try:
            height, width = (side - side % scale for side in read_size(path))
        except Refusal as refusal:
            problems.append(str(refusal))
            continue
        if lr_dir is None or name in partners:
            both = (path, partners[name]) if name in partners else (path,)
            sources.append(Source(name, (height, width), partial(_load, scale, *both), both))
    return sources


def _list_images(folder: Path, problems: list[str]) -> dict[str, Path]:
    try:
        listing = list_folder(folder)
    except Refusal as refusal:
        problems.append(str(refusal))
        return {}
    problems += listing.clashes()
    if not listing.images:
        inside = ", ".join(entry.name for entry in listing.folders[:8])
        hint = f" Subfolders are not searched; it has {inside}." if inside else ""
        problems.append(f"{folder} holds no PNG, JPEG, WebP, TIFF or BMP images.{hint}")
    return {stem: paths[0] for stem, paths in listing.images.items()}


def _match(
    hr_files: dict[str, Path],
    lr_files: dict[str, Path],
    hr_dir: Path,
    lr_dir: Path,
    scale: int,
    problems: list[str],
) -> dict[str, Path]:
    partners: dict[str, Path] = {}
    other_scales: dict[str, Path] = {}
    for lr_stem, path in lr_files.items():
        stem, suffixed = lr_stem, _SCALE_SUFFIX.fullmatch(lr_stem)
        if stem not in hr_files and suffixed and suffixed["stem"] in hr_files:
            stem = suffixed["stem"]
            if int(suffixed["scale"]) != scale:
                other_scales[stem] = path
                continue
        if stem not in hr_files:
            problems.append(f"{path} has no HR partner in {hr_dir}.")
        elif partners.setdefault(stem, path) != path:
            problems.append(f"{hr_files[stem]} has two LR partners, {partners[stem]} and {path}. Remove one.")
    for stem, path in hr_files.items():
        if stem not in partners:
            hint = f" {other_scales[stem].name} is not for scale {scale}." if stem in other_scales else ""
            problems.append(f"{path} has no LR partner in {lr_dir}.{hint}")
    return partners


def _load(scale: int, path: Path, lr_path: Path | None = None) -> Images:
    image = crop_to_multiple(narrow(read_image(path)), scale)
    if lr_path is None:
        return image, None
    lr, (height, width) = narrow(read_image(lr_path)), (side // scale for side in image.shape[:2])
    if lr.shape[:2] != (height, width):
        found = f"{lr.shape[1]}x{lr.shape[0]}"
        raise Refusal(f"{lr_path} is {found}, but {path} at scale {scale} needs {width}x{height}.")
    return image, lr
