"""Which images show the same scene: flipped, turned, resized or re-saved copies, and crops of one photo."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cycletrain.data.landmarks import LANDMARK, SIDE, reduction_for
from cycletrain.data.source import Source
from cycletrain.data.survey import Survey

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
# Rounding may move a shift by a pixel, so a match votes for four.
_NEIGHBOURS = np.array([(0, 0, 0, 0), (0, 0, 0, 1), (0, 0, 1, 0), (0, 0, 1, 1)])
_OVERLAPS_PER_BATCH = 4096


class Scenes:
    """Finds the relatives of single images, so that a large set need not be compared with itself."""

    def __init__(self, sources: Iterable[Source], survey: Survey) -> None:
        self._sources = [source for source in sources if source.files and source.files[0] in survey]
        self._facts = [survey[source.files[0]] for source in self._sources]
        self._index = {source: index for index, source in enumerate(self._sources)}
        self._sizes = np.array([facts.size for facts in self._facts])
        self._thumbnails = np.array([facts.looks for facts in self._facts], np.uint8)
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
        """Find the images with several landmarks like its own that agree on one shift after one turn."""
        placements, found = self._likely_placements(index), set[int]()
        for first in range(0, len(placements), _OVERLAPS_PER_BATCH):
            batch = placements[first : first + _OVERLAPS_PER_BATCH]
            found.update(batch[self._looks_the_same(index, batch), 0].tolist())
        return found

    def _likely_placements(self, index: int) -> NDArray[np.int_]:
        """Find where enough landmarks say that the image lies in another.

        Each row holds the other image, the turn, and the shift down and across in the reduced image.
        """
        landmarks, size = self._facts[index].landmarks, self._sizes[index]
        matched = [self._matches(patch, index) for patch in landmarks["patch"].astype(np.float32)]
        counts = [len(matches) for matches, _, _ in matched]
        if not any(counts):
            return np.zeros((0, 4), int)
        matches, turns, weights = map(np.concatenate, zip(*matched, strict=True))
        voters = np.repeat(np.arange(len(landmarks)), counts)
        shifts = self._places[matches] - _turned_places(landmarks["place"][voters], size, turns)
        ballots = (np.column_stack([self._owners[matches], turns, shifts])[:, None] + _NEIGHBOURS).reshape(
            -1, 4
        )
        return _elected(ballots, voters.repeat(len(_NEIGHBOURS)), weights.repeat(len(_NEIGHBOURS)))

    def _matches(
        self, patch: NDArray[np.float32], index: int
    ) -> tuple[NDArray[np.int_], NDArray[np.int_], NDArray[np.int_]]:
        """Find other images' landmarks that are like `patch` after a turn, with their turns and votes."""
        tolerance = _ROUNDING + _SAME_PATCH * patch.std()
        first, last = np.searchsorted(
            self._levels, patch.mean() + np.array([-_SAME_LEVEL, _SAME_LEVEL], np.float32)
        )
        centred = abs(self._centres[first:last] - patch[SIDE // 2, SIDE // 2]) <= 2 + tolerance
        near = first + np.flatnonzero(centred & (self._owners[first:last] != index))
        theirs = self._patches[near].astype(np.float32)
        ours = np.stack([_turned(patch, turn).ravel() for turn in _TURNS], 1)
        errors = (theirs**2).sum(1)[:, None] + (patch**2).sum() - 2 * theirs @ ours
        matches, turns = np.nonzero(errors <= SIDE**2 * tolerance**2)
        return near[matches], turns, np.where(errors[matches, turns], _ALIKE, _SAME)

    def _looks_the_same(self, index: int, placements: NDArray[np.int_]) -> NDArray[np.bool_]:
        """Tell for each placement whether the whole overlap agrees, as a shared watermark alone does not."""
        others, turns, size = placements[:, 0], placements[:, 1], self._sizes[index]
        turned = np.stack([_turned(self._thumbnails[index], turn) for turn in _TURNS])
        ours, theirs = np.where(turns[:, None] & 4, size[::-1], size), self._sizes[others]
        corners = reduction_for(self._facts[index].size) * placements[:, 2:]
        starts, ends = corners.clip(min=0), np.minimum(corners + ours, theirs)
        side, overlaps = turned.shape[-1], (ends > starts).all(1)
        # Each sample is to cover three of the coarser thumbnail's pixels a side.
        samples = ((ends - starts) * side // (3 * np.maximum(ours, theirs))).clip(min=1)
        edges = np.stack([starts, ends], -1)
        our_boxes = (edges - corners[..., None]) / ours[..., None] * side
        their_boxes = edges / theirs[..., None] * side

        same = np.zeros(len(placements), bool)
        for rows, columns in set(map(tuple, samples[overlaps].tolist())):
            group = overlaps & (samples == (rows, columns)).all(1)
            our_views = _box_resized(turned[turns[group]], our_boxes[group], rows, columns)
            their_views = _box_resized(self._thumbnails[others[group]], their_boxes[group], rows, columns)
            same[group] = abs(our_views - their_views).reshape(-1, rows * columns).mean(1) < _SAME_REGION
        return same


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


def _turned_places(
    places: NDArray[np.uint16], size: NDArray[np.int_], turns: NDArray[np.int_]
) -> NDArray[np.int_]:
    """Move each place of the reduced image to where it lies after its turn."""
    moved = np.where(turns[:, None] & (1, 2), size // reduction_for(size.tolist()) - 1 - places, places)
    return np.where(turns[:, None] & 4, moved[:, ::-1], moved)


def _elected(
    ballots: NDArray[np.int_], voters: NDArray[np.int_], weights: NDArray[np.int_]
) -> NDArray[np.int_]:
    """Return the distinct rows of `ballots` that have enough votes.

    Only a voter's last vote for a row counts. `voters` must be sorted.
    """
    columns = (ballots - ballots.min(0)).T
    keys = np.ravel_multi_index(tuple(columns), tuple(columns.max(1) + 1))
    order = np.argsort(keys, kind="stable")
    keys, voters = keys[order], voters[order]
    is_last = np.append((keys[1:] != keys[:-1]) | (voters[1:] != voters[:-1]), True)
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    votes = np.add.reduceat(weights[order] * is_last, firsts)
    return ballots[order[firsts[votes >= _FEWEST_VOTES]]]


def _box_resized(
    images: NDArray[np.uint8], boxes: NDArray[np.float64], rows: int, columns: int
) -> NDArray[np.float32]:
    """Resize a part of each image as Pillow's box filter would, but all in one call.

    `boxes` holds `[[top, bottom], [left, right]]` for each image. Stored runs hold out the images that this
    finds, so it also rounds where Pillow does.
    """
    across = _box_weights(boxes[:, 1], columns, images.shape[2]).transpose(0, 2, 1)
    narrowed = (images @ across).astype(np.float32)
    return (_box_weights(boxes[:, 0], rows, images.shape[1]) @ narrowed).astype(np.float32)


def _box_weights(spans: NDArray[np.float64], samples: int, pixels: int) -> NDArray[np.float64]:
    """Weigh the pixels so that each sample of a span is the mean of those whose centres it covers."""
    start, end = spans.astype(np.float32).T[..., None, None]
    step = (end - start).astype(np.float64) / samples
    centres = start + (np.arange(samples)[:, None] + 0.5) * step
    width, pixel = step.clip(min=1), np.arange(pixels)
    offsets = (pixel - centres + 0.5) * (1 / width)
    covered = (offsets > -0.5) & (offsets <= 0.5)
    covered &= (pixel >= np.floor(centres - width / 2 + 0.5)) & (pixel < np.floor(centres + width / 2 + 0.5))
    return covered / covered.sum(-1, keepdims=True).clip(min=1)
