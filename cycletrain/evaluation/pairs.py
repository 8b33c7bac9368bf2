"""The pairs that a model is scored on. Those of a large set are decoded again each time, one by one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any, TypeVar

from tqdm import tqdm

from cycletrain.images.arrays import ImagePair, Named

_MOST_PIXELS_KEPT = 15 * 10**6

_Source = TypeVar("_Source", bound=Named)


class Pairs:
    def __init__(
        self, sources: Sequence[_Source] = (), make: Callable[[_Source, int], ImagePair] | None = None
    ) -> None:
        """`make` gets a source and its place."""
        self.sources: Sequence[Named] = sources
        self._make: Callable[[Any, int], ImagePair] | None = make
        self.pixels = sum(prod(each.size) for each in sources)
        self._kept: dict[int, ImagePair] = {}

    @staticmethod
    def of(pairs: Iterable[ImagePair]) -> "Pairs":
        listed = list(pairs)
        return Pairs(listed, lambda _, place: listed[place])

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, place: int) -> ImagePair:
        assert self._make is not None
        pair = self._kept.get(place) or self._make(self.sources[place], place)
        if self.pixels <= _MOST_PIXELS_KEPT:
            self._kept[place] = pair
        return pair

    def __iter__(self) -> Iterator[ImagePair]:
        return map(self.__getitem__, range(len(self)))

    def with_progress(self, label: str) -> Iterator[ImagePair]:
        """The bar shows at once for a large set, and otherwise only if it turns out to take long."""
        delay = 2 if self.pixels <= _MOST_PIXELS_KEPT else 0
        return map(self.__getitem__, tqdm(range(len(self)), label, leave=False, delay=delay, unit="image"))
