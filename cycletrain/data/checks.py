"""What is doubtful about a set of images that can all be read."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from cycletrain.data.source import Source
from cycletrain.data.survey import Survey
from cycletrain.errors import printable
from cycletrain.images.archive import File
from cycletrain.images.read import dark_warning

logger = logging.getLogger(__name__)

# Correlations of thumbnails.
_SAME_SCENE, _SAME_PICTURE = 0.8, 0.999
# In grey levels. A flatter thumbnail is mostly noise.
_LEAST_CONTRAST = 3
_MOST_NAMED = 5


def duplicates(sources: Sequence[Source], survey: Survey) -> list[list[File]]:
    groups = defaultdict(list)
    for source in _surveyed(sources, survey):
        groups[survey[source.files[0]].digest].append(source.files[0])
    return [files for files in groups.values() if len(files) > 1]


def mismatches(sources: Sequence[Source], survey: Survey) -> list[Source]:
    pairs = [each for each in _surveyed(sources, survey) if len(each.files) == 2]
    hr, lr = (_patterns([each.files[side] for each in pairs], survey) for side in (0, 1))
    return [
        pair for pair, a, b in zip(pairs, hr, lr, strict=True) if a.any() and b.any() and a @ b < _SAME_SCENE
    ]


def leaks(
    training: Sequence[Source], validation: Sequence[Source], survey: Survey
) -> list[tuple[File, File]]:
    """Each validation image with a training image that is the same, even resized or saved again."""
    ours, theirs = ([each.files[0] for each in _surveyed(group, survey)] for group in (training, validation))
    exact, patterns, found = {survey[file].digest: file for file in ours}, _patterns(ours, survey), []
    for file, pattern in zip(theirs if ours else (), _patterns(theirs, survey), strict=False):
        likeness = patterns @ pattern
        nearest = ours[likeness.argmax()] if likeness.max() > _SAME_PICTURE else None
        if copy := exact.get(survey[file].digest, nearest):
            found.append((file, copy))
    return found


def doubts(groups: Iterable[Sequence[Source]], survey: Survey) -> list[str]:
    """Each group is a set of its own, in which copies matter."""
    found = []
    for sources in groups:
        if copies := duplicates(sources, survey):
            named = _some(" = ".join(map(str, files[:3])) for files in copies)
            found.append(
                f"{len(copies)} of the images are there more than once, and count as often: {named}."
            )
        if wrong := mismatches(sources, survey):
            named = _some(" with ".join(map(str, each.files)) for each in wrong)
            found.append(
                f"{len(wrong)} of the {len(sources)} pairs do not match, and seem to show different scenes: "
                f"{named}. Check the names, and that lists of folders are in the same order."
            )
    if partial := [f"{file} ({facts.unread})" for file, facts in survey.items() if facts.unread]:
        found.append(f"Only the first frame, and only its colour, is read of {_some(partial)}.")
    deep = {file: facts.deep_peak for file, facts in survey.items() if facts.deep_peak}
    # One dark photo says little, unless it is as dark as 12 bits would make it.
    dark = (
        deep
        if max(deep.values(), default=0) < 2**14
        else {f: peak for f, peak in deep.items() if peak < 2**12}
    )
    if dark:
        found.append(dark_warning(_some(map(str, dark)), max(dark.values())))
    return found


def leak_warnings(found: Sequence[tuple[File, File]]) -> list[str]:
    named = _some(str(file) if file == copy else f"{file} (as {copy})" for file, copy in found)
    warning = (
        f"{len(found)} of the validation images are also trained on, so their scores are too good: {named}."
    )
    return [warning] if found else []


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        logger.warning("%s", printable(warning))


def _surveyed(sources: Sequence[Source], survey: Survey) -> list[Source]:
    return [each for each in sources if each.files and all(file in survey for file in each.files)]


def _patterns(files: Sequence[File], survey: Survey) -> NDArray[np.float32]:
    """Thumbnails without their mean, at length 1, or 0 if they are flat."""
    if not files:
        return np.zeros((0, 1), np.float32)
    looks = np.stack([survey[file].looks for file in files])
    looks -= looks.mean(1, keepdims=True)
    lengths = np.linalg.norm(looks, axis=1, keepdims=True)
    lengths[looks.std(1) < _LEAST_CONTRAST] = np.inf
    looks /= lengths
    return looks


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return "; ".join(listed[:_MOST_NAMED]) + f"; and {len(listed) - _MOST_NAMED} more" * (
        len(listed) > _MOST_NAMED
    )
