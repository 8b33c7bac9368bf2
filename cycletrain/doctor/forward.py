"""Seeing each tensor operation of the script: where nodes are made, and what is changed in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cycletrain.doctor import internals
from cycletrain.doctor.checks.stillness import HALVES
from cycletrain.doctor.graph import Addend, stamp, stamp_of
from cycletrain.doctor.places import Place, here
from cycletrain.doctor.records import Cut, Operation, Weight
from cycletrain.doctor.tensors import norm, tensors_in
from cycletrain.doctor.watcher import Watcher

_PROPERTIES = {"data", "grad", "T", "mT", "real", "imag"}
_IGNORED = {
    *("backward", "dim", "size", "numel", "stride", "data_ptr", "is_floating_point", "is_complex", "len"),
    *("format", "repr", "hash", "bool", "requires_grad", "retain_grad", "register_hook", "deepcopy"),
    *("set_grad_enabled", "is_contiguous", "reduce_ex", "share_memory"),
}
_SHOWINGS = {"__format__", "__repr__"}
_CLIPPING = {"clamp", "clip", "clamp_min", "clamp_max", "foreach_clamp_min", "foreach_clamp_max"}
_AVERAGING = {"add", "iadd", "sub", "isub", "lerp", "foreach_add", "foreach_sub", "foreach_lerp"}
_READINGS = {"item", "float", "numpy", "tolist", "array"}
_SUBTRACTIONS = {"sub", "rsub", "isub", "subtract"}
_SUMS = {"add", "radd", "iadd", "stack", "cat", "concat", "hstack", "setitem", *_SUBTRACTIONS}
_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__setitem__"}
_CLEARING = {"zero", "fill", "foreach_zero"}
# After these, a `.grad` is no longer the sum of what backwards added.
_OVERWRITES = {*_CLEARING, "copy", "setitem", "sub", "isub", "data", "foreach_copy", "foreach_sub"}
# These take only the shape, type or device of their other tensors.
_OF_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_RISKY = {
    *("pow", "rpow", "ipow", "sqrt", "rsqrt", "log", "log2", "log10", "log1p", "exp", "expm1", "div"),
    *("truediv", "rdiv", "rtruediv", "itruediv", "reciprocal", "acos", "asin", "atanh", "acosh", "logit"),
    *("std", "var", "mean", "softmax", "log_softmax", "cross_entropy", "kl_div", "xlogy", "logdet"),
}


@dataclass
class _Before:
    """What an operation in place would destroy."""

    in_place: bool
    inputs: list[Tensor]
    cuts: list[Cut]
    addends: list[Addend]
    weights: dict[Weight, Tensor]
    halves: list[tuple[Tensor, Tensor]]
    """Half-precision tensors that are moved towards weights, each with its old value."""


class ForwardMode(TorchFunctionMode):
    """While it handles a call, PyTorch takes it off the stack, so its own operations go unseen."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher, self._ledger, self._cuts = watcher, watcher.ledger, watcher.cuts

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        assigns = name == "__set__"
        if assigns or name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if name not in _PROPERTIES:
                return func(*args, **kwargs)
        elif name == "grad" or name.strip("_") in _IGNORED:
            if name in _SHOWINGS and self._watcher.active:
                self._watcher.safely(self._watcher.unused.read, args[0])
            return func(*args, **kwargs)
        if not self._watcher.sees_operations():
            return func(*args, **kwargs)

        in_place = assigns or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        # `__float__` reads a value out, and `float` only converts.
        word = "to" if name == "float" else name.strip("_")
        before = self._watcher.safely(self._before, word, in_place, args, kwargs)
        result = func(*args, **kwargs)
        if before is not None:
            outputs = args[:1] if word == "setitem" else result
            self._watcher.safely(self._after, word, before, args, kwargs, outputs)
        return result

    def _before(self, word: str, in_place: bool, args: Any, kwargs: Any) -> _Before | None:
        inputs = tensors_in(args) + tensors_in(kwargs)
        weights: dict[Weight, Tensor] = {}
        if word == "grad" and in_place:
            weight = self._ledger.known(args[0])
            self._note_use_of_gradients([cut for cut in map(self._cuts.of, inputs[1:]) if cut])
            if weight is not None and args[0].is_leaf and args[0].grad is not args[1]:
                self._note_edit(
                    weight, overwrites=not self._is_made_from_grad(args[1], weight), clears=args[1] is None
                )
            return None
        halves: list[tuple[Tensor, Tensor]] = []
        if in_place and args and not (word == "data" and args[0].is_set_to(args[1])):
            targets = tensors_in(args[0])
            weights = self._before_writing(word, targets, args[-1])
            halves = self._before_updating(word, targets, inputs[len(targets) :], weights)
        if word.endswith("_like") or word in ("zero", "fill"):
            inputs = []
        elif word.startswith("new") or word == "copy":
            inputs = inputs[1:]
        elif word in _OF_FIRST_ONLY:
            inputs = inputs[:1]
        addends = []
        if word in _SUMS and torch.is_grad_enabled() and any(each.grad_fn is not None for each in inputs):
            operands = args[0] if args and isinstance(args[0], list | tuple) else args
            operands = operands[::2] if word == "setitem" else operands
            addends = self._cuts.addends(operands, is_subtraction=word in _SUBTRACTIONS)
        cuts = [cut for cut in map(self._cuts.of, inputs) if cut]
        if cuts and not in_place and word not in ("data", "detach"):
            self._note_use_of_gradients(cuts)
        return _Before(in_place, inputs, cuts, addends, weights, halves)

    def _note_use_of_gradients(self, cuts: list[Cut]) -> None:
        for cut in () if self._watcher.clipping else cuts:
            if cut.kind == "gradient" and not cut.slope:
                self._watcher.discards.gradient_used(cut.time)

    def _before_updating(
        self, word: str, targets: list[Tensor], values: list[Tensor], weights: dict[Weight, Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        cuts = [cut for cut in map(self._cuts.of, values) if cut]
        if any(cut.kind == "gradient" for cut in cuts):
            self._note_use_of_gradients(cuts)
            for weight in weights:
                self._watcher.by_hand.writing(weight)
        elif word in _AVERAGING and (cuts or any(each.requires_grad and each.is_leaf for each in values)):
            halves = (
                each for each in targets if each.dtype in HALVES and each.grad_fn is None and each.dim()
            )
            return [(each, each.detach().clone()) for each in halves]
        return []

    def _before_writing(self, word: str, targets: list[Tensor], value: Any) -> dict[Weight, Tensor]:
        weights = {}
        for target in targets:
            if target.grad_fn is not None:
                continue
            if (weight := self._ledger.weight_with_grad(target)) is not None:
                reworked = word in ("data", "copy") and self._is_made_from_grad(value, weight)
                if word in _CLIPPING and not self._watcher.clipping:
                    self._watcher.clips.clipped([weight])
                self._note_edit(
                    weight, overwrites=word in _OVERWRITES and not reworked, clears=word in _CLEARING
                )
            elif (weight := self._ledger.weight_in(target)) and (leaf := weight.tensor()) is not None:
                weights[weight] = leaf.detach().clone()
        return weights

    def _note_edit(self, weight: Weight, *, overwrites: bool, clears: bool) -> None:
        weight.edited_at = weight.edited_at or here()
        if overwrites:
            for backward in (feed.backward for feed in weight.feeds):
                backward.used_by_hand |= not clears
                backward.cleared_at = backward.cleared_at or here()
            weight.feeds.clear()
        elif weight.feeds and weight.feeds[-1].used_by:
            for feed in weight.feeds:
                feed.decayed = True

    def _is_made_from_grad(self, value: Any, weight: Weight) -> bool:
        """From the `.grad` as it is now, and from no copy that was taken before the last backward."""
        cut = self._cuts.of(value) if isinstance(value, Tensor) else None
        if cut is None or not weight.feeds:
            return False
        latest = weight.feeds[-1].backward.time
        return cut.kind == "gradient" and not cut.slope and min(cut.origins) > latest < weight.grad_read

    def _after(self, word: str, before: _Before, args: Any, kwargs: Any, result: Any) -> None:
        place = here()
        if before.weights:
            self._watcher.changed_by_hand(self._ledger.note_changes(before.weights, place))
        for target, old in before.halves:
            self._watcher.stillness.written(place, old, target)
        if word in _READINGS and before.inputs:
            self._watcher.unused.read(before.inputs[0])
            self._cuts.note_reading(before.inputs[0], result, word, place)
            return
        if before.in_place and isinstance(result, Tensor) and _is_view_without_grad(result):
            return
        dead = []
        for output in tensors_in(result):
            node = output.grad_fn
            if node is None:
                if word == "grad":
                    self._note_grad_read(args[0], output, place)
                elif word == "tensor" and output.requires_grad and args and not before.inputs:
                    self._cuts.note_new_leaf(output, args[0])
                elif not (output.requires_grad and any(output is each for each in before.inputs)):
                    dead.append(output)
            elif stamp_of(node) is None:
                made = stamp(node, place, self._ledger)
                made.cuts, made.addends, made.scalar = before.cuts, before.addends, output.numel() == 1
                if word in _RISKY:
                    made.output = norm(output)
        if dead:
            self._cuts.note_result(dead, before.inputs, word, place)
        if isinstance(result, Tensor) and word != "grad":
            self._watcher.operation(Operation(word, args, kwargs, before.inputs, before.cuts, result, place))

    def _note_grad_read(self, tensor: Tensor, grad: Tensor, place: Place) -> None:
        time = self._cuts.note_gradient(grad, "a backward without create_graph=True", place)
        weight = self._ledger.known(tensor)
        if weight is not None:
            weight.grad_read = time
        self._watcher.discards.gradient_read(weight, time)
        if weight is not None and weight.reached > 1 and all(each.by_hand for each in self._ledger.owners):
            self._ledger.weight(tensor, lasting=True)


def _is_view_without_grad(tensor: Tensor) -> bool:
    """Once it has been written to, as by `nn.init.orthogonal_`, asking for its `grad_fn` raises."""
    return not torch.is_grad_enabled() and tensor.requires_grad and internals.base(tensor) is not tensor
