"""Terms of a loss that depend on the weights, but have no graph to tell them so."""

from collections import defaultdict

from cycletrain.doctor import internals
from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Finding, Findings, finding
from cycletrain.doctor.graph import Addend, Graph, Stamp, loss_arithmetic, operation, summands
from cycletrain.doctor.ledger import Ledger, listing
from cycletrain.doctor.places import Place
from cycletrain.doctor.records import Backward, Suspicion

_CHANGES_TO_SUSPECT = 3
_MOST_VALUES = 64
_COMPARISONS = {"Add", "Sub", "Rsub", "MseLoss", "SmoothL1Loss", "HuberLoss"}
_CREATE_GRAPH = "Take that gradient with torch.autograd.grad(..., create_graph=True)."


class DeadTerms(Check):
    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        super().__init__(ledger, findings)
        self._guesses: dict[Place, dict[float, set[int]]] = defaultdict(dict)

    def before_backward(self, backward: Backward, graph: Graph) -> None:
        if not any(stamp.addends or stamp.cuts for stamp in graph.stamps.values()):
            return
        sums = set(summands(graph.roots))
        self._look_for_slopes(backward, graph, sums)
        terms = [(stamp, addend) for stamp in sums for addend in stamp.addends]
        # `soft + (hard - soft).detach()` changes the value on purpose, and keeps the gradient.
        times = {stamp.time for stamp in sums}
        swaps = any(addend.cut.summands & times for _, addend in terms)
        # So does a constant that also shapes a live term: the maximum in a log-sum-exp, a teacher's entropy.
        used = set[int]()
        for stamp in graph.stamps.values():
            if not (stamp in sums and stamp.addends):
                used.update(*(cut.origins for cut in stamp.cuts))

        for stamp, addend in sorted(terms, key=lambda term: term[0].time):
            cut, value = addend.cut, addend.value
            scalar = isinstance(value, float) or value.numel() == 1
            number = value if isinstance(value, float) else float(value.real.double().mean())
            if cut.kind == "gradient":
                found = self._gradient_term(stamp, addend, number) if number else None
            elif not number or swaps or cut.origins & used or (addend.is_subtraction and not scalar):
                found = None
            else:
                found = self._detached_term(backward, stamp, addend, number, scalar)
            if found is not None:
                backward.suspicions.append(Suspicion(cut.bits, found, cut.time))

    def after_backward(self, backward: Backward, graph: Graph) -> None:
        # A penalty with a backward of its own, tied to the graph by `+ 0 * output`, feeds no step.
        if backward.accumulates and not backward.fed:
            for suspicion in backward.suspicions:
                if suspicion.finding.kind == "missing-create-graph" and suspicion.bits & graph.bits:
                    self.findings.add(suspicion.finding)

    def failed(self, backward: Backward, graph: Graph, error: Exception) -> None:
        cut = backward.loss_cut
        if cut is None or internals.NO_GRAPH not in str(error):
            return
        if cut.kind == "gradient":
            message = f"The loss of {backward} has no graph: it is made from the result of {cut.how}."
            self.findings.add(finding("missing-create-graph", cut.place, message, _CREATE_GRAPH))
        else:
            message = f"The loss of {backward} has no graph: it is cut from the weights here, by {cut.how}."
            fix = "Keep the graph whole between the weights and the loss."
            self.findings.add(finding("params-cut-from-graph", cut.place, message, fix))

    def _look_for_slopes(self, backward: Backward, graph: Graph, sums: set[Stamp]) -> None:
        """A derivative inside a residual, such as a differential equation's."""
        for node, stamp in loss_arithmetic(graph.roots):
            if operation(node) in _COMPARISONS and not (stamp in sums and stamp.addends):
                for cut in (cut for cut in stamp.cuts if cut.slope):
                    message = (
                        f"The result of {cut.how} is part of a residual at {stamp.place}. It has no graph, "
                        "so the loss does not train that derivative."
                    )
                    fine_if = "the derivative is meant as a fixed target"
                    found = finding(
                        "missing-create-graph", cut.place, message, _CREATE_GRAPH, fine_if=fine_if
                    )
                    backward.suspicions.append(Suspicion(cut.bits, found, cut.time))

    def _gradient_term(self, stamp: Stamp, addend: Addend, number: float) -> Finding:
        message = (
            f"A term of {number:.4g} joins the loss at {stamp.place}, but it is made from the result of "
            f"{addend.cut.how}, so it is a constant: it penalises nothing."
        )
        return finding("missing-create-graph", addend.cut.place, message, _CREATE_GRAPH)

    def _detached_term(
        self, backward: Backward, stamp: Stamp, addend: Addend, number: float, scalar: bool
    ) -> Finding | None:
        cut, fine_if = addend.cut, None if scalar else "the term is only there to be logged"
        weights = listing(self.ledger.with_bits(cut.bits))
        cause = f"It depends on {weights}, but was cut from the graph at {cut.place} by {cut.how}."
        if cut.kind == "guess":
            if not self._keeps_changing(stamp.place, number, backward):
                return None
            cause = f"It changes at every step, just after {cut.how} at {cut.place} read a value out."
            fine_if = "the term does not depend on the weights"
        message = f"A term of {number:.4g} joins the loss here with no graph, so it trains nothing. {cause}"
        fix = "Compute the term from tensors that are still in the graph, or take it out of the loss."
        return finding("dead-loss-term", stamp.place, message, fix, fine_if=fine_if)

    def _keeps_changing(self, place: Place, number: float, backward: Backward) -> bool:
        """A true constant on the same line comes back in other backwards."""
        seen = self._guesses[place]
        if number in seen or len(seen) < _MOST_VALUES:
            times = seen.setdefault(number, set())
            if len(times) < 2:
                times.add(backward.time)
        once = {time for times in seen.values() if len(times) == 1 for time in times}
        return len(seen.get(number, ())) == 1 and len(once) >= _CHANGES_TO_SUSPECT
