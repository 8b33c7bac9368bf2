"""Which files in a folder are images."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from cycletrain.errors import Refusal
from cycletrain.images.archive import File

# Not by content: camera raw files start as TIFFs do.
HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
NEWER_SUFFIXES = HEIF_SUFFIXES | {".avif"}
SUFFIXES = NEWER_SUFFIXES | {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp"}
FORMATS = "PNG, JPEG, WebP, TIFF, BMP, AVIF or HEIC"

_File = TypeVar("_File", bound=File)


class Listing(NamedTuple):
    images: dict[str, list[Path]]
    """By stem, in order. Files that share a stem are a problem."""
    folders: list[Path]
    others: list[Path]

    def clashes(self) -> list[str]:
        return [clash(paths) for paths in self.images.values() if len(paths) > 1]


def clash(files: Sequence[File]) -> str:
    return f"{' and '.join(map(str, files))} have the same stem. Rename or remove one."


def of_one_stem(files: Sequence[_File]) -> tuple[list[_File], list[_File]]:
    """Those that count, and those that are spare: a phone exports a photo as both HEIC and JPEG."""
    older = [each for each in files if each.suffix.lower() not in NEWER_SUFFIXES] or list(files)
    return older, [each for each in files if each not in older]


def entries_of(folder: Path) -> list[Path]:
    """Without hidden ones, such as the `._*` files that macOS leaves."""
    try:
        return sorted(each for each in folder.iterdir() if each.name[0] != "." and each.name != "__MACOSX")
    except FileNotFoundError as error:
        raise Refusal(f"{folder} does not exist.") from error
    except OSError as error:
        raise Refusal(f"{folder} cannot be listed as a folder: {error.strerror}.") from error


def list_folder(folder: Path) -> Listing:
    images, folders, others = defaultdict(list), [], []
    for entry in entries_of(folder):
        if entry.is_dir():
            folders.append(entry)
        elif entry.suffix.lower() in SUFFIXES:
            # macOS and Linux spell accented names differently.
            images[unicodedata.normalize("NFC", entry.stem)].append(entry)
        else:
            others.append(entry)
    for stem, paths in images.items():
        images[stem], spare = of_one_stem(paths)
        others += spare
    return Listing(dict(sorted(images.items())), folders, others)
