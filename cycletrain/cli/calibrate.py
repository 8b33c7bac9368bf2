"""Measure a camera from pairs: their shifts, gains and offsets, then the blur, its spread and the noise."""

import argparse
import logging
from pathlib import Path

from cycletrain.cli.arguments import add_overwrite
from cycletrain.errors import Refusal, printable, refuse_all
from cycletrain.scales import SCALES

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hr_dir", metavar="HR_DIR", type=Path, help="the sharp images")
    parser.add_argument("lr_dir", metavar="LR_DIR", type=Path, help="their partners, from the camera")
    parser.add_argument("--scale", type=int, choices=SCALES, help="default: what the sizes say")
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        default=Path("calibration.html"),
        help="the page (default: calibration.html)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> int:
    from cycletrain.calibration.measure import measure_pairs
    from cycletrain.calibration.words import cautions, facts, mismatched, table
    from cycletrain.data.folders import find_images, scale_between
    from cycletrain.reports.calibration import write_calibration
    from cycletrain.runs.outputs import require_replaceable

    page, problems = arguments.output, list[str]()
    if page.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output is {page}, but must be an .html file.")
    require_replaceable([page], overwrite=arguments.overwrite)
    scale = arguments.scale or scale_between(arguments.hr_dir, arguments.lr_dir)
    pairs = find_images(arguments.hr_dir, arguments.lr_dir, scale, problems)
    refuse_all("The data", problems)
    found = measure_pairs(pairs, scale)

    if arguments.json:
        print(found.model_dump_json(indent=2, exclude={"lens", "lens_room"}))
    else:
        rows = [list(map(printable, row)) for row in table(found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *cells, verdict in rows:
            print(
                name.ljust(widths[0]),
                *map(str.rjust, cells, widths[1:]),
                *[verdict] * bool(verdict),
                sep="  ",
            )
        print(f"\nAt x{scale}, LR = gain * (HR, shifted and blurred) + offset, in HR pixels and grey levels.")
        print(*(f"{name}: {fact}" for name, fact in facts(found).items()), sep="\n")
    for caution in cautions(found):
        logger.warning("%s", printable(caution))
    page.parent.mkdir(parents=True, exist_ok=True)
    write_calibration(page, found)
    logger.info("Wrote %s", page)
    return int(bool(mismatched(found)))
