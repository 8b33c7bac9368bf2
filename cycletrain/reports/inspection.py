"""What `inspect` shows of a dataset: its facts, and a contact sheet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from PIL import Image, ImageDraw

from cycletrain.data import checks
from cycletrain.data.folders import Dataset
from cycletrain.data.source import Source, in_parallel
from cycletrain.data.survey import Survey
from cycletrain.errors import printable
from cycletrain.images.archive import File
from cycletrain.images.arrays import Picture, to_8_bits
from cycletrain.images.read import read_image, read_size

_SHOWN, _ACROSS = 12, 6
_CELL, _GAP, _LABEL = 180, 6, 16
_MOST_PROBLEMS = 100


@dataclass(frozen=True)
class Inspection:
    images: int
    scale: int | None
    rule: str | None
    megapixels: float
    sizes: dict[str, int]
    """How many HR files have each, the largest first."""
    depths: dict[str, int]
    validation_images: int
    left_out: list[dict[str, object]]
    duplicates: list[list[str]]
    near_duplicates: list[list[str]]
    leaks: list[list[str]]
    mismatches: list[list[str]]
    warnings: list[str]
    problems: list[str]
    """These would stop `train` and `evaluate`."""

    def as_json(self) -> dict[str, object]:
        return asdict(self)


def inspection_of(data: Dataset, validation: Dataset, survey: Survey, scale: int | None) -> Inspection:
    both = data, validation
    sizes = Counter(each.size if scale is None else read_size(each.files[0]) for each in data.sources)
    leaks = checks.leaks(data.sources, validation.sources, survey)
    left_out = [each for dataset in both for each in dataset.left_out]
    warnings = [*(str(each) for each in left_out if each.matters), *data.doubts, *validation.doubts]
    near_duplicates = checks.near_duplicates(data.sources, survey)
    warnings += checks.doubts([each.sources for each in both], survey)
    warnings += checks.near_duplicate_warnings(near_duplicates)
    warnings += checks.leak_warnings(leaks, "unless training leaves those out, as it will")
    unlike = [problem for dataset in both for problem in checks.wrong_encodings(dataset.sources, survey)]
    return Inspection(
        images=len(data.sources),
        scale=scale,
        rule=data.rule or None,
        megapixels=sum(height * width * count for (height, width), count in sizes.items()) / 1e6,
        sizes={f"{w}x{h}": sizes[h, w] for h, w in sorted(sizes, key=lambda size: -size[0] * size[1])},
        depths=dict(Counter(survey[f].kind for each in data.sources for f in each.files if f in survey)),
        validation_images=len(validation.sources),
        left_out=[{"place": each.place, "why": each.why, "names": each.names} for each in left_out],
        duplicates=[_text(files) for each in both for files in checks.duplicates(each.sources, survey)],
        near_duplicates=list(map(_text, near_duplicates)),
        leaks=list(map(_text, leaks)),
        mismatches=[_text(pair.files) for each in both for pair in checks.mismatches(each.sources, survey)],
        warnings=list(dict.fromkeys(warnings)),
        problems=list(dict.fromkeys([*data.problems, *validation.problems, *unlike])),
    )


def described(found: Inspection, datasets: Sequence[Dataset]) -> str:
    sizes = list(found.sizes)
    common = max(sizes, key=found.sizes.__getitem__, default="")
    spread = (
        f"from {sizes[-1]} to {sizes[0]}; {found.sizes[common]} of {common}" if len(sizes) > 1 else common
    )
    rows = {
        "Pairs"
        if found.scale
        else "Images": f"{found.images}{f', at x{found.scale}' if found.scale else ''}",
        "Pairing": found.rule,
        "HR sizes": spread and f"{spread}; {found.megapixels:.1f} megapixels in all",
        "Depths": ", ".join(f"{count} files of {kind}" for kind, count in found.depths.items()),
        "Validation": found.validation_images and f"{found.validation_images} images",
    }
    lines = [f"{name + ':':12}{value}" for name, value in rows.items() if value]
    lines += [str(each) for dataset in datasets for each in dataset.left_out if not each.matters]
    lines += [f"warning: {each}" for each in found.warnings]
    lines += [f"error: {each}" for each in found.problems[:_MOST_PROBLEMS]]
    if len(found.problems) > _MOST_PROBLEMS:
        lines.append(f"... and {len(found.problems) - _MOST_PROBLEMS} more errors, which --json lists.")
    if not found.warnings and not found.problems:
        clean = [
            "duplicates",
            *["leaks"] * bool(found.validation_images),
            *["mismatches"] * bool(found.scale),
        ]
        lines.append(f"No {' or '.join(clean)} found.")
    return "\n".join(map(printable, lines))


def contact_sheet(sources: Sequence[Source], survey: Survey) -> Picture:
    """Pairs that do not match come first, and then images from all over the set. LR is below its HR."""
    sound = [each for each in sources if all(file in survey for file in each.files)]
    wrong = checks.mismatches(sound, survey)[: _SHOWN // 2]
    others = [each for each in sound if each not in wrong]
    count = min(_SHOWN - len(wrong), len(others))
    shown = [*wrong, *(others[index * len(others) // count] for index in range(count))]
    height = _LABEL + max((len(each.files) for each in shown), default=1) * (_CELL + _GAP)
    size = _GAP + min(len(shown), _ACROSS) * (_CELL + _GAP), _GAP + -(-len(shown) // _ACROSS) * height
    sheet = Image.new("RGB", size, "white")
    for index, (source, cells) in enumerate(
        in_parallel(lambda s: (s, list(map(_cell, s.files))), shown, "", [])
    ):
        left, top = _GAP + index % _ACROSS * (_CELL + _GAP), _GAP + index // _ACROSS * height
        label = ascii(source.name)[1:-1][-20:] + " (differs)" * (source in wrong)
        ImageDraw.Draw(sheet).text((left, top), label, fill="red" if source in wrong else "black")
        for row, cell in enumerate(cells):
            sheet.paste(cell, (left, top + _LABEL + row * (_CELL + _GAP)))
    return Picture(np.asarray(sheet))


def _cell(file: File) -> Image.Image:
    pixels = read_image(file)
    stride = max(max(pixels.shape[:2]) // (4 * _CELL), 1)
    pixels = to_8_bits(pixels[::stride, ::stride])
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    fit = _CELL / max(image.size)
    return image.resize((max(round(image.width * fit), 1), max(round(image.height * fit), 1)))


def _text(files: Sequence[File]) -> list[str]:
    return list(map(str, files))
