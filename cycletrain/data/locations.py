"""Lists the image files in a folder, a zip archive, a glob or a list file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal, NamedTuple, Self, TypeAlias

from cycletrain.errors import Refusal
from cycletrain.images.archive import MOST_FILES, File, members_of
from cycletrain.images.listing import FORMATS, NEWER_SUFFIXES, SUFFIXES, clash, entries_of, of_one_stem

Side: TypeAlias = Literal["hr", "lr"]
_Parts: TypeAlias = tuple[str, ...]

MOST_DEPTH = 16
_MOST_LIST_BYTES = 100 * 10**6
_MOST_NAMED = 8
_LISTS = (".txt", ".lst", ".list")
# What lies beside images, and is none.
_PAPERWORK = {
    "",
    *_LISTS,
    ".md",
    ".pdf",
    ".json",
    ".csv",
    ".xml",
    ".yaml",
    ".html",
    ".db",
    ".ini",
    ".m",
    ".py",
}
# BasicSR's meta_info.txt: `0001.png (480,480,3) 1` for an image, `000 100 (720,1280,3)` for a clip.
_SHAPE = re.compile(r"(\s+\d+)?\s+\(\d+(, ?\d+)+\)(\s+\d+)?$")


class LeftOut(NamedTuple):
    """Files that are not read, with the reason."""

    place: str
    why: str
    """What kind they are, as in `files that are no images`."""
    names: list[str]
    advice: str = ""
    matters: bool = True

    @classmethod
    def of(cls, place: Path, why: str, files: Iterable[File], advice: str = "", matters: bool = True) -> Self:
        return cls(
            str(place), why, [str(file).removeprefix(f"{place}{os.sep}") for file in files], advice, matters
        )

    def __str__(self) -> str:
        names = ", ".join(self.names[:_MOST_NAMED]) + " and more" * (len(self.names) > _MOST_NAMED)
        return f"Left out of {self.place}: {self.why} ({len(self.names)}): {names}. {self.advice}".strip()


@dataclass
class Located:
    """The image files at one location."""

    place: Path
    files: dict[str, File] = field(default_factory=dict)
    """In order, by their paths without the suffix, below the folder that they share."""
    left_out: list[LeftOut] = field(default_factory=list)
    is_selection: bool = False
    """Whether it may leave out images that the other side has."""
    names_pairs: bool = False
    """Whether it is a list with two columns, whose LR files are named after their HR."""


def locate(place: Path, side: Side, problems: list[str], *, newer_formats: bool = True) -> Located:
    """List the images at `place`. `side` picks a list's column, and `newer_formats` are AVIF and HEIC."""
    suffixes = SUFFIXES if newer_formats else SUFFIXES - NEWER_SUFFIXES
    found = Located(place)
    if place.suffix.lower() in _LISTS and place.is_file():
        files = _listed(found, side, suffixes, problems)
    elif place.is_file() and not _is_archive(place):
        raise Refusal(f"{place} is a file. Name a folder, a zip archive, a glob, or a .txt list of images.")
    else:
        base, pattern = _split(place)
        files = _matching(found, base, pattern) if pattern else _in_folder(found, base, suffixes)
    by_name: dict[str, list[File]] = defaultdict(list)
    others = []
    for parts, file in files:
        if file.suffix.lower() in suffixes:
            # macOS and Linux spell accented names differently.
            by_name[unicodedata.normalize("NFC", "/".join(parts).removesuffix(file.suffix))].append(file)
        else:
            others.append(file)
    copies: list[File] = []
    for name, namesakes in sorted(by_name.items()):
        kept, spare = of_one_stem(list(dict.fromkeys(namesakes)))
        problems += [clash(kept)] if len(kept) > 1 else []
        found.files[name], copies = kept[0], copies + spare
    _leave_out(found, "HEIC or AVIF files whose stem is there in another format", copies, matters=False)
    for matters in (True, False):
        files_of_kind = [file for file in others if (file.suffix.lower() not in _PAPERWORK) == matters]
        why = f"files that are not {FORMATS}" if matters else "files that are no images"
        _leave_out(found, why, files_of_kind, matters=matters)
    if not found.files:
        has = f" It has {', '.join(file.name for file in others[:_MOST_NAMED])}." if others else ""
        raise Refusal(f"{place} holds no {FORMATS} images.{has}")
    return found


