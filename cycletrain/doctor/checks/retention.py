"""Graphs of earlier steps that something keeps alive."""

import gc
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Findings, finding
from cycletrain.doctor.graph import Graph, Stamp
from cycletrain.doctor.ledger import Ledger
from cycletrain.doctor.places import Place
from cycletrain.doctor.records import Backward, Owner, Step

_FEWEST_GRAPHS = 4
# A list that is emptied after each short epoch still grows at most steps.
_SHARE_OF_STEPS = 0.7
# Of each graph. A recurrent state keeps only part of one alive.
_MOST_FOLLOWED = 32


class _Past(NamedTuple):
    step: int
    place: Place
    stamps: "list[weakref.ref[Stamp]]"


@dataclass
class _Growth:
    alive: int = 0
    rises: int = 0
    samples: int = 0
    peak: int = 0
    place: Place | None = None
    unfreed: bool = False


class Retention(Check):
    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        super().__init__(ledger, findings)
        self._past: list[_Past] = []
        self._steps = 0
        self._growth: dict[Owner, _Growth] = defaultdict(_Growth)
        self._fruitless_collections = 0

    def before_backward(self, backward: Backward, graph: Graph) -> None:
        new = sorted((stamp for stamp in graph.stamps.values() if not stamp.visited), key=lambda s: -s.time)
        if backward.accumulates and new:
            spread = new[:: len(new) // _MOST_FOLLOWED + 1]
            self._past.append(_Past(self._steps, backward.place, [weakref.ref(stamp) for stamp in spread]))

    def step(self, step: Step) -> None:
        growth, alive = self._growth[step.owner], self._count()
        if alive >= _FEWEST_GRAPHS and alive > growth.alive and self._fruitless_collections < 2:
            gc.collect()  # A graph that only a reference cycle holds is no leak.
            self._fruitless_collections += alive == (alive := self._count())
        growth.rises += growth.samples > 0 and alive > growth.alive
        growth.samples += 1
        growth.alive = alive
        if alive > growth.peak:
            # The newest are still in the loop's variables, and the very oldest may be a one-off.
            steps = sorted({past.step for past in self._past})
            held = [past for past in self._past if past.step == steps[(len(steps) - 1) // 2]]
            growth.peak, growth.place = alive, held[-1].place
            stamps = (reference() for past in held for reference in past.stamps)
            growth.unfreed = any(stamp is not None and not stamp.freed_by for stamp in stamps)
        self._steps += 1

    def finish(self, *, ran_to_end: bool) -> None:
        for owner, growth in self._growth.items():
            enough = max(_FEWEST_GRAPHS - 1, _SHARE_OF_STEPS * (growth.samples - 1))
            if growth.place is not None and growth.rises >= enough:
                kept = "with their activations" if growth.unfreed else "though without their activations"
                message = (
                    f"After {growth.samples} steps of {owner}, the graphs of {growth.peak} steps were "
                    f"alive at once, {kept}. Something holds a tensor from this backward's graph, so memory "
                    "keeps growing."
                )
                fix = (
                    "Store, sum and carry over only loss.detach(), loss.item() or state.detach(), and leave "
                    "retain_graph=True off the last backward."
                )
                fine_if = None if growth.unfreed else "they are let go before long"
                self.findings.add(finding("graph-retention", growth.place, message, fix, fine_if=fine_if))
                return

    def _count(self) -> int:
        """The number of steps, this one included, of which some graph is alive."""
        self._past = [past for past in self._past if any(stamp() is not None for stamp in past.stamps)]
        return len({past.step for past in self._past})
