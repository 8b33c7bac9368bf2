"""Which images show the same scene: flipped, turned, resized or re-saved copies, and crops of one photo."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cycletrain.data.landmarks import LANDMARK, SIDE, reduction_for
from cycletrain.data.source import Source
from cycletrain.data.survey import Facts, Survey

# BasicSR's script cuts 0001.png into 0001_s001.png and so on. Real-ESRGAN's resizes it to 0001T0.png.
_SUB_IMAGE = re.compile(r"(.+?)(T\d)?_s\d{3,}")
_TURNS = range(8)
# The correlation of two thumbnails' detail, and in grey levels, how much detail it takes to tell.
_SAME_PICTURE, _LEAST_DETAIL = 0.96, 1.5
# Two patches match within this share of their contrast, and their means within these grey levels.
_SAME_PATCH, _SAME_LEVEL, _ROUNDING = 0.2, 3, 0.4
# An overlap takes three patches that are alike, or two that are the same, as in a crop without loss.
_ALIKE, _SAME, _FEWEST_VOTES = 2, 3, 6
# In grey levels, between the two thumbnails' views of an overlap.
_SAME_REGION = 9


class Scenes:
    """Finds the relatives of single images, so that a large set need not be compared with itself."""

    def __init__(self, sources: Iterable[Source], survey: Survey) -> None:
        self._sources = [source for source in sources if source.files and source.files[0] in survey]
        self._facts = [survey[source.files[0]] for source in self._sources]
        self._index = {source: index for index, source in enumerate(self._sources)}
        self._details = np.array([_detail(facts.looks) for facts in self._facts], np.float32)
        self._by_photo: dict[object, list[int]] = defaultdict(list)
        for index, source in enumerate(self._sources):
            self._by_photo[_photo_of(source)].append(index)

        # Every landmark, in the order of its mean level, so that a search need look only at a narrow band.
        landmarks = [facts.landmarks for facts in self._facts]
        everything = np.concatenate([np.zeros(0, LANDMARK), *landmarks])
        levels = everything["patch"].mean((1, 2), dtype=np.float32)
        order = np.argsort(levels)
        self._levels, self._places = levels[order], everything["place"][order].astype(np.int32)
        self._patches = everything["patch"][order].reshape(-1, SIDE**2)
        self._centres = self._patches[:, SIDE**2 // 2].astype(np.int16)
        self._owners = np.repeat(np.arange(len(landmarks)), np.fromiter(map(len, landmarks), int))[order]
        self._relatives: dict[int, set[int]] = {}

    def sharing_pixels_with(self, source: Source) -> set[Source]:
        """Its copies, and the images that overlap it."""
        if source not in self._index:
            return set()
        index = self._index[source]
        # Blank tiles are the same in any two photos. So they count as copies here, but join no scenes.
        exact = (at for at, facts in enumerate(self._facts) if facts.digest == self._facts[index].digest)
        return self._named([*self._sharing(index), *exact]) - {source}

    def cut_with(self, source: Source) -> set[Source]:
        """It, and the images whose names say that they are parts of the same photo."""
        return self._named(self._by_photo.get(_photo_of(source), ())) | {source}

    def scene_of(self, source: Source, most: int) -> set[Source] | None:
        """It, and all that overlaps or names link to it. None if that is more than `most` images."""
        if source not in self._index:
            return {source}
        found, waiting = {self._index[source]}, [self._index[source]]
        while waiting:
            index = waiting.pop()
            new = self._sharing(index).union(self._by_photo[_photo_of(self._sources[index])]) - found
            found |= new
            waiting += new
            if len(found) > most:
                return None
        return self._named(found)

    def _named(self, indices: Iterable[int]) -> set[Source]:
        return {self._sources[index] for index in indices}

    def _sharing(self, index: int) -> set[int]:
        if index not in self._relatives:
            self._relatives[index] = self._copies(index) | self._overlapping(index)
        return self._relatives[index]

    def _copies(self, index: int) -> set[int]:
        details = self._details
        turned = np.stack([_turned(details[index], turn).ravel() for turn in _TURNS], 1)
        return set(
            np.flatnonzero((details.reshape(len(details), -1) @ turned).max(1) > _SAME_PICTURE).tolist()
        )

    def _overlapping(self, index: int) -> set[int]:
        """Those with several landmarks like its own, which all agree on one shift after one turn."""
        facts, votes = self._facts[index], Counter[tuple[int, int, int, int]]()
        for landmark in facts.landmarks:
            cast = {}
            for match, turn, weight in self._matches(landmark["patch"].astype(np.float32), index):
                down, across = (self._places[match] - _turned_place(landmark["place"], facts, turn)).tolist()
                for y, x in product((down, down + 1), (across, across + 1)):  # Rounding may move a shift.
                    cast[int(self._owners[match]), turn, y, x] = weight
            votes.update(cast)
        found: set[int] = set()
        for (other, turn, *shift), count in votes.items():
            is_likely = count >= _FEWEST_VOTES and other not in found
            if is_likely and _looks_the_same(facts, turn, shift, self._facts[other]):
                found.add(other)
        return found

    def _matches(self, patch: NDArray[np.float32], index: int) -> Iterator[tuple[int, int, int]]:
        """Each landmark of another image that is like `patch` after a turn, with the turn and its votes."""
        tolerance = _ROUNDING + _SAME_PATCH * patch.std()
        first, last = np.searchsorted(
            self._levels, patch.mean() + np.array([-_SAME_LEVEL, _SAME_LEVEL], np.float32)
        )
        centred = abs(self._centres[first:last] - patch[SIDE // 2, SIDE // 2]) <= 2 + tolerance
        near = first + np.flatnonzero(centred & (self._owners[first:last] != index))
        theirs = self._patches[near].astype(np.float32)
        ours = np.stack([_turned(patch, turn).ravel() for turn in _TURNS], 1)
        errors = (theirs**2).sum(1)[:, None] + (patch**2).sum() - 2 * theirs @ ours
        for match, turn in np.argwhere(errors <= SIDE**2 * tolerance**2).tolist():
            yield near[match], turn, _ALIKE if errors[match, turn] else _SAME


def _photo_of(source: Source) -> tuple[str, str]:
    cut = _SUB_IMAGE.fullmatch(source.name)
    return source.origin, cut[1] if cut else source.name


def _detail(thumbnail: NDArray[np.float32]) -> NDArray[np.float32]:
    """Its Laplacian at length 1, or 0 if it has none. Any two skies would be alike in their slopes."""
    around = thumbnail[:-2, 1:-1] + thumbnail[2:, 1:-1] + thumbnail[1:-1, :-2] + thumbnail[1:-1, 2:]
    detail = around - 4 * thumbnail[1:-1, 1:-1]
    detail -= detail.mean()
    return detail / np.linalg.norm(detail) if detail.std() > _LEAST_DETAIL else 0 * detail


def _turned(image: NDArray[Any], turn: int) -> NDArray[Any]:
    """One of the eight flips and quarter turns."""
    image = image[:: -1 if turn & 1 else 1, :: -1 if turn & 2 else 1]
    return image.T if turn & 4 else image


def _turned_place(place: NDArray[np.uint16], facts: Facts, turn: int) -> NDArray[np.int_]:
    """Where a place of the reduced image lies once that is turned."""
    moved = np.where(
        [turn & 1, turn & 2], np.array(facts.size) // reduction_for(facts.size) - 1 - place, place
    )
    return moved[::-1] if turn & 4 else moved


def _looks_the_same(facts: Facts, turn: int, shift: Sequence[int], other: Facts) -> bool:
    """Whether the whole overlap agrees, as it does not where two photos share only a watermark."""
    ours, theirs = np.array(facts.size[:: -1 if turn & 4 else 1]), np.array(other.size)
    corner = reduction_for(facts.size) * np.array(shift)
    start, end = corner.clip(min=0), np.minimum(corner + ours, theirs)
    if (end <= start).any():
        return False
    # Each sample is to cover three of the coarser thumbnail's pixels a side.
    samples = ((end - start) * len(other.looks) // (3 * np.maximum(ours, theirs))).clip(min=1)

    def view(
        thumbnail: NDArray[np.float32], offset: NDArray[np.int_], size: NDArray[np.int_]
    ) -> NDArray[Any]:
        (top, left), (bottom, right) = ((edge - offset) / size * len(thumbnail) for edge in (start, end))
        image = Image.fromarray(np.ascontiguousarray(thumbnail))
        return np.asarray(
            image.resize(tuple(samples[::-1]), Image.Resampling.BOX, (left, top, right, bottom))
        )

    difference = view(_turned(facts.looks, turn), corner, ours) - view(other.looks, 0 * corner, theirs)
    return bool(abs(difference).mean() < _SAME_REGION)
