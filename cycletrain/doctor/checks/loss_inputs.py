"""Loss functions that are given something other than what they expect."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import Node

from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Findings, finding
from cycletrain.doctor.graph import accuse, children, operation, stamp_of
from cycletrain.doctor.ledger import Ledger
from cycletrain.doctor.places import Place
from cycletrain.doctor.records import Operation

_BOTH = ("Softmax", "Sigmoid")
_LOSSES_OF_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
# What each of these must not be given the result of.
_TAKES_LOGITS = {
    **dict.fromkeys((*_LOSSES_OF_LOGITS, "soft_margin_loss", "log_softmax", "log_sigmoid"), _BOTH),
    **dict.fromkeys(("softmax", "logsumexp"), ("Softmax",)),
    **dict.fromkeys(("sigmoid", "softplus"), ("Sigmoid",)),
}
_TAKES_LOG_PROBABILITIES = {"nll_loss", "kl_div", "ctc_loss"}
_REARRANGING = {
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T", "Alias"),
    *("Select", "Slice", "Index", "Gather", "Split", "Unbind", "Cat", "Stack", "ToCopy", "Clone", "Neg"),
    *("UpsampleBilinear2D", "UpsampleNearest2D", "Clamp"),
}
_COMPARING = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "cross_entropy", "nll_loss"}
_FEWEST_ZEROS = 6


class Activations(Check):
    words = frozenset([*_TAKES_LOGITS, *_TAKES_LOG_PROBABILITIES])

    def operation(self, call: Operation) -> None:
        given = call.inputs[0] if call.inputs else call.output
        if given is call.output or given.grad_fn is None:
            return
        if call.word in _TAKES_LOG_PROBABILITIES:
            self._check_logarithms(call, given)
            return
        source = _source(given.grad_fn)
        name, made = operation(source), stamp_of(source)
        if name in _TAKES_LOGITS[call.word] and made is not None:
            taker = "A distribution, or logsumexp()," if call.word == "logsumexp" else f"{call.word}()"
            message = (
                f"{taker} expects logits, but is given the result of {name.lower()}() at {made.place}. "
                "Values from 0 to 1 leave it little range, so the loss cannot get low and gradients are weak."
            )
            fix = f"Pass the values from before {name.lower()}(), and apply that only to show a result."
            fine_if = None if call.word in _LOSSES_OF_LOGITS else "you mean to squash them twice"
            accuse(call.output, finding("double-activation", call.place, message, fix, fine_if=fine_if))

    def _check_logarithms(self, call: Operation, given: Tensor) -> None:
        assert given.grad_fn is not None
        name = operation(_source(given.grad_fn))
        if name != "LogSoftmax" and given.numel() and (largest := float(given.detach().max())) > 0.01:
            message = f"{call.word}() expects logarithms of probabilities, but is given up to {largest:.3g}."
            found = finding(
                "double-activation",
                call.place,
                message,
                "Pass log_softmax() of the logits.",
                fine_if="you use it only to pick out values",
            )
            accuse(call.output, replace(found, message=message, severity="error") if name in _BOTH else found)


def _source(node: Node) -> Node:
    for _ in range(16):
        if operation(node) not in _REARRANGING or len(set(map(operation, below := children(node)))) != 1:
            break
        node = below[0]
    return node


class ZeroLosses(Check):
    """As when a loss compares a value with itself, or chooses among one class."""

    words = frozenset(_COMPARING)

    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        super().__init__(ledger, findings)
        self._alive: set[Place] = set()
        self._zeros: Counter[tuple[Place, str]] = Counter()

    def operation(self, call: Operation) -> None:
        if call.place not in self._alive and torch.is_grad_enabled():
            if (call.output.detach().abs() < 1e-9).all():
                self._zeros[call.place, call.word] += bool(self.ledger.last_change)
            else:
                self._alive.add(call.place)

    def finish(self, *, ran_to_end: bool) -> None:
        for (place, word), count in self._zeros.items():
            if count >= _FEWEST_ZEROS and place not in self._alive:
                message = f"{word}() here was 0 in all of its {count} calls, so it trains nothing."
                fix = (
                    "Check that its two arguments are not the same value, and that it has classes to choose."
                )
                fine_if = "it is masked out, or only checks that the two are equal"
                self.findings.add(finding("dead-loss-term", place, message, fix, fine_if=fine_if))
