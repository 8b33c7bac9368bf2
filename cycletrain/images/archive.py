"""Files inside a zip archive, read in place."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, TypeAlias

from cycletrain.errors import Refusal, first_line

MOST_FILES = 1_000_000
_MOST_BYTES_OF_ONE = 2 * 10**9
# Images hardly compress. A few kilobytes of zeros can unpack to terabytes.
_MOST_GROWTH, _ALWAYS_ALLOWED = 100, 10**9


@dataclass(frozen=True)
class Member:
    """It has as much of a `Path` as reading needs."""

    archive: Path
    inner: PurePosixPath
    entry: zipfile.ZipInfo = field(compare=False, repr=False)
    opened: zipfile.ZipFile = field(compare=False, repr=False)

    def __str__(self) -> str:
        return str(self.archive / self.inner)

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def suffix(self) -> str:
        return self.inner.suffix

    def open(self, mode: str) -> IO[bytes]:
        return self.opened.open(self.entry)

    def read_bytes(self) -> bytes:
        return self.opened.read(self.entry)


File: TypeAlias = Path | Member


def members_of(archive: Path) -> list[Member]:
    try:
        opened = zipfile.ZipFile(archive)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise Refusal(
            f"{archive} cannot be read as a zip archive ({first_line(error)}). Was it downloaded whole?"
        ) from error
    entries = [each for each in opened.infolist() if not each.is_dir()]
    if len(entries) > MOST_FILES:
        raise Refusal(f"{archive} holds {len(entries):,} files, but the limit is {MOST_FILES:,}.")
    unpacked = sum(each.file_size for each in entries)
    if unpacked > max(_ALWAYS_ALLOWED, _MOST_GROWTH * archive.stat().st_size):
        raise Refusal(
            f"{archive} unpacks to {unpacked / 1e9:.1f} GB, but the limit is {_MOST_GROWTH} times its own "
            "size, or 1 GB. If it is sound, unpack it."
        )
    for entry in entries:
        if entry.file_size > _MOST_BYTES_OF_ONE:
            size = f"{entry.file_size / 1e9:.1f} GB"
            raise Refusal(
                f"{archive}/{entry.filename} unpacks to {size}, but the limit for one file is 2 GB."
            )
    return [
        Member(archive, PurePosixPath(each.filename.replace("\\", "/").lstrip("/")), each, opened)
        for each in entries
    ]


def stamp_of(file: File) -> str:
    """It changes when the file does. Copying a file's old date does not hide the time of the last change."""
    if isinstance(file, Member):
        return f"{file.archive.absolute()}:{file.inner}:{file.entry.file_size}:{file.entry.CRC}"
    status = file.stat()
    return f"{file.absolute()}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
