"""Reading an HR folder, and pairing it with an LR folder."""

import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from cycletrain.errors import Refusal
from cycletrain.images.listing import list_folder
from cycletrain.images.pixels import ImagePair, Pixels, crop_to_multiple, narrow
from cycletrain.images.read import read_image
from cycletrain.images.resize import bicubic_down

# DIV2K names the LR of 0001.png 0001x4.png.
_SCALE_SUFFIX = re.compile(r"(?P<stem>.+?)_?[xX](?P<scale>\d)")
_Loaded = TypeVar("_Loaded")


def read_pairs(hr_dir: Path, lr_dir: Path | None, scale: int) -> tuple[list[ImagePair], list[str]]:
    """The sound pairs, sorted by name, and every problem found. Without `lr_dir`, LR is made by bicubic."""
    problems: list[str] = []
    hr_files = _list_images(hr_dir, problems)
    partners: dict[str, Path] = {}
    if lr_dir is not None:
        lr_files = _list_images(lr_dir, problems)
        if not hr_files or not lr_files:
            return [], problems
        partners = _match(hr_files, lr_files, hr_dir, lr_dir, scale, problems)

    def load(name: str) -> tuple[ImagePair | None, list[str]]:
        return _read_pair(name, hr_files[name], partners.get(name), scale)

    pairs = _load_all(load, hr_files, problems)
    return [pair for name, pair in pairs.items() if lr_dir is None or name in partners], problems


def read_images(folder: Path) -> tuple[dict[str, Pixels], list[str]]:
    """The sound images by stem, and every problem found."""
    problems: list[str] = []
    files = _list_images(folder, problems)

    def load(name: str) -> tuple[Pixels | None, list[str]]:
        try:
            return narrow(read_image(files[name])), []
        except Refusal as refusal:
            return None, [str(refusal)]

    return _load_all(load, files, problems), problems


def _load_all(
    load: Callable[[str], tuple[_Loaded | None, list[str]]], names: Collection[str], problems: list[str]
) -> dict[str, _Loaded]:
    loaded = {}
    with ThreadPoolExecutor(4) as pool:
        loading = tqdm(pool.map(load, names), "Reading", len(names), leave=False, delay=2, disable=None)
        for name, (result, faults) in zip(names, loading, strict=True):
            problems += faults
            if result is not None:
                loaded[name] = result
    return loaded


def bicubic_pair(name: str, hr: Pixels, scale: int) -> ImagePair:
    hr = crop_to_multiple(hr, scale)
    # An image smaller than one LR pixel has an empty LR, and is left out later like any small image.
    return ImagePair(name, bicubic_down(hr, scale) if hr.size else hr, hr)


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


def _read_pair(
    name: str, hr_path: Path, lr_path: Path | None, scale: int
) -> tuple[ImagePair | None, list[str]]:
    images, problems = [], []
    for path in [hr_path] if lr_path is None else [hr_path, lr_path]:
        try:
            images.append(narrow(read_image(path)))
        except Refusal as refusal:
            problems.append(str(refusal))
    if problems:
        return None, problems
    if lr_path is None:
        return bicubic_pair(name, images[0], scale), []
    hr, lr = images
    height, width = (side // scale for side in hr.shape[:2])
    if lr.shape[:2] != (height, width):
        found = f"{lr.shape[1]}x{lr.shape[0]}"
        return None, [f"{lr_path} is {found}, but {hr_path} at scale {scale} needs {width}x{height}."]
    return ImagePair(name, lr, crop_to_multiple(hr, scale)), []
