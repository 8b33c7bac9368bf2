"""Show a dataset before any training: how it pairs, what is left out, and what is wrong with it."""

import argparse
import json
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

from cycletrain.cli.arguments import add_overwrite
from cycletrain.errors import Refusal, refuse_all
from cycletrain.scales import SCALES

logger = logging.getLogger(__name__)

_SHEET = Path("contact-sheet.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hr", metavar="HR", type=Path, help="a folder, a zip archive, a glob or a list file")
    parser.add_argument("lr", metavar="LR", type=Path, nargs="?", help="its partners; it may be HR again")
    parser.add_argument("--scale", type=int, choices=SCALES, help="default: what the sizes say")
    parser.add_argument("--val-hr", metavar="HR", type=Path, help="validation images, to look for leaks")
    parser.add_argument("--val-lr", metavar="LR", type=Path, help="their partners")
    parser.add_argument("--output", metavar="FILE", type=Path, help=f"the contact sheet (default: {_SHEET})")
    parser.add_argument("--cache-dir", metavar="DIR", type=Path, help="as data.cache_dir")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> int:
    from cycletrain.data.folders import Dataset, find_dataset, scale_between, unused_lr, with_scale
    from cycletrain.data.survey import survey
    from cycletrain.files import replacing
    from cycletrain.images.write import encode
    from cycletrain.reports.inspection import contact_sheet, described, inspection_of
    from cycletrain.runs.outputs import require_replaceable

    hr, lr, val_hr, val_lr = arguments.hr, arguments.lr, arguments.val_hr, arguments.val_lr
    if val_lr and not val_hr:
        raise Refusal("--val-lr needs --val-hr, which it pairs with.")
    if arguments.scale and not (lr or val_lr):
        raise Refusal("--scale is that between HR and LR, but no LR is named.")
    for place, partners, key in ((hr, lr, "the LR argument "), (val_hr, val_lr, "--val-lr ")):
        refuse_all("The data", unused_lr(place, partners, key) if place else [])
    scale, data = with_scale(hr, lr) if lr and not arguments.scale else (lr and arguments.scale, None)
    data, validation = data or find_dataset(hr, lr, scale or 1), Dataset()
    if val_hr:
        unit = (scale or arguments.scale or scale_between(val_hr, val_lr)) if val_lr else 1
        validation = find_dataset(val_hr, val_lr, unit)
    refuse_all(
        "The data", [problem for each in (data, validation) if not each.sources for problem in each.problems]
    )
    sources = [*data.sources, *validation.sources]
    folders = {file.parent for each in sources for file in each.files if isinstance(file, Path)}
    output = _sheet_path(arguments.output, [*folders, *filter(None, (hr, lr, val_hr, val_lr))])
    require_replaceable([output], overwrite=arguments.overwrite)

    facts = survey(sources, data.problems, arguments.cache_dir)
    found = inspection_of(data, validation, facts, scale)
    print(json.dumps(found.as_json(), indent=2) if arguments.json else described(found, (data, validation)))
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as file:
        file.write(encode(contact_sheet(data.sources, facts), output))
    logger.info("Wrote %s", output)
    return int(bool(found.warnings or found.problems))


def _sheet_path(asked: Path | None, folders: Iterable[Path]) -> Path:
    """Never among the images, where it would count as one."""
    path = asked or _SHEET
    if path.suffix.lower() != ".png":
        raise Refusal(f"--output is {path}, but must be a .png file.")
    if any(path.resolve().parent == folder.resolve() for folder in folders):
        if asked:
            raise Refusal(f"{path} would lie among the images, and count as one. Name another folder.")
        return Path(tempfile.mkdtemp()) / _SHEET
    return path
