"""Which files in a folder are images."""

import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from cycletrain.errors import Refusal

# Not by content: camera raw files start as TIFFs do.
_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp"})


class Listing(NamedTuple):
    images: dict[str, list[Path]]
    """By stem, in order. Files that share a stem are a problem."""
    folders: list[Path]
    others: list[Path]

    def clashes(self) -> list[str]:
        return [
            f"{' and '.join(map(str, paths))} have the same stem. Rename or remove one."
            for paths in self.images.values()
            if len(paths) > 1
        ]


def list_folder(folder: Path) -> Listing:
    """Without hidden entries, such as the `._*` files that macOS leaves."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except FileNotFoundError as error:
        raise Refusal(f"{folder} does not exist.") from error
    except OSError as error:
        raise Refusal(f"{folder} cannot be listed as a folder: {error.strerror}.") from error
    images, folders, others = defaultdict(list), [], []
    for entry in entries:
        if entry.is_dir():
            folders.append(entry)
        elif entry.suffix.lower() in _SUFFIXES:
            # macOS and Linux spell accented names differently.
            images[unicodedata.normalize("NFC", entry.stem)].append(entry)
        else:
            others.append(entry)
    return Listing(dict(sorted(images.items())), folders, others)
