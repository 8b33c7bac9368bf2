"""Autograd's graph, with a note on each node of where and when it was made."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from cycletrain.doctor.findings import Finding
from cycletrain.doctor.internals import metadata
from cycletrain.doctor.ledger import Ledger
from cycletrain.doctor.places import Place
from cycletrain.doctor.records import Cut, Scaling

_KEY = "cycletrain.doctor"
_MOST_SUMMANDS = 256
_LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Stack", "Cat", "CopySlices", "Copy", "ToCopy", "Clone"),
    *("Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Select"),
}
_LINEAR_IN_EACH_FACTOR = {"Mul", "Dot"}
_LAYERS = ("mm", "mv", "linear", "conv", "rnn", "attention", "embedding")


class Addend(NamedTuple):
    """Something without a graph that was added to something with one."""

    cut: Cut
    value: Tensor | float
    is_subtraction: bool


@dataclass(eq=False, slots=True, weakref_slot=True)
class Stamp:
    """It lives in its node's metadata, and so exactly as long as the node."""

    place: Place
    time: int
    bits: int
    """The weights below the node."""
    spent: bool
    """Whether a backward has been through it, or through a node below it."""
    hidden: bool
    """Whether an operation made it on the way, as autocast makes its casts."""
    scalar: bool = False
    cuts: Sequence[Cut] = ()
    addends: Sequence[Addend] = ()
    output: Tensor | None = None
    """The norm of the result, for operations that can make a finite input infinite."""
    scaling: Scaling | None = None
    visited: int = 0
    """The time of the last backward that went through it."""
    visited_at: Place | None = None
    freed_by: str = ""
    derived_by: Any = None
    """The custom Function call whose backward returned this node's tensor."""
    tags: tuple[object, ...] = ()
    """What checks have noted here, for when a backward comes through."""


def operation(node: Node) -> str:
    """Such as `Pow`, or a custom Function's name."""
    return node.name().rpartition("::")[2].partition("Backward")[0]


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[attr-defined]


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def stamp_of(node: Node) -> Stamp | None:
    return metadata(node).get(_KEY)


def stamp(top: Node, place: Place, ledger: Ledger) -> Stamp:
    """Stamp `top` and whatever is new below it. Leaves get none, because they outlive graphs."""
    pending = [top]
    while pending:
        node = pending[-1]
        if stamp_of(node) is not None:
            pending.pop()
            continue
        bits, spent, waiting = 0, False, len(pending)
        for child in children(node):
            if (leaf := leaf_of(child)) is not None:
                bits |= ledger.weight(leaf).bit
            elif (below := stamp_of(child)) is None:
                pending.append(child)
            else:
                bits, spent = bits | below.bits, spent or below.spent
        if len(pending) == waiting:
            made = Stamp(place, ledger.tick(), bits, spent, hidden=node is not top)
            metadata(node)[_KEY] = made
            ledger.new_stamps.add(made)
    found = stamp_of(top)
    assert found is not None
    return found


def tag(tensor: Tensor, note: object) -> None:
    if tensor.grad_fn is not None and (made := stamp_of(tensor.grad_fn)) is not None:
        made.tags = (*made.tags, note)


def accuse(tensor: Tensor, found: Finding) -> None:
    """The finding counts if a step uses a gradient that came through this tensor."""
    tag(tensor, found)


def sum_ends(top: Node) -> list[tuple[Node, Stamp]]:
    """What the node is a sum of, or else the node itself. A tagged scalar counts as a whole."""

    def passes(node: Node) -> bool:
        found = stamp_of(node)
        if found is not None and found.scalar:
            return _is_linear(node) and not found.tags
        return _is_linear(node) and operation(node) != "Mul"  # Weights on the elements make a new loss.

    nodes = _walk([top], passes)
    return [
        (n, s) for n, s in nodes if not passes(n) or any(leaf_of(each) is not None for each in children(n))
    ]