def lists_pairs(place: Path) -> bool:
    """Whether `place` is a list file with an HR and an LR column."""
    with suppress(Refusal):  # `locate` says what is wrong with it.
        if place.suffix.lower() in _LISTS and place.is_file():
            return any(len(_columns(line, place.parent)) == 2 for line in _lines(place)[:1])
    return False


def _leave_out(found: Located, why: str, files: Sequence[File], *, matters: bool) -> None:
    if files:
        found.left_out.append(LeftOut.of(found.place, why, files, matters=matters))


def _split(place: Path) -> tuple[Path, _Parts]:
    """Split a path into a folder and the glob below it. A name that exists is never a glob."""
    for index, part in enumerate(place.parts):
        if re.search(r"[*?[]", part) and not os.path.lexists(Path(*place.parts[: index + 1])):
            return Path(*place.parts[:index]), place.parts[index:]
    return place, ()


def _in_folder(found: Located, folder: Path, suffixes: frozenset[str]) -> list[tuple[_Parts, File]]:
    """List a folder's own files or, if it has no images of its own, all those below it."""
    files = list(_tree(folder, lambda parts: False))
    subfolders = [parts[0] for parts, file in files if file is None]
    if not any(file and file.suffix.lower() in suffixes for _, file in files):
        inside = [(parts, file) for parts, file in _tree(folder, lambda parts: True) if file]
        images = [parts[:-1] for parts, file in inside if file.suffix.lower() in suffixes]
        levels = takewhile(lambda names: len(set(names)) == 1, zip(*set(images), strict=False))
        shared = tuple(names[0] for names in levels)
        if shared and shared in images:  # An archive's one folder, such as Set5/, counts as if it were named.
            return _in_folder(found, folder.joinpath(*shared), suffixes)
        return [(parts[len(shared) :], file) for parts, file in inside]
    if subfolders:
        advice = f"To use them too, name '{folder}/**'."
        why = "subfolders, because it has images of its own"
        found.left_out.append(LeftOut(str(found.place), why, subfolders, advice))
    return [(parts, file) for parts, file in files if file]


def _matching(found: Located, base: Path, pattern: _Parts) -> list[tuple[_Parts, File]]:
    found.is_selection = True
    files = _tree(base, lambda parts: _matches(parts, pattern, so_far=True))
    matched = [(parts, file) for parts, file in files if file and _matches(parts, pattern)]
    if not matched:
        raise Refusal(f"{found.place} does not exist, and as a glob it matches nothing.")
    return matched


def _matches(parts: _Parts, pattern: _Parts, *, so_far: bool = False) -> bool:
    """Whether a path matches a glob or, with `so_far`, may yet. A folder matches with all it holds."""
    if not pattern or not parts:
        return not pattern or so_far
    if pattern[0] == "**":
        return so_far or any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatch(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:], so_far=so_far)


def _tree(folder: Path, enters: Callable[[_Parts], bool]) -> Iterator[tuple[_Parts, File | None]]:
    """Yield each file, and each subfolder that is not entered, with None for its file."""
    archive = next((path for path in (folder, *folder.parents) if _is_archive(path)), None)
    walk = _on_disk(folder, (), enters, set()) if archive is None else _archived(archive, folder, enters)
    for count, (parts, file) in enumerate(walk):
        if count == MOST_FILES:
            raise Refusal(f"{folder} holds more than {MOST_FILES:,} files, which is the limit.")
        if len(parts) > MOST_DEPTH + 1:
            raise Refusal(f"{folder} has folders nested more than {MOST_DEPTH} deep, which is the limit.")
        if file is not None or not enters(parts):
            yield parts, file


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _on_disk(
    folder: Path, above: _Parts, enters: Callable[[_Parts], bool], closed: set[Path]
) -> Iterator[tuple[_Parts, File | None]]:
    """Walk a folder on disk. Links are followed, but not back up the tree."""
    closed = closed | {folder.resolve()}
    for entry in entries_of(folder):
        parts = (*above, entry.name)
        if not entry.is_dir():
            yield parts, entry
        elif entry.resolve() not in closed:
            yield parts, None
            if enters(parts):
                yield from _on_disk(entry, parts, enters, closed)


