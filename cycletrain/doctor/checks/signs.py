"""Similarities that a loss minimises.

SSIM, Dice, a correlation and a cosine all divide the product of output and target by the sizes of the two.
Whatever else they do, they rise with that product. So the sign of the loss's gradient in it is the answer.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from cycletrain.doctor import internals
from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Findings, finding
from cycletrain.doctor.graph import Graph, above_the_weights, children, operation, scalar_terms, tag
from cycletrain.doctor.ledger import Ledger
from cycletrain.doctor.places import Place, call_stack
from cycletrain.doctor.records import Backward, Operation

_FEWEST, _ENOUGH = 3, 5
_ONE_SIDED = 0.9
_ROLES = {
    **dict.fromkeys(("mul", "dot"), "product"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss"), "distance"),
    **dict.fromkeys(("pow", "square"), "square"),
    "cosine_similarity": "cosine",
}
_WHAT = {
    "product": "minimises a similarity, such as SSIM or Dice",
    "cosine": "minimises a cosine similarity",
    "decibels": "minimises a ratio of signal to noise, such as PSNR",
    "distance": "maximises a distance",
}


class _Meeting(NamedTuple):
    """Of an output, which has a graph, and a target, which has none."""

    role: str
    place: Place


class Signs(Check):
    words = frozenset(_ROLES)

    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        super().__init__(ledger, findings)
        self._looked: Counter[tuple[Place, ...]] = Counter()
        self._stacks: dict[Place, tuple[Place, ...]] = {}
        self._pulls: list[tuple[_Meeting, Place, Tensor]] = []
        self._verdicts: dict[tuple[_Meeting, Place], list[bool]] = defaultdict(list)

    def operation(self, call: Operation) -> None:
        role, inputs = _ROLES[call.word], call.inputs
        if call.output.grad_fn is None:
            return
        if role == "square" or (len(inputs) == 2 and inputs[0] is inputs[1]):
            role, below = "square", inputs[0].grad_fn
            meets = below is not None and operation(below) == "Sub" and len(children(below)) == 1
        else:
            meets = len(inputs) == 2 and inputs[0].shape == inputs[1].shape and inputs[0].numel() > 1
            meets = meets and inputs[0].requires_grad != inputs[1].requires_grad
        # A distance from a network's own detached output is often pushed up, as in an energy-based GAN.
        if meets and not (role == "distance" and call.cuts):
            tag(call.output, _Meeting(role, call.place))
            if call.place not in self._stacks:
                self._stacks[call.place] = call_stack()

    def before_backward(self, backward: Backward, graph: Graph) -> list[RemovableHandle]:
        meetings = {node: each for node, each in graph.tags if isinstance(each, _Meeting)}
        if not meetings or not backward.accumulates or self._looked[backward.stack] >= _ENOUGH:
            return []
        self._looked[backward.stack] += 1
        self._pulls, inside = [], above_the_weights(graph.roots)
        roles = _roles({node: each.role for node, each in meetings.items() if node in inside}, inside)
        handles = []
        for node, role in roles.items():
            # The line of the loop that the term was called from.
            callers = [each for each in self._stacks[meetings[node].place] if each not in backward.stack[1:]]
            place = _joining(node, graph, inside) or (callers or [meetings[node].place])[-1]
            handles.append(
                node.register_prehook(partial(self._pulled, _Meeting(role, meetings[node].place), place))
            )
        return handles

    def after_backward(self, backward: Backward, graph: Graph) -> None:
        pulls, self._pulls = [(meeting, place, float(pull)) for meeting, place, pull in self._pulls], []
        # Pushing from one target while pulling to another is contrast.
        contrasted = {meeting.role for meeting, _, pull in pulls if pull < -_ONE_SIDED} & {
            "cosine",
            "distance",
        }
        for meeting, place, pull in pulls:
            self._verdicts[meeting, place].append(pull > _ONE_SIDED and meeting.role not in contrasted)

    def finish(self, *, ran_to_end: bool) -> None:
        for (meeting, place), verdicts in self._verdicts.items():
            if len(verdicts) >= _FEWEST and all(verdicts):
                message = (
                    f"This loss {_WHAT[meeting.role]}, made at {meeting.place}. So it drives the output away "
                    "from its target."
                )
                fix = "Change the term's sign, as in 1 - ssim."
                self.findings.add(finding("wrong-sign", place, message, fix, fine_if="they should differ"))

    def _pulled(self, meeting: _Meeting, place: Place, grads: Sequence[Tensor | None]) -> None:
        """From -1, if the gradient draws the two together everywhere, to 1, if it parts them."""
        if grads[0] is not None and not grads[0].is_complex():
            with internals.unobserved():
                grad = grads[0].detach().float()
                pull = grad.sum() / grad.abs().sum()
                if meeting.role == "cosine":  # A square or a margin asks for no likeness, not for opposites.
                    pull = torch.where((pull < 0) | torch.isclose(grad.min(), grad.max()), pull, 0)
                self._pulls.append(
                    (meeting, place, -pull if meeting.role in ("distance", "decibels") else pull)
                )


def _roles(meetings: dict[Node, str], inside: set[Node]) -> dict[Node, str]:
    """Those of the meetings that belong to a similarity or a distance."""
    ratios = [children(node) for node in inside if operation(node) == "Div" and len(children(node)) == 2]
    logarithms = set().union(
        *(_below(node, inside) for node in inside if operation(node) in ("Log", "Log10"))
    )
    roles = {}
    for node, role in meetings.items():
        if role in ("distance", "square") and node in logarithms:
            roles[node] = "decibels"
        elif role in ("distance", "cosine"):
            roles[node] = role
        elif role == "product":
            output = children(node)[0]
            if operation(output) == "Div" and any("Norm" in operation(n) for n in _nearby(output)):
                roles[node] = "cosine"
            elif any(
                node in _below(top, inside) and output in _below(under, inside, node) for top, under in ratios
            ):
                roles[node] = role
    # SSIM also multiplies the two local means, and that product is subtracted.
    outputs = {node: children(node)[0] for node, role in roles.items() if role == "product"}
    for node, output in outputs.items():
        if (_below(output, inside) - {output}).intersection(outputs.values()):
            del roles[node]
    return roles


def _below(top: Node, inside: set[Node], barred: Node | None = None) -> set[Node]:
    seen, pending = {top}, [top]
    while pending:
        if (node := pending.pop()) in inside and node is not barred:
            fresh = set(children(node)) - seen
            seen |= fresh
            pending += fresh
    return seen


def _nearby(division: Node) -> list[Node]:
    """The last few steps that made its divisor."""
    nodes = children(division)[1:]
    while nodes and len(nodes) < 3 and (below := children(nodes[-1])):
        nodes.append(below[0])
    return nodes


def _joining(node: Node, graph: Graph, inside: set[Node]) -> Place | None:
    """Where its term is added to others."""
    places = [place for term, place in scalar_terms(graph.roots) if node in _below(term, inside)]
    return places[-1] if places else None
