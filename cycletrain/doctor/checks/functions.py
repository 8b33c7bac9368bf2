"""Faults in the backward of a custom autograd Function.

Running a backward again could disturb the script. So while it runs, calls are only watched and sampled; the
samples are tried once watching is over.
"""

import contextlib
import copy
import inspect
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cycletrain.doctor import internals
from cycletrain.doctor.checks.base import Check
from cycletrain.doctor.findings import Findings, finding
from cycletrain.doctor.functions import faults
from cycletrain.doctor.functions.isolation import isolated
from cycletrain.doctor.functions.probe import Probe
from cycletrain.doctor.graph import Graph, stamp
from cycletrain.doctor.ledger import Ledger
from cycletrain.doctor.places import Place, definition, here
from cycletrain.doctor.records import Backward
from cycletrain.doctor.tensors import norm, tensors_in, world_size

_KEY = "cycletrain.doctor.call"
_MOST_PLACES = 4
_HEAD = "backward-ignores-head-grad"


@dataclass(eq=False)
class _Sample:
    arguments: list[Any]
    heads: list[Any]


@dataclass(eq=False)
class _Use:
    """All calls of one Function from one line."""

    function: type[torch.autograd.Function]
    place: Place
    runs: int = 0
    scaled: bool = False
    sample: _Sample | None = None
    repeated_by: str = ""
    second_order: _Sample | None = None
    differentiated: bool = False
    inner: "_Use | None" = None
    """A Function that its backward applies."""
    runs_graphs: bool = False
    """Whether its backward accumulates through a graph of its own, into weights that we cannot copy."""

    def __str__(self) -> str:
        return f"{self.function.__name__}.backward"

    @property
    def definition(self) -> Place:
        return definition(self.function.backward) or self.place


@dataclass(eq=False)
class _Call:
    use: _Use
    arguments: list[Any] | None
    inputs: "dict[int, weakref.ref[Tensor]]"
    runs: int = 0


@dataclass(eq=False)
class _Run:
    """A custom backward in progress."""

    call: _Call
    grads: dict[int, Tensor | None] = field(default_factory=dict)
    watched: bool = False


