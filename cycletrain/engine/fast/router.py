"""Chooses, for each variant of a step, the fastest way that has been shown to match the plain one."""

import gc
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cycletrain.engine.fast.capture import CudaGraphs, Recording, Step
from cycletrain.engine.fast.declining import Declined, Uncheckable, Unfreezable, explain
from cycletrain.engine.fast.fallbacks import Fallbacks, Gather
from cycletrain.engine.fast.subject import Subject
from cycletrain.engine.fast.trials import Trials
from cycletrain.engine.fast.ways import capture_step, compile_step, record_step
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


@dataclass
class Route:
    name: str
    subject: Subject
    plain: Step
    untried: list[str]
    compiled: Step | None = None
    recording: Recording | None = None
    warm: bool = False
    """It has run since other code used the networks, so its optimisers' state and caches are in place."""
    waits: int = 0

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
        self._routes: list[Route] = []
        self._steps_made = self._next_capture = 0

    def route(self, subject: Subject, aside: tuple[str, Step] | None = None) -> Route:
        """For the subject's step, or for other work, which is named, and is captured but never compiled."""
        name, plain = aside or ("The step", subject)
        self._routes.append(
            Route(name, subject, plain, [way for way in self.ways if way == CAPTURED or not aside])
        )
        return self._routes[-1]

    def upgrade(self, route: Route, step: int) -> None:
        """Try the ways that are due."""
        while route.untried and self._is_due(route, step):
            self._release()
            way, started = route.untried[0], time.perf_counter()
            if way == COMPILED:
                made, declined = self._attempt(route, way, step, partial(compile_step, plain=route.plain))
                route.compiled = made
            else:
                made, declined = self._record(route, step, capture_step)
            if isinstance(declined, Uncheckable) and route.waits < _MOST_WAITS:
                route.waits += 1
                return
            settled = len(route.untried) if isinstance(declined, Unfreezable | Uncheckable) else 1
            ways, route.untried = route.untried[:settled], route.untried[settled:]
            if declined:
                self._fallbacks.say(route.name, ways, declined)
            elif made:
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
        for route in self._routes:
            route.warm = False

    def give_up_if(self, declined: Declined | None) -> None:
        """Every step is plain from now on, if any rank has a reason."""
        if self.ways and (declined := self._fallbacks.agree(declined)):
            self._fallbacks.say("The step", self.ways, declined)
            self._release()
            self.ways = []
            for route in self._routes:
                route.untried, route.compiled, route.recording = [], None, None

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
            trials = Trials(route.subject, step)
            with trials.undone():
                made = make(trials)
        except Exception as error:  # Compilers and drivers fail in any number of ways.
            declined = explain(error, _REMEDIES[way])
        if declined := self._fallbacks.agree(declined):
            made = None
            gc.collect()  # A failed trial's tensors are caught in its frames' cycles.
            self._release()
        return made, declined
