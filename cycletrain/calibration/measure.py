"""From a run's or a command's images to a calibration, with few of them in memory at a time."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from cycletrain.calibration.agreement import is_thin_evidence, reconciled
from cycletrain.calibration.pairs import calibrate_pairs, look_at
from cycletrain.calibration.record import Calibration
from cycletrain.calibration.unpaired import calibrate_unpaired, hr_tiles, lr_tiles
from cycletrain.data.source import Source, in_parallel
from cycletrain.errors import refuse_all

_Result = TypeVar("_Result")
_MOST_UNPAIRED = 100


def measure_pairs(pairs: Sequence[Source], scale: int) -> Calibration:
    return calibrate_pairs(_each(pairs, lambda each: look_at(each.pair(scale), scale, len(pairs))), scale)


def measure_few_pairs(pairs: Sequence[Source], sharp: Sequence[Source], scale: int) -> Calibration:
    """Measure the pairs and, where they are thin evidence, weigh them against their LR beside `sharp`."""
    paired = measure_pairs(pairs, scale)
    if not is_thin_evidence(paired):
        return paired
    lr = [Source.holding(source.name, source.pair(scale).lr) for source in pairs]
    return reconciled(paired, measure_unpaired(sharp, lr, scale, least_pictures=1))


def measure_unpaired(
    hr: Sequence[Source], lr: Sequence[Source], scale: int, least_pictures: int = 3
) -> Calibration:
    sharp, real = (group[:: math.ceil(len(group) / _MOST_UNPAIRED)] for group in (hr, lr))
    return calibrate_unpaired(
        _each(real, lambda each: lr_tiles(each.load()[0], len(real))),
        _each(sharp, lambda each: hr_tiles(each.load()[0], scale, len(sharp))),
        scale,
        least_pictures,
    )


def _each(sources: Sequence[Source], work: Callable[[Source], _Result]) -> list[_Result]:
    problems: list[str] = []
    results = list(in_parallel(work, sources, "Calibrating", problems))
    refuse_all("The data", problems)
    return results
