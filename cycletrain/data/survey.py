"""What only decoding a file can tell. For a large set it is remembered, file by file."""

import base64
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from cycletrain.data.source import Source, in_parallel
from cycletrain.errors import Refusal
from cycletrain.files import replacing
from cycletrain.images.archive import File, stamp_of
from cycletrain.images.arrays import narrow, split_alpha, to_8_bits
from cycletrain.images.read import read_picture

# Raise it when a file comes to have other facts.
_VERSION = 1
_THUMBNAIL = 16
_ROWS = 128
_LEAST_PIXELS_TO_REMEMBER = 10**7


class Facts(NamedTuple):
    digest: str
    """Of its size and of 128 to 255 of its rows, in whatever format. All rows would add half to decoding."""
    kind: str
    """Such as `8-bit RGB`."""
    deep_peak: int | None
    """The highest value of a 16-bit file."""
    unread: str
    thumbnail: str

    @property
    def looks(self) -> NDArray[np.float32]:
        return np.frombuffer(base64.b64decode(self.thumbnail), np.uint8).astype(np.float32)


Survey: TypeAlias = dict[File, Facts]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cycletrain"


def survey(sources: Iterable[Source], problems: list[str], cache_dir: Path | None = None) -> Survey:
    """Of the files that can be decoded. The others go to `problems`."""
    by_origin, found = defaultdict(list), Survey()
    for source in sources:
        by_origin[source.origin].append(source)
    for origin, group in by_origin.items():
        files = [file for file in dict.fromkeys(f for each in group for f in each.files) if file not in found]
        large = sum(math.prod(each.size) for each in group) >= _LEAST_PIXELS_TO_REMEMBER
        name = hashlib.sha256(ascii((_VERSION, origin)).encode()).hexdigest()[:16]
        found |= _surveyed(
            files, problems, (cache_dir or default_cache_dir()) / f"{name}.facts" if large else None
        )
    return found


def _surveyed(files: list[File], problems: list[str], memory: Path | None) -> Survey:
    stamps, known = {file: stamp_of(file) for file in files}, dict[str, Facts]()
    with ExitStack() as stack:
        # Without a folder to write to, it only takes longer.
        with suppress(OSError, ValueError, TypeError, AttributeError):
            if memory is not None:
                memory.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(memory.with_suffix(".facts-lock")))
                known = {stamp: Facts(*each) for stamp, each in json.loads(memory.read_bytes()).items()}
        new = [file for file in files if stamps[file] not in known]
        known |= in_parallel(lambda file: (stamps[file], _facts_of(file)), new, "Checking", problems)
        found = {file: known[stamp] for file, stamp in stamps.items() if stamp in known}
        if new and memory is not None:
            with suppress(Refusal), replacing(memory) as output:
                output.write(json.dumps({stamps[file]: facts for file, facts in found.items()}).encode())
    return found


def _facts_of(file: File) -> Facts:
    picture = read_picture(file)
    colour, alpha = split_alpha(picture.samples)
    rows = narrow(colour[:: max(len(colour) // _ROWS, 1)].copy())
    digest = hashlib.sha1(str(colour.shape).encode() + rows.tobytes(), usedforsecurity=False).hexdigest()
    peak = int(colour.max()) if colour.itemsize == 2 else None
    shown = (
        to_8_bits(rows)
        if peak is None or rows.itemsize == 1
        else (rows * (255 / max(peak, 1))).astype(np.uint8)
    )
    grey = Image.fromarray(shown if shown.shape[2] == 3 else shown[..., 0]).convert("L")
    thumbnail = grey.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR).tobytes()
    kind = f"{8 * colour.itemsize}-bit {'RGB' if colour.shape[2] == 3 else 'grey'}"
    kind += " with alpha" * (alpha is not None)
    return Facts(digest, kind, peak, picture.unread, base64.b64encode(thumbnail).decode())