def _archived(
    archive: Path, folder: Path, enters: Callable[[_Parts], bool]
) -> Iterator[tuple[_Parts, File | None]]:
    inner, seen = PurePosixPath(folder.relative_to(archive).as_posix()), set[_Parts]()
    members = [entry for entry in members_of(archive) if entry.inner.is_relative_to(inner)]
    if not members and inner.parts:
        raise Refusal(f"{archive} has no folder {inner}.")
    for member in sorted(members, key=lambda entry: entry.inner):
        parts = member.inner.relative_to(inner).parts
        if not parts or any(part.startswith(".") or part == "__MACOSX" for part in parts):
            continue
        closed = next((parts[:depth] for depth in range(1, len(parts)) if not enters(parts[:depth])), None)
        if closed is None:
            yield parts, member
        elif closed not in seen:
            seen.add(closed)
            yield closed, None


def _listed(
    found: Located, side: Side, suffixes: frozenset[str], problems: list[str]
) -> list[tuple[_Parts, File]]:
    place, found.is_selection = found.place, True
    rows = [_columns(line, place.parent) for line in _lines(place)]
    found.names_pairs = bool(rows) and all(len(row) == 2 for row in rows)
    if not found.names_pairs and any(len(row) > 1 for row in rows):
        raise Refusal(f"Each line of {place} must name one path, or each an HR and an LR file with a comma.")
    outside = [row[0].parent for row in rows if not row[0].is_relative_to(place.parent)]
    base = Path(os.path.commonpath([row[0].parent.absolute() for row in rows])) if outside else place.parent
    files: list[tuple[_Parts, File]] = []
    missing = []
    for row in rows:
        path, parts = row[-1 if side == "lr" else 0], PurePath(os.path.relpath(row[0], base)).parts
        if path.is_dir():
            files += [((*parts, *below), file) for below, file in _in_folder(found, path, suffixes)]
        elif path.exists():
            files.append(((*parts[:-1], row[0].stem + path.suffix), path))
        else:
            missing.append(path)
    if missing:
        problem = (
            f"{place} lists {missing[0]}{f' and {len(missing) - 1} more' * (len(missing) > 1)}, which cannot "
            "be found. Its paths start from its own folder, so put it beside the images."
        )
        if not files:
            raise Refusal(problem)
        problems.append(problem)
    return files


def _lines(place: Path) -> list[str]:
    if place.stat().st_size > _MOST_LIST_BYTES:
        raise Refusal(
            f"{place} is too long for a list of images: the limit is {_MOST_LIST_BYTES // 10**6} MB."
        )
    try:
        lines = [line.strip() for line in place.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise Refusal(f"{place} is not UTF-8 text. Save it as that.") from None
    if len(lines) > MOST_FILES:
        raise Refusal(f"{place} has more than {MOST_FILES:,} lines, which is the limit.")
    return [line for line in lines if line and not line.startswith("#")]


def _columns(line: str, folder: Path) -> list[Path]:
    line = line.replace("\\", "/")
    # `photo (1)` is a name, and so is one with a comma.
    whole = next((path for path in (line, _SHAPE.sub("", line)) if os.path.lexists(folder / path)), None)
    cells = [whole] if whole else re.split(r"[,\t]", _SHAPE.sub("", line))
    if len(cells) == 1 and not whole and all(os.path.lexists(folder / path) for path in line.split()):
        cells = line.split()
    return [Path(os.path.normpath(folder / cell.strip().strip('"'))) for cell in cells]