def above_the_weights(roots: Iterable[Node]) -> set[Node]:
    """The nodes between the roots and the nearest that use a weight, or its cast or transpose."""

    def is_weight(node: Node) -> bool:
        return leaf_of(node) is not None or (
            operation(node) in ("T", "ToCopy") and is_weight(children(node)[0])
        )

    return {node for node, _ in _walk(roots, lambda node: not any(map(is_weight, children(node))))}


def is_layer(node: Node) -> bool:
    return any(word in operation(node).lower() for word in _LAYERS)


def summands(roots: Iterable[Node]) -> Iterator[Stamp]:
    """The nodes that reach the roots through sums and constant factors alone."""
    return (found for _, found in _walk(roots, _is_linear))


def scalar_terms(roots: Iterable[Node]) -> Iterator[tuple[Node, Place]]:
    """The scalars that are added to others on the way to a root, each with the place of that sum."""
    for node, joined in _walk(roots, _is_linear):
        if _is_linear(node) and len(below := children(node)) > 1:
            yield from (
                (child, joined.place) for child in below if (found := stamp_of(child)) and found.scalar
            )


def loss_arithmetic(roots: Iterable[Node]) -> Iterator[tuple[Node, Stamp]]:
    """The nodes that reach the roots without passing through a network's layers."""
    return _walk(roots, lambda node: not is_layer(node))


def _walk(roots: Iterable[Node], passes: Callable[[Node], bool]) -> Iterator[tuple[Node, Stamp]]:
    queue = deque(roots)
    seen = set(queue)
    while queue and len(seen) <= _MOST_SUMMANDS:
        node = queue.popleft()
        if (found := stamp_of(node)) is not None:
            yield node, found
            if passes(node):
                below = [child for child in dict.fromkeys(children(node)) if child not in seen]
                queue.extend(below)
                seen.update(below)


def _is_linear(node: Node) -> bool:
    name = operation(node)
    if name in _LINEAR_IN_EACH_FACTOR:
        return len(children(node)) == 1
    return name in _LINEAR or (name == "Div" and node.next_functions[1:2] in ((), ((None, 0),)))


class Graph:
    """The part of the graph that one backward runs. It holds nodes, so it must not outlive that call."""

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any], place: Place, ledger: Ledger) -> None:
        self.roots = [node for node in map(_node_of, outputs) if node is not None]
        self.bits = 0
        """The weights that the outputs depend on."""
        for root in self.roots:
            if leaf_of(root) is None:
                self.bits |= stamp(root, place, ledger).bits
        self.depths = dict.fromkeys(self.roots, 0)
        parents: dict[Node, list[Node]] = {}
        queue = deque(self.depths)
        while queue:
            node = queue.popleft()
            for child in children(node):
                parents.setdefault(child, []).append(node)
                if child not in self.depths:
                    self.depths[child] = self.depths[node] + 1
                    queue.append(child)

        leaves = {node: leaf for node in self.depths if (leaf := leaf_of(node)) is not None}
        needed = set(self.depths)
        self.reached = set(needed)
        """The nodes that get a gradient."""
        if inputs:
            wanted, ends = set(map(id, inputs)), set(filter(None, map(_node_of, inputs)))
            leaves = {node: leaf for node, leaf in leaves.items() if id(leaf) in wanted or node in ends}
            needed, pending = set(), [*leaves, *(ends & needed)]
            self.reached = set(pending)
            while pending:
                above = [node for node in parents.get(pending.pop(), ()) if node not in needed]
                needed.update(above)
                pending += above
            self.reached |= needed
        self.leaves = {node: ledger.weight(leaf) for node, leaf in leaves.items()}
        self.stamps = {
            node: found for node in self.depths if node in needed and (found := stamp_of(node)) is not None
        }
        self.tags = [(node, each) for node, found in self.stamps.items() if found.tags for each in found.tags]

    def bits_below(self, node: Node) -> int:
        if node in self.leaves:
            return self.leaves[node].bit
        return self.stamps[node].bits if node in self.stamps else 0


def _node_of(value: Any) -> Node | None:
    return value.node if isinstance(value, GradientEdge) else getattr(value, "grad_fn", None)
