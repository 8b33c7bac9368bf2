"""Graphs that are run after they were freed, or after their weights moved."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.autograd.graph import Node

from cycletrain.doctor import internals
from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Finding, finding
from cycletrain.doctor.graph import Graph, children, operation
from cycletrain.doctor.ledger import listing
from cycletrain.doctor.records import Backward, Change, Suspicion, Weight


class FreedGraph(Check):
    def failed(self, backward: Backward, graph: Graph, error: Exception) -> None:
        freed = [stamp for stamp in graph.stamps.values() if stamp.freed_by]
        if internals.FREED_GRAPH in str(error) and freed:
            message = (
                f"This backward goes through the forward at {freed[0].place}, whose graph was freed by "
                f"{freed[0].freed_by}."
            )
            fix = (
                "Detach what the two losses share if this one should not train it. Otherwise pass "
                "retain_graph=True to the earlier call, or run the forward again."
            )
            if freed[0].visited_at == backward.place:
                message += " That was this same line's earlier call: a tensor is carried over between them."
                fix = "Detach what is carried over, such as a recurrent state, or compute it anew each time."
            self.findings.add(finding("freed-graph", backward.place, message, fix))


class _Stale(NamedTuple):
    node: Node
    weight: Weight
    misled: list[Node]
    """The nodes of this backward that get a wrong gradient from it."""


class StaleWeights(Check):
    def before_backward(self, backward: Backward, graph: Graph) -> None:
        stale = [each for each in self._stale(graph) if each.misled]
        if not stale:
            return
        result = "is silently wrong: it mixes the old activations with the new weights"
        found, affected = self._finding(backward, graph, stale, result), 0
        for each in stale:
            for node in each.misled:
                affected |= graph.bits_below(node)
        if backward.accumulates:
            backward.suspicions.append(Suspicion(affected, found))
        else:  # It was asked for by name, so it is wanted.
            self.findings.add(found)

    def failed(self, backward: Backward, graph: Graph, error: Exception) -> None:
        if internals.MODIFIED_IN_PLACE in str(error) and (stale := list(self._stale(graph))):
            self.findings.add(self._finding(backward, graph, stale, "can no longer be computed"))

    def _stale(self, graph: Graph) -> Iterator[_Stale]:
        """Each node that has saved a weight from before its change."""
        for node, stamp in graph.stamps.items():
            if stamp.time > self.ledger.last_change:
                continue
            for name, saved in internals.saved_tensors(node):
                weight = self.ledger.weight_in(saved)
                if weight is not None and weight.changed is not None and weight.changed.time > stamp.time:
                    yield _Stale(node, weight, [each for each in _users(node, name) if each in graph.reached])

    def _finding(self, backward: Backward, graph: Graph, stale: list[_Stale], result: str) -> Finding:
        weights = list(dict.fromkeys(each.weight for each in stale))
        change = _latest(weights)
        message = (
            f"This backward needs {listing(weights)} as the forward at {graph.stamps[stale[0].node].place} "
            f"used them, but the update at {change.place} has since moved them by {change.relative:.2%}. "
            f"The gradient {result}."
        )
        fix = "Finish every backward through a forward before the step, or run the forward again after it."
        return finding("stale-weights", backward.place, message, fix)


class StaleCasts(Check):
    """Autocast keeps one cast of each weight until its outermost block ends."""

    def before_backward(self, backward: Backward, graph: Graph) -> None:
        casts: dict[Node, Weight] = {}
        for node, stamp in graph.stamps.items():
            if stamp.hidden and stamp.time < self.ledger.last_change and _is_cast_of_leaf(node):
                weights = self.ledger.with_bits(stamp.bits)
                if len(weights) == 1 and weights[0].changed and weights[0].changed.time > stamp.time:
                    casts[node] = weights[0]
        uses = [
            (stamp, casts[child])
            for node, stamp in (graph.stamps.items() if casts else ())
            for child in children(node)
            if child in casts and stamp.time > _latest([casts[child]]).time
        ]
        if uses:
            weights = list(dict.fromkeys(weight for _, weight in uses))
            change, first = _latest(weights), min((stamp for stamp, _ in uses), key=lambda each: each.time)
            message = (
                f"The update at {change.place} moved {listing(weights)} by {change.relative:.2%}, but the "
                f"forward at {first.place} still uses the half-precision copies that autocast made before it."
            )
            fix = (
                "Leave the autocast block before the step, or call torch.clear_autocast_cache() after it, "
                "or pass cache_enabled=False."
            )
            self.findings.add(finding("stale-autocast-cache", change.place, message, fix))


def _users(node: Node, saved: str) -> list[Node]:
    """The children whose gradient may be computed from the tensor that the node saved under this name."""
    edges, name = node.next_functions, operation(node)
    if saved in ("weight", "bias") and any(word in name for word in ("Conv", "Norm", "Prelu")):
        edges = edges[:1]
    elif saved == "mat2":
        edges = edges[-2:-1]
    return [child for child, _ in edges if child is not None]


def _is_cast_of_leaf(node: Node) -> bool:
    return operation(node) == "ToCopy" and any(not child.next_functions for child in children(node))


def _latest(weights: list[Weight]) -> Change:
    return max(weight.changed for weight in weights if weight.changed is not None)
