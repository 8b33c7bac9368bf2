"""Terms of a loss that have a graph, but one that leads to nothing that their backward trains."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from torch.autograd.graph import Node

from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Findings, finding
from cycletrain.doctor.graph import Graph, children, scalar_terms
from cycletrain.doctor.ledger import Ledger, listing
from cycletrain.doctor.places import Place
from cycletrain.doctor.records import Backward, Cut, Owner, Step, Weight

# Where a term joins the loss, where it is made, and the weights that it reaches.
_Term = tuple[Place, Place, int]


class StrayTerms(Check):
    """As when a generator's adversarial term is of its detached output, and so reaches only the critic."""

    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        super().__init__(ledger, findings)
        self._terms: WeakKeyDictionary[Backward, dict[_Term, Cut]] = WeakKeyDictionary()
        self._inputs: dict[_Term, list[Weight]] = {}
        self._useful: set[_Term] = set()
        self._suspects: dict[_Term, tuple[Cut, Owner]] = {}

    def before_backward(self, backward: Backward, graph: Graph) -> None:
        if not backward.accumulates or not backward.cuts or not (terms := list(scalar_terms(graph.roots))):
            return
        cuts = _cuts_below(graph)
        for node, joined in terms:
            if node in cuts:
                term = joined, graph.stamps[node].place, graph.stamps[node].bits
                self._terms.setdefault(backward, {})[term] = cuts[node]
                if term not in self._inputs:
                    self._inputs[term] = [weight for weight in _leaves(node, graph) if not weight.bit]

    def step(self, step: Step) -> None:
        owner = step.owner
        for backward in step.sources:
            for term, cut in self._terms.get(backward, {}).items():
                if term[2] & owner.bits:
                    self._useful.add(term)
                elif cut.bits & owner.bits and cut.time > owner.last_step:
                    self._suspects.setdefault(term, (cut, owner))

    def finish(self, *, ran_to_end: bool) -> None:
        seen = set()
        for term, (cut, owner) in self._suspects.items():
            if term in self._useful or cut.place in seen or self._may_be_used(term):
                continue
            seen.add(cut.place)
            self.ledger.behind_dead_terms |= cut.bits
            message = (
                f"The term made at {term[1]} joins the loss here, but reaches nothing that {owner} trains. "
                f"It depends on {listing(self.ledger.with_bits(cut.bits & owner.bits))}, but was cut from "
                f"their graph at {cut.place} by {cut.how}."
            )
            fix = "Compute the term from tensors that are still in the graph, or take it out of the loss."
            self.findings.add(finding("dead-loss-term", term[0], message, fix))

    def _may_be_used(self, term: _Term) -> bool:
        """By whoever reads a `.grad`, by a hand-written update, or by an optimiser that has yet to step."""
        return any(weight.grad_read for weight in self._inputs[term]) or any(
            not any(owner.last_step for owner in weight.owners) if weight.owners else weight.changed
            for weight in self.ledger.with_bits(term[2])
        )


def _cuts_below(graph: Graph) -> dict[Node, Cut]:
    """For each node that is computed from detached values, the latest cut, with the weights of all."""
    found: dict[Node, Cut] = {}
    for node, stamp in sorted(graph.stamps.items(), key=lambda item: item[1].time):
        cuts = [cut for cut in stamp.cuts if cut.kind == "detached" and not cut.spent]
        cuts += [found[child] for child in children(node) if child in found]
        if cuts:
            latest = max(cuts, key=lambda cut: cut.time)
            for cut in cuts:
                if cut.bits & ~latest.bits:
                    latest = replace(latest, bits=latest.bits | cut.bits)
            found[node] = latest
    return found


def _leaves(top: Node, graph: Graph) -> list[Weight]:
    seen, pending = {top}, [top]
    while pending:
        below = set(children(pending.pop())) - seen
        seen |= below
        pending += below
    return [graph.leaves[node] for node in seen if node in graph.leaves]
