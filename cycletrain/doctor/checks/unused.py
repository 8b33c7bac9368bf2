"""Losses that are built with a graph, and that no backward reaches."""

import re
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

from torch import Tensor

from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Finding, Findings, finding
from cycletrain.doctor.graph import Graph, Stamp, children, is_layer, stamp_of, sum_ends
from cycletrain.doctor.ledger import Ledger, listing
from cycletrain.doctor.places import Place, call_stack, here
from cycletrain.doctor.records import Backward, Operation, Step
from cycletrain.doctor.source import assigned_names, is_logged

_FEWEST = 3
_SHARE_OF_STEPS = 0.8
_MOST_PLACES = 8
# A scalar that goes into any other operation with a larger result is part of a layer, as a spectral norm is.
_GATHERING = {"stack", "cat", "concat", "hstack", "view", "reshape", "unsqueeze", "getitem", "setitem"}
# A logged loss and a logged metric do the same things. Only what the author calls them differs.
_A_LOSS = re.compile(r"loss|penalty|objective|regulari|(^|_)(reg|kld?|gp|r1|aux|cost|err[dg])($|_)")
_A_METRIC = re.compile(
    r"(^|_)(val|valid|validation|test|eval|metrics?|logs|logged|logging|stats?|monitor|psnr|acc|accuracy)($|_)"
)


@dataclass(eq=False)
class _Term:
    """A scalar that was reduced from larger tensors."""

    stack: tuple[Place, ...]
    bits: int
    step: int
    own_work: "list[weakref.ref[Stamp]]"
    """What it sums. If other losses use all of that, it is only a spare sum."""
    is_plain_mean: bool
    """Of a network's output."""
    waiting: int
    places: dict[Place, None] = field(default_factory=dict)
    """Of the scalars that are made from it."""
    used: bool = False
    read: bool = False

    def note_reading(self, place: Place) -> None:
        self.read = True
        self.used |= place == self.stack[0]  # As in `kl = (...).mean().item()`, which never was a loss.


@dataclass(eq=False)
class _Part:
    """On a node that a term sums."""

    term: _Term | None


@dataclass
class _Line:
    steps: set[int] = field(default_factory=set)
    used: bool = False
    read: bool = False
    example: _Term | None = None
    overwritten: int = 0
    """In how many steps a loop made it several times, and kept only the last."""