class Functions(Check):
    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        super().__init__(ledger, findings)
        self._uses: dict[object, dict[Place, _Use]] = {}
        self._running: list[_Run] = []
        self._backward: Backward | None = None
        self._failed: tuple[_Use, str] | None = None

    def applied(self, function: type[torch.autograd.Function], args: Any, kwargs: Any, result: Any) -> None:
        nodes = (output.grad_fn for output in tensors_in(result) if output.grad_fn is not None)
        context = next((node for node in nodes if internals.function_of(node) is function), None)
        if context is None:
            return
        place = here()
        stamp(context, place, self.ledger)
        if not _is_custom(function):
            return
        # By code, because a class that is defined anew at each call is still one Function.
        uses = self._uses.setdefault(getattr(inspect.unwrap(function.backward), "__code__", function), {})
        if place not in uses and len(uses) < _MOST_PLACES:
            uses[place] = _Use(function, place)
        use = uses.get(place) or next(iter(uses.values()))
        if self._running:
            self._running[-1].call.use.inner = use
        inputs = {i: weakref.ref(x) for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
        arguments = None if kwargs else [_loose(argument, copied=False) for argument in args]
        internals.metadata(context)[_KEY] = _Call(use, arguments, inputs)

    def begin(self, context: Any, heads: tuple[Any, ...]) -> _Run | None:
        call, backward = internals.metadata(context).get(_KEY), self._backward
        if call is None or backward is None:
            return None
        use, run = call.use, _Run(call)
        call.runs += 1
        use.runs += 1
        use.scaled |= backward.scaling is not None
        if call.runs > 1:
            use.repeated_by = str(backward)
        # Ever more rarely, so that a warm-up does not hide a fault, and long runs cost nothing.
        run.watched = use.runs <= 4 or use.runs.bit_count() == 1
        if call.arguments is not None and all(0 < norm(head) < torch.inf for head in tensors_in(heads)[:1]):
            if torch.is_grad_enabled() and not use.differentiated:
                use.second_order = _sample(call.arguments, heads)
            if use.sample is None or (run.watched and not _all_ones(heads)):
                use.sample = _sample(call.arguments, heads)
        if not backward.retains:
            call.arguments = None
        if run.watched:
            run.grads = {index: _copy_of_grad(leaf()) for index, leaf in call.inputs.items()}
        self._running.append(run)
        return run

    def note_engine_run(self, *, accumulates: bool) -> None:
        if self._running and accumulates:
            self._running[-1].call.use.runs_graphs = True

    def end(self, run: _Run, result: Any) -> None:
        self._running.remove(run)
        use, returned = run.call.use, result if isinstance(result, tuple) else (result,)
        if torch.is_grad_enabled():
            nodes = [grad.grad_fn for grad in tensors_in(returned)]
            for node in filter(None, nodes):
                stamp(node, use.place, self.ledger).derived_by = use
            use.differentiated |= None in nodes
        for index, before in run.grads.items():
            leaf = run.call.inputs[index]()
            after = _copy_of_grad(leaf)
            if leaf is not None and after is not None:
                written = float(norm(after if before is None else after - before))
                if written > 0:
                    self._report_write(use, leaf, index, written, returned[index])

    def raised(self, run: _Run, error: Exception) -> None:
        self._running.remove(run)
        if run.call.runs > 1:
            self._failed = run.call.use, f"raises {type(error).__name__}"

    def before_backward(self, backward: Backward, graph: Graph) -> None:
        if not self._running:
            self._backward, self._failed = backward, None
        for node, each in graph.stamps.items():
            if each.derived_by is not None:
                each.derived_by.differentiated = True
            function = internals.function_of(node)
            if function is not None and _is_custom(function) and _KEY not in internals.metadata(node):
                name = function.__name__
                note = f"{name} was not checked, because {name}.apply was taken before watching began."
                self.notes += [note] * (note not in self.notes)

    def failed(self, backward: Backward, graph: Graph, error: Exception) -> None:
        if self._failed and not (self.findings.has("freed-graph") or self.findings.has("stale-weights")):
            self._report_repeat(*self._failed)

    def finish(self, *, ran_to_end: bool) -> None:
        if world_size() and self._uses:
            self.notes.append("Custom backwards were not run again, because they may wait for other ranks.")
            return
        for use in (use for uses in self._uses.values() for use in uses.values()):
            if use.sample is not None and not use.runs_graphs:
                try:
                    with isolated(use.function):
                        self._try(use, use.sample)
                except Exception as error:
                    if not self.findings.has("backward-writes-grad", use.definition):
                        self.notes.append(f"{use} could not be run again by itself ({type(error).__name__}).")
            use.sample = use.second_order = None

    def _try(self, use: _Use, sample: _Sample) -> None:
        probe = _probe(use, sample)
        self._try_heads(use, probe, only_ones=_all_ones(sample.heads))
        self._try_uneven_heads(use, probe, sample)
        if (difference := faults.second_run(probe)) and use.repeated_by:
            self._report_repeat(use, difference)
        elif difference:
            self.notes.append(
                f"This loop runs {use} once per forward. Run a second time on copies, it {difference}, so "
                "two losses cannot share its graph (`backward-consumes-state`)."
            )
        if use.differentiated and use.second_order is not None:
            wanted = [isinstance(head, Tensor) and head.requires_grad for head in use.second_order.heads]
            wrong = faults.second_derivative(_probe(use, use.second_order), of_heads=any(wanted))
            if wrong:
                self._report_second_order(use, wrong)

    def _try_heads(self, use: _Use, probe: Probe, *, only_ones: bool) -> None:
        response = faults.response_to_head(probe)
        # An iterative solver's tolerance makes a small error that depends on the head's size.
        if response is None or response.error < 0.01 or (only_ones and not response.ignores):
            return
        message = f"{use} does not follow its incoming gradient: {response.evidence}."
        fine_if = None
        if not response.ignores:
            fine_if = "it clips, rounds or adds to gradients on purpose, and there is no loss scale"
        elif only_ones:
            fine_if = "that is always 1, as in these steps: no weight, no averaging and no loss scale"
        elif not (use.scaled or response.everywhere):
            fine_if = "it injects an auxiliary loss that needs no weight and no loss scale"
        else:
            message += " Loss weights and the loss scale have no effect on it."
        fix = "Multiply every gradient that it returns by the incoming one."
        self._add(_HEAD, use, message, fix, fine_if)

    def _try_uneven_heads(self, use: _Use, probe: Probe, sample: _Sample) -> None:
        """A straight-through estimator is wrong for every head, and on purpose."""
        heads = tensors_in(sample.heads)
        if self.findings.has(_HEAD, use.definition) or all(each.min() == each.max() for each in heads):
            return
        ones = _Sample(
            sample.arguments, [torch.ones_like(x) if isinstance(x, Tensor) else x for x in sample.heads]
        )
        if faults.first_derivative(probe) and not faults.first_derivative(_probe(use, ones)):
            message = (
                f"{use} is right when all the elements of its incoming gradient are equal, but wrong for "
                "the one that it got here. Weights and masks on its result have the wrong effect."
            )
            fix = "Multiply by the incoming gradient element by element."
            self._add(_HEAD, use, message, fix, "it reshapes gradients on purpose")

    def _report_write(self, use: _Use, leaf: Tensor, index: int, written: float, returned: Any) -> None:
        weight = self.ledger.known(leaf)
        name = weight.name if weight is not None and weight.bit else f"its input {index}"
        message = f"{use} itself adds a gradient of norm {written:.3g} to the .grad of {name}"
        fine_if = None
        if isinstance(returned, Tensor) and norm(returned) > 0:
            if not leaf.is_leaf:
                return  # Nobody reads that `.grad`.
            message += ", and returns one as well, so it is counted twice."
        else:
            message += ", and returns none, so nothing upstream of that input learns."
            fine_if = (
                "that input is always a leaf, and is never given to autograd.grad" if leaf.is_leaf else None
            )
        fix = "Compute into a fresh tensor and return it. Leave .grad to autograd."
        self._add("backward-writes-grad", use, message, fix, fine_if)

    def _report_repeat(self, use: _Use, difference: str) -> None:
        message = f"{use} is run a second time on one forward, by {use.repeated_by}, and then {difference}."
        fix = "Leave what the forward saved as it is: do not change, pop or delete it in the backward."
        self._add("backward-consumes-state", use, message, fix)

    def _report_second_order(self, use: _Use, evidence: str) -> None:
        message = f"The result of {use} is differentiated, but {evidence}."
        inner = use.inner
        with contextlib.suppress(Exception):
            if inner and inner.sample and faults.first_derivative(_probe(inner, inner.sample)):
                message += f" The mistake is in {inner}, which gives that derivative."
                use = inner
        fix = (
            "Build the backward from differentiable operations on the incoming gradient and on inputs or "
            "outputs kept by save_for_backward. cycletrain.check_function tests it."
        )
        self._add("wrong-double-backward", use, message, fix)

    def _add(self, kind: str, use: _Use, message: str, fix: str, fine_if: str | None = None) -> None:
        self.findings.add(finding(kind, use.definition, message, fix, fine_if=fine_if))


def _is_custom(function: type) -> bool:
    return not function.__module__.startswith("torch.")


def _probe(use: _Use, sample: _Sample) -> Probe:
    arguments = [each if isinstance(each, Tensor) else copy.deepcopy(each) for each in sample.arguments]
    return Probe(use.function.apply, arguments, heads=sample.heads)


def _sample(arguments: list[Any], heads: tuple[Any, ...]) -> _Sample:
    return _Sample(*([_loose(each, copied=True) for each in values] for values in (arguments, heads)))


def _loose(value: Any, *, copied: bool) -> Any:
    """Free of the graph, but still saying whether it was in one."""
    if not isinstance(value, Tensor):
        return value
    return (value.detach().clone() if copied else value.detach()).requires_grad_(value.requires_grad)


def _all_ones(heads: Any) -> bool:
    return all(bool((head == 1).all()) for head in tensors_in(heads))


def _copy_of_grad(tensor: Tensor | None) -> Tensor | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that a non-leaf has none.
        grad = None if tensor is None else tensor.grad
    return None if grad is None else grad.detach().clone()
