"""Chooses, for each variant of a step, the fastest way that has been shown to match the plain one."""

import gc
import logging
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cycletrain.engine.fast.capture import CudaGraphs, Recording, Step
from cycletrain.engine.fast.declining import Declined, Uncheckable, Unfreezable, explain
from cycletrain.engine.fast.fallbacks import Fallbacks, Gather
from cycletrain.engine.fast.guard import Guard
from cycletrain.engine.fast.subject import Subject
from cycletrain.engine.fast.trials import Trials
from cycletrain.engine.fast.ways import capture_step, compile_step, guard_step, record_step
from cycletrain.engine.managed import Managed

logger = logging.getLogger(__name__)

COMPILED, CAPTURED = "compiled", "a CUDA graph"
_REMEDIES = {
    COMPILED: "That needs a C++ compiler, and on a GPU also Triton. compile=false skips the attempt.",
    CAPTURED: "CUDA_LAUNCH_BLOCKING=1 shows where a CUDA error arises. fast=false skips the attempt.",
}
# Steps without graphs before a capture. If eager work comes back sooner, a capture would not repay.
_STEPS_BEFORE_CAPTURE = 3
# How often one variant's checks may be put off by an overflow before they are given up.
_MOST_WAITS = 5
# New values must last this many steps to get a graph, and `_BACKOFF` times as many for each further graph.
_STEPS_TO_SETTLE, _BACKOFF = 2, 8
_MOST_PLAIN_ROUTES = 4
_CHANGES_TO_WARN = 3
# A step whose number leads no other of this many to do the same gets no graph.
_LONGEST_PERIOD = 10_000
_KEEPS_CHANGING = (
    "It runs as plain Python until that holds still. To stay fast, keep the value in a tensor, and change "
    "that in place. In a recipe, a term's weight can be a schedule."
)


@dataclass(eq=False)
class Route:
    """The ways of making one variant of a step, for as long as its guard holds."""

    name: str
    subject: Subject
    plain: Step
    untried: list[str]
    compiled: Step | None = None
    recording: Recording | None = None
    warm: bool = False
    """It has run since other code used the networks, so its optimisers' state and caches are in place."""
    waits: int = 0
    guard: Guard | None = None
    watched: bool = False
    """Whether the guard comes from watching this route's own step. Only then may the step be frozen."""
    unsettled: int = 0
    """For how many more steps the guard must hold before the route is worth a graph."""
    asides: "dict[str, Route]" = field(default_factory=dict)
    """Other work that runs the same Python, and so stands under the same guard."""

    @property
    def eager(self) -> Step:
        return self.compiled or self.plain

    @property
    def is_fast(self) -> bool:
        return bool(self.compiled or self.recording)