class UnusedLosses(Check):
    words = None

    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        super().__init__(ledger, findings)
        self._pending: deque[_Term] = deque(maxlen=512)
        self._lines: dict[Place, _Line] = defaultdict(_Line)
        self._steps = 0

    def operation(self, call: Operation) -> None:
        node = call.output.grad_fn
        if node is not None and call.output.dim() == 0:
            if (made := stamp_of(node)) is not None and made.bits and not _terms(made):
                self._follow(call, made)
            return
        for tensor in call.inputs:
            if tensor.dim() == 0 and tensor.grad_fn is not None:
                for term in _terms(stamp_of(tensor.grad_fn)):
                    if node is None:
                        term.note_reading(call.place)
                        # Python's min() chooses among losses.
                        term.used |= (
                            call.word in ("lt", "gt") and sum(t.requires_grad for t in call.inputs) > 1
                        )
                    else:
                        term.used |= call.word not in _GATHERING

    def read(self, tensor: Tensor) -> None:
        for term in _terms(None if tensor.grad_fn is None else stamp_of(tensor.grad_fn)):
            term.note_reading(here())

    def after_backward(self, backward: Backward, graph: Graph) -> None:
        for _, tag in graph.tags:
            if isinstance(tag, _Term):
                tag.used = True
            elif isinstance(tag, _Part) and tag.term is not None:
                tag.term.waiting -= 1
                tag.term = None

    def step(self, step: Step) -> None:
        self._steps += 1
        dropped: dict[tuple[tuple[Place, ...], int], _Term] = {}
        for _ in range(len(self._pending)):
            term = self._pending.popleft()
            line = self._lines[term.stack[0]]
            if term.used or term.waiting <= 0:
                line.used = True
                if (earlier := dropped.pop((term.stack, term.step), None)) and not earlier.read:
                    line.overwritten += 1
            elif any((work := ref()) is not None and not work.visited for ref in term.own_work):
                self._pending.append(term)
            else:
                line.read, line.example = line.read or term.read, term
                dropped[term.stack, term.step] = term
                if len(line.steps) < 1000:
                    line.steps.add(term.step)

    def finish(self, *, ran_to_end: bool) -> None:
        sums: dict[Place, dict[Place, Finding]] = defaultdict(dict)
        for line in self._lines.values():
            unused = not line.used or line.overwritten >= max(_FEWEST, _SHARE_OF_STEPS * len(line.steps))
            term = line.example if unused and len(line.steps) >= _FEWEST else None
            if term is not None and (found := self._judge(line, term)):
                sums[[term.stack[0], *term.places][-1]].setdefault(Place(found.file, found.line), found)
        for end, terms in sums.items():
            first, *others = terms
            found = terms[first]
            if others:
                also = f"No backward reached what is built at {' and '.join(map(str, others))} either."
                found = replace(found, message=f"{found.message} {also}")
            self.findings.add(found, end)

    def _follow(self, call: Operation, made: Stamp) -> None:
        node = call.output.grad_fn
        assert node is not None
        if all(tensor.dim() == 0 for tensor in call.inputs if tensor.requires_grad):
            inherited = (term for child in children(node) for term in _terms(stamp_of(child)))
        else:
            ends = sum_ends(node)
            inherited = (term for _, each in ends for term in _terms(each))
            fresh = [(end, each) for end, each in ends if not each.visited and not _terms(each)]
            if fresh:
                work, plain = [weakref.ref(each) for _, each in fresh], all(is_layer(end) for end, _ in fresh)
                term = _Term(call_stack(), made.bits, self._steps, work, plain, len(work))
                for _, each in fresh:
                    each.tags = (*each.tags, _Part(term))
                self._pending.append(term)
                made.tags = (*made.tags, term)
                return
        for term in dict.fromkeys(inherited):
            if not term.used and len(term.places) < _MOST_PLACES:
                term.places[call.place] = None
                made.tags = (*made.tags, term)

    def _judge(self, line: _Line, term: _Term) -> Finding | None:
        owners = [each for each in self.ledger.owners if each.bits & term.bits and each.applied >= _FEWEST]
        places = [*term.stack[:2], *term.places]
        names = [(name, place) for place in places for name in assigned_names(place)]
        if not owners or any(_A_METRIC.search(name.lower()) for name, _ in names):
            return None
        named = [place for name, place in names if _A_LOSS.search(name.lower())]
        logged = line.read or any(is_logged(name, place) for name, place in names)
        # Less often, a logged loss is a validation.
        often = len(line.steps) >= min(_SHARE_OF_STEPS * min(each.applied for each in owners) - 1, 1000)
        if (logged and not (named and often)) or (term.is_plain_mean and not named):
            return None
        if line.read and self.findings.has("dead-loss-term"):  # It was read out, and came back as a constant.
            return None
        self.ledger.behind_dead_terms |= term.bits
        # The latest step's graph is still alive, so its term is not among the dropped ones.
        alive = (each for each in self._pending if each.stack[0] == term.stack[0] and not each.used)
        steps = line.steps.union(each.step for each in alive if each.step < self._steps)
        message = (
            f"This loss was built with a graph in {len(steps)} steps, and no backward reached it, so it "
            f"trains nothing. It depends on {listing(self.ledger.with_bits(term.bits))}."
        )
        if line.used:
            message += " This line runs several times per step, and only its last result goes backward."
        fix = "Add it to the loss that goes backward, or else compute it under torch.no_grad()."
        fine_if = "it is only there to be logged" if logged else "it is left over"
        return finding("unused-loss", (named or places)[0], message, fix, fine_if=fine_if)


def _terms(stamp: Stamp | None) -> list[_Term]:
    return [tag for tag in stamp.tags if isinstance(tag, _Term)] if stamp is not None and stamp.tags else []
