"""A pool that is too large for memory: built once on disk, and mapped by every process that needs it.

A cache is one file: the pixels, a JSON index, and the index's length. It takes its name only when whole.
"""

import hashlib
import json
import logging
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from cycletrain.data.augment import Variant
from cycletrain.data.pool import Entry, Layout, Pool, as_rows, in_colour, lay_out
from cycletrain.data.source import Source, in_parallel
from cycletrain.errors import Refusal, refuse_all
from cycletrain.images.pixels import CHANNELS, Color, Pixels

logger = logging.getLogger(__name__)

# Raise it when the same files and settings come to give other pixels.
_VERSION = 1
_LENGTH_BYTES = 8


class _NeedsMoreBits(Exception):
    pass


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cycletrain"


def cached_pool(
    sources: Sequence[Source],
    variants_of: Callable[[Source], Iterable[Variant]],
    color: Color,
    settings: object,
    folder: Path,
) -> Pool:
    """`settings` is whatever else decides the variants. A changed file replaces the cache, and adds none."""
    files = [file for source in sources for file in source.files]
    path = folder / f"{_digest([sorted({str(file.parent) for file in files}), color, settings])[:16]}.pixels"
    stamp = _digest([_VERSION, *map(_stamp, files)])
    if pool := _open(path, stamp, color):
        return pool
    partial = path.with_suffix(".partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            # Another process may have built it while this one waited.
            if pool := _open(path, stamp, color):
                return pool
            logger.info("Decoding %d images into %s. Later runs will reuse it.", len(sources), path)
            path.unlink(missing_ok=True)  # Or the disk would need room for two.
            try:
                for dtype in ("uint16",) if color == "luma" else ("uint8", "uint16"):
                    with suppress(_NeedsMoreBits), partial.open("wb") as file:
                        _build(file, sources, variants_of, color, dtype, stamp)
                        break
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            pool = _open(path, stamp, color)
    except OSError as error:
        raise Refusal(
            f"The image cache in {folder} cannot be written: {error.strerror}. Set data.cache_dir to another "
            "folder, or raise data.memory_gb to keep the images in memory."
        ) from error
    assert pool is not None
    return pool


def _build(
    file: BinaryIO,
    sources: Sequence[Source],
    variants_of: Callable[[Source], Iterable[Variant]],
    color: Color,
    dtype: str,
    stamp: str,
) -> None:
    def prepare(source: Source) -> list[Variant]:
        return [in_colour(variant, color) for variant in variants_of(source)]

    def keep(pixels: Pixels) -> None:
        if pixels.itemsize > np.dtype(dtype).itemsize:
            raise _NeedsMoreBits
        file.write(np.ascontiguousarray(as_rows(pixels, np.dtype(dtype), color)).data)

    problems: list[str] = []
    prepared = in_parallel(prepare, sources, "Caching", problems)
    entries = lay_out((variant for variants in prepared for variant in variants), keep)
    refuse_all("The data", problems)
    index = json.dumps({"stamp": stamp, "dtype": dtype, "bytes": file.tell(), "entries": entries}).encode()
    file.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
    file.flush()
    os.fsync(file.fileno())


def _open(path: Path, stamp: str, color: Color) -> Pool | None:
    """None if it is missing, damaged or out of date."""
    with suppress(OSError, ValueError, KeyError, TypeError, OverflowError), path.open("rb") as file:
        end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
        start = file.seek(end - int.from_bytes(file.read(), "little"))
        index = json.loads(file.read(end - start))
        if index["stamp"] == stamp and index["bytes"] == start:
            # Read-only, so that the system need reserve no memory for it.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            pixels = np.frombuffer(mapping, np.uint8, start).view(index["dtype"]).reshape(-1, CHANNELS[color])
            entries = [
                Entry(lr and Layout(*lr), hr and Layout(*hr), turned and Layout(*turned), turn)
                for lr, hr, turned, turn in index["entries"]
            ]
            return Pool.of(pixels, entries)._replace(read_ahead=_reader(mapping, pixels.strides[0]))
    return None


def _reader(mapping: mmap.mmap, pixel_bytes: int) -> Callable[[int, int], None] | None:
    def read_ahead(first: int, last: int) -> None:
        start = first * pixel_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        with suppress(OSError):  # It is only advice.
            mapping.madvise(mmap.MADV_WILLNEED, start, (last + 1) * pixel_bytes - start)

    return read_ahead if hasattr(mmap, "MADV_WILLNEED") else None


def _stamp(file: Path) -> tuple[object, ...]:
    """With the time of the last change of any kind, which copying a file's old date does not hide."""
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