class Router:
    """Graphs keep all the memory of a step to themselves. So they are released before any eager work, and
    recorded again afterwards, and a run needs no more than it would without them."""

    def __init__(self, managed: Managed, ways: list[str], gather: Gather = lambda own: [own]) -> None:
        self.ways, self._graphs, self._fallbacks = ways, CudaGraphs(managed.optimizers), Fallbacks(gather)
        self._gather = gather
        self._routes: dict[Hashable, list[Route]] = {}
        """Of each variant, the one that was used last first."""
        self._changes_in_a_row: Counter[Hashable] = Counter()
        self._steps_made = self._next_capture = 0

    @property
    def compiled(self) -> bool:
        return any(routes[0].compiled for routes in self._routes.values())

    @property
    def captured(self) -> bool:
        return any(routes[0].recording for routes in self._routes.values())

    def choose(self, variant: Hashable, make_subject: Callable[[], Subject], step: int) -> Route:
        """The route whose guard holds at this step, on every rank. If there is none, a new, plain one."""
        routes = self._routes.setdefault(variant, [])
        if not routes:
            subject = make_subject()
            routes.append(Route("The step", subject, subject, list(self.ways)))
        latest = routes[0]
        if latest.guard is None:
            return latest
        changed = latest.guard.change(step)
        holding = (
            at for at, route in enumerate(routes) if at and route.guard and not route.guard.change(step)
        )
        found = self._gather((next(holding, None) if changed else 0, changed))
        index = found[0][0]
        if index is not None and all(theirs == index for theirs, _ in found):
            routes.insert(0, routes.pop(index))
            routes[0].unsettled = max(routes[0].unsettled - 1, 0)
            self._changes_in_a_row[variant] = 0
            return routes[0]

        self._changes_in_a_row[variant] += 1
        name = next(name for _, name in found if name)
        if latest.is_fast:
            logger.info("The step runs as plain Python for now, because %s has changed.", name)
        if self._changes_in_a_row[variant] == _CHANGES_TO_WARN:
            self._fallbacks.say("The step", self.ways, Declined(f"{name} keeps changing", _KEEPS_CHANGING))
        subject, watches = make_subject(), sum(route.watched for route in routes)
        route = Route("The step", subject, subject, list(self.ways), guard=latest.guard.renewed(step))
        route.unsettled = _STEPS_TO_SETTLE * _BACKOFF ** max(watches - 1, 0)
        spare = [old for old in routes if not old.watched][_MOST_PLAIN_ROUTES - 1 :]
        routes[:] = [route, *(old for old in routes if old not in spare)]
        return route

    def aside(self, route: Route, name: str, work: Step) -> Route:
        """The route for other work on the route's step. It is captured, but never compiled."""
        if name not in route.asides:
            ways = [way for way in self.ways if way == CAPTURED]
            route.asides[name] = Route(name, route.subject, work, ways, guard=route.guard, watched=True)
        return route.asides[name]

    def adopt(self, route: Route, guard: Guard) -> None:
        """Take the guard that watching the route's step has given."""
        route.guard, route.watched = guard, True

    def upgrade(self, route: Route, step: int) -> None:
        """Try the ways that are due."""
        if not (route.untried and not route.unsettled and self._is_due(route, step)):
            return
        if route.watched or self._watch(route, step):
            self._try_ways(route, step)
        if not (route.untried or route.is_fast) and [route] in self._routes.values():
            route.guard = None  # Nothing is frozen, or ever will be.
        elif route.guard:
            route.guard = route.guard.renewed(
                step
            )  # A trial swaps some of the values, and a compiler others.

    def _watch(self, route: Route, step: int) -> bool:
        """Whether the route now has a guard under which a graph would serve for more than this step."""
        self._release()
        guard, declined = self._attempt(route, route.untried[0], step, guard_step)
        if declined:
            self._decline(route, declined, len(route.untried))
            return False
        self.adopt(route, guard)
        return all(self._gather(any(map(guard.admits, range(step + 1, step + _LONGEST_PERIOD)))))

    def _decline(self, route: Route, declined: Declined, count: int) -> None:
        """Give up the next `count` ways, unless a later step may do."""
        if isinstance(declined, Uncheckable) and route.waits < _MOST_WAITS:
            route.waits += 1
        else:
            self._fallbacks.say(route.name, route.untried[:count], declined)
            del route.untried[:count]

    def _try_ways(self, route: Route, step: int) -> None:
        while route.untried and self._is_due(route, step):
            self._release()
            way, started = route.untried[0], time.perf_counter()
            if way == COMPILED:
                made, declined = self._attempt(route, way, step, partial(compile_step, plain=route.plain))
                route.compiled = made
            else:
                made, declined = self._record(route, step, capture_step)
            if isinstance(declined, Unfreezable | Uncheckable):
                self._decline(route, declined, len(route.untried))
                return
            if declined:
                self._decline(route, declined, 1)
                continue
            del route.untried[0]
            if made:
                seconds = time.perf_counter() - started
                logger.info("%s is %s, and matches the plain one (%.1f s).", route.name, way, seconds)
            if route.recording and not route.recording.released:
                self._next_capture = self._steps_made

    def ready(self, route: Route, step: int) -> Step:
        """The route's fastest way, which the caller is about to run."""
        may_capture = route.warm and self._steps_made >= self._next_capture
        if may_capture and route.recording and route.recording.released:
            _, declined = self._record(route, step, record_step)
            if declined:
                self._fallbacks.say(route.name, [CAPTURED], declined)
        if not (route.recording and route.warm):
            self._release()
        route.warm = True
        return route.recording if route.recording and not route.recording.released else route.eager

    def count_step(self) -> None:
        self._steps_made += 1

    def make_room(self) -> None:
        """Before anything else uses the networks, as validation does."""
        self._release()
        for route in self._all_routes():
            route.warm = False

    def give_up_if(self, declined: Declined | None) -> None:
        """Every step is plain from now on, if any rank has a reason."""
        if self.ways and (declined := self._fallbacks.agree(declined)):
            self._fallbacks.say("The step", self.ways, declined)
            self._release()
            self.ways = []
            for route in self._all_routes():
                route.untried, route.compiled, route.recording, route.guard = [], None, None, None

    def _all_routes(self) -> Iterator[Route]:
        for routes in self._routes.values():
            for route in routes:
                yield from (route, *route.asides.values())

    def _release(self) -> None:
        self._next_capture = self._steps_made + _STEPS_BEFORE_CAPTURE
        self._graphs.release()

    def _is_due(self, route: Route, step: int) -> bool:
        if route.untried[0] == COMPILED:
            # The first step makes the optimisers' state. Only beside that does a trial show what fits.
            return step > 0
        return route.warm and self._steps_made >= _STEPS_BEFORE_CAPTURE

    def _record(self, route: Route, step: int, how: Callable[..., Recording]) -> tuple[Any, Declined | None]:
        make = partial(how, graphs=self._graphs, plain=route.plain, run=route.eager)
        route.recording, declined = self._attempt(route, CAPTURED, step, make)
        return route.recording, declined

    def _attempt(
        self, route: Route, way: str, step: int, make: Callable[[Trials], Any]
    ) -> tuple[Any, Declined | None]:
        """What was made, or why some rank could not. Either way the run is left as it was."""
        made, declined = None, None
        try:
            route.subject.require_freezable(step)
            admits = route.guard.admits if route.guard and route.watched else lambda _: True
            trials = Trials(route.subject, step, admits)
            with trials.undone():
                made = make(trials)
        except Exception as error:  # Compilers and drivers fail in any number of ways.
            declined = explain(error, _REMEDIES[way])
        if declined := self._fallbacks.agree(declined):
            made = None
            gc.collect()  # A failed trial's tensors are caught in its frames' cycles.
            self._release()
        return made, declined
