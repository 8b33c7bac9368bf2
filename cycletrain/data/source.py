"""A training image that may or may not have been decoded yet, and decoding many at once."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias, TypeVar

from tqdm import tqdm

from cycletrain.errors import Refusal
from cycletrain.images.archive import File
from cycletrain.images.arrays import ImagePair, Pixels, crop_to_multiple
from cycletrain.images.resize import bicubic_down

Images: TypeAlias = tuple[Pixels, Pixels | None]
"""An image, and its LR partner if it has one."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_THREADS = 16


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    size: tuple[int, int]
    load: Callable[[], Images]
    files: tuple[File, ...] = ()
    origin: str = ""
    """Where the user said that they are."""

    @classmethod
    def holding(cls, name: str, image: Pixels, partner: Pixels | None = None) -> "Source":
        return cls(name, (image.shape[0], image.shape[1]), lambda: (image, partner))

    def pair(self, scale: int) -> ImagePair:
        hr, lr = self.load()
        return bicubic_pair(self.name, hr, scale) if lr is None else ImagePair(self.name, lr, hr)


def bicubic_pair(name: str, hr: Pixels, scale: int) -> ImagePair:
    hr = crop_to_multiple(hr, scale)
    # An image smaller than one LR pixel has an empty LR, and is left out later like any small image.
    return ImagePair(name, bicubic_down(hr, scale) if hr.size else hr, hr)


def decoded(sources: Sequence[Source], problems: list[str]) -> list[Source]:
    """Those that are sound, holding their pixels."""

    def hold(source: Source) -> Source:
        return replace(Source.holding(source.name, *source.load()), files=source.files, origin=source.origin)

    return list(in_parallel(hold, sources, "Reading", problems))


def in_parallel(
    work: Callable[[_Item], _Result], sources: Sequence[_Item], label: str, problems: list[str]
) -> Iterator[_Result]:
    """The results in order, with few of them in memory at a time. Refusals go to `problems`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, waiting = min(cores, _MOST_THREADS), iter(sources)
    with ThreadPoolExecutor(threads, initializer=_greet_torch, initargs=(threading.Lock(),)) as pool:
        running = deque(pool.submit(work, source) for source in islice(waiting, threads + 2))
        for _ in tqdm(sources, label, leave=False, delay=2, mininterval=1, unit="image"):
            try:
                yield running.popleft().result()
            except Refusal as refusal:
                problems.append(str(refusal))
            running.extend(pool.submit(work, source) for source in islice(waiting, 1))


def _greet_torch(turn: threading.Lock) -> None:
    """After a fork, torch rebuilds its pool at a thread's first call, and fails if two call at once."""
    if torch := sys.modules.get("torch"):  # Commands that only read images never import it.
        with turn:
            torch.get_num_threads()
