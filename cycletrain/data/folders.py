"""Finds and pairs the images at the locations that a user names, ready to be decoded."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from cycletrain.data.locations import LeftOut, Located, Side, lists_pairs, locate
from cycletrain.data.pairing import Size, fits, one_side, pair_up
from cycletrain.data.source import Images, Source, in_parallel
from cycletrain.errors import Refusal, printable, refuse_all
from cycletrain.images.archive import File
from cycletrain.images.arrays import ImagePair, crop_to_multiple, narrow
from cycletrain.images.read import read_image, read_size
from cycletrain.scales import SCALES, SCALES_IN_WORDS

logger = logging.getLogger(__name__)


@dataclass
class Dataset:
    """The images at a location, as far as their names and headers tell."""

    sources: list[Source] = field(default_factory=list)
    rule: str = ""
    """How its files pair, with an example."""
    left_out: list[LeftOut] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def tell(self) -> None:
        """Log how the files pair, and warn of what was left out."""
        if self.rule:
            logger.info("Pairing %s.", printable(self.rule))
        for warning in (*(group for group in self.left_out if group.matters), *self.doubts):
            logger.warning("%s", printable(str(warning)))


def find_dataset(
    place: Path, lr_place: Path | None, scale: int, side: Side = "hr", *, basic: bool = False
) -> Dataset:
    """Find and pair the images in `place` and `lr_place`, sorted by name. Only their headers are read.

    Each image will be cropped to a multiple of `scale`. `side` is what `place` holds. With `basic`, AVIF and
    HEIC files are not read, and files of the other side that lie in `place` are not left out.
    """
    found, located = Dataset(), []
    places: list[tuple[Path | None, Side]] = [(place, side), (lr_place, "lr")]
    for path, role in places:
        try:
            located += [locate(path, role, found.problems, newer_formats=not basic)] if path else []
        except Refusal as refusal:
            found.problems += {str(refusal)}.difference(found.problems)
    if len(located) < 1 + (lr_place is not None):
        return found
    hr, unreadable = located[0], dict[File, str]()
    sizes = _sizes((file for location in located for file in location.files.values()), unreadable)
    if lr_place is None:
        hr, found.doubts = (hr, []) if basic else one_side(hr, sizes, side)
        groups = {name: (file,) for name, file in hr.files.items()}
        found.left_out = hr.left_out
    else:
        groups = _paired(found, hr, located[1], sizes, scale)  # type: ignore[assignment]
    found.problems += [unreadable[file] for files in groups.values() for file in files if file in unreadable]
    origin = "\0".join(str(location.place.absolute()) for location in located)
    for name, files in groups.items():
        if all(file in sizes for file in files):
            height, width = (length - length % scale for length in sizes[files[0]])
            found.sources.append(Source(name, (height, width), partial(_load, scale, *files), files, origin))
    return found


def find_images(
    place: Path,
    lr_place: Path | None,
    scale: int,
    problems: list[str],
    side: Side = "hr",
    *,
    basic: bool = False,
) -> list[Source]:
    """Return the images of `find_dataset`, log what it found, and add its problems to `problems`."""
    found = find_dataset(place, lr_place, scale, side, basic=basic)
    found.tell()
    problems += found.problems
    return found.sources


def unused_lr(place: Path, lr_place: object, lr_key: str) -> list[str]:
    """Report a list of pairs that is named only as HR, since its LR column would be ignored."""
    if lr_place or not lists_pairs(place):
        return []
    return [
        f"{place} lists pairs, but is named only as the HR. To use its LR too, add {lr_key}{place}. "
        "To have LR made from HR, list only the HR files."
    ]


def read_pairs(hr: Path, lr: Path | None, scale: int) -> tuple[list[ImagePair], list[str]]:
    """Decode the valid pairs, sorted by name, and list all problems. Without `lr`, LR is made by bicubic."""
    problems: list[str] = []
    sources = find_images(hr, lr, scale, problems)
    return list(in_parallel(lambda source: source.pair(scale), sources, "Reading", problems)), problems


def scale_between(hr_place: Path, lr_place: Path) -> int:
    """Infer the scale from the median image sizes, which needs no pairing and ignores odd files."""
    groups = [find_dataset(hr_place, None, 1), find_dataset(lr_place, None, 1, "lr")]
    refuse_all("The data", [problem for group in groups if not group.sources for problem in group.problems])
    hr, lr = (median(math.prod(image.size) for image in group.sources) for group in groups)
    ratio = (hr / lr) ** 0.5
    if round(ratio) not in SCALES:
        raise Refusal(
            f"The images in {hr_place} are {ratio:.2g} times as wide as those in {lr_place}, but the scale "
            f"must be {SCALES_IN_WORDS}.{' Name the HR folder first.' * (ratio < 1)}"
        )
    return round(ratio)


def with_scale(hr_place: Path, lr_place: Path) -> tuple[int, Dataset]:
    """Infer the scale and pair the images at it. Of mixed scales, take the one that pairs the most."""
    tried: dict[int, Dataset] = {}
    with suppress(Refusal):
        scale = scale_between(hr_place, lr_place)
        if not tried.setdefault(scale, find_dataset(hr_place, lr_place, scale)).problems:
            return scale, tried[scale]
    for scale in (4, 2, 3, 8):
        tried[scale] = tried.get(scale) or find_dataset(hr_place, lr_place, scale)
    scale = max(tried, key=lambda tried_scale: len(tried[tried_scale].sources))
    if not tried[scale].sources:
        scale = scale_between(hr_place, lr_place)
    return scale, tried[scale]


def _sizes(files: Iterable[File], unreadable: dict[File, str]) -> dict[File, Size]:
    sizes = {}
    for file in dict.fromkeys(files):
        try:
            sizes[file] = read_size(file)
        except Refusal as refusal:
            unreadable[file] = str(refusal)
    return sizes


def _paired(
    found: Dataset, hr: Located, lr: Located, sizes: dict[File, Size], scale: int
) -> dict[str, tuple[File, File]]:
    pairing = pair_up(hr, lr, sizes, scale)
    pairs = {
        name: (file, pairing.partners[name]) for name, file in hr.files.items() if name in pairing.partners
    }
    found.problems += pairing.problems
    found.doubts += pairing.doubts
    found.left_out = [
        *hr.left_out,
        *(group for group in lr.left_out if group not in hr.left_out),
        *pairing.left_out,
    ]
    if pairs:
        found.rule = "{}, such as {} with {}".format(pairing.rule, *next(iter(pairs.values())))
    measured = {name: (sizes[a], sizes[b]) for name, (a, b) in pairs.items() if a in sizes and b in sizes}
    wrong = dict.fromkeys(name for name, both in measured.items() if not fits(*both, scale))
    found.problems += _size_problems({name: (*pairs[name], *measured[name]) for name in wrong}, scale)
    longer = [
        name
        for name, (large, small) in measured.items()
        if name not in wrong and small != (large[0] // scale, large[1] // scale)
    ]
    if longer:
        found.doubts.append(
            f"{len(longer)} of the LR files, such as {pairs[longer[0]][1]}, have their size rounded up. "
            "Their extra last row or column is dropped."
        )
    return {name: files for name, files in pairs.items() if name not in wrong}


def _size_problems(wrong: dict[str, tuple[File, File, Size, Size]], scale: int) -> list[str]:
    problems = [
        f"{small} is {its[1]}x{its[0]}, but {large} at scale {scale} needs "
        f"{size[1] // scale}x{size[0] // scale}."
        for large, small, size, its in wrong.values()
    ]
    for other in SCALES if wrong else ():
        if all(fits(size, its, other) for _, _, size, its in wrong.values()):
            cause = "is stored at HR's size" if other == 1 else f"is for scale {other}"
            more = f" The same goes for {len(wrong) - 1} more." * (len(wrong) > 1)
            return [f"{problems[0]}{more} That LR {cause}: set scale={other}, or --scale {other}."]
    return problems


def _load(scale: int, file: File, lr_file: File | None = None) -> Images:
    image = crop_to_multiple(narrow(read_image(file)), scale)
    if lr_file is None:
        return image, None
    lr, (height, width) = narrow(read_image(lr_file)), (side // scale for side in image.shape[:2])
    if not (0 <= lr.shape[0] - height <= 1 and 0 <= lr.shape[1] - width <= 1):
        found = f"{lr.shape[1]}x{lr.shape[0]}"
        raise Refusal(f"{lr_file} is {found}, but {file} at scale {scale} needs {width}x{height}.")
    return image, lr[:height, :width]
