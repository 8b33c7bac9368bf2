"""Following values that have been cut from the graph, to see whether they come back into a loss."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakTensorKeyDictionary

from cycletrain.doctor.graph import Addend, stamp, summands
from cycletrain.doctor.ledger import Ledger
from cycletrain.doctor.places import Place
from cycletrain.doctor.records import Cut
from cycletrain.doctor.tensors import address

# A running sum of losses descends from ever more cuts.
_MOST_REMEMBERED = 64
_DETACHING = ("detach", "data")


class Cuts:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_tensor = WeakTensorKeyDictionary()
        self._by_storage: WeakKeyDictionary[UntypedStorage, Cut] = WeakKeyDictionary()
        """`Variable(x.data)` makes a new tensor by no operation that can be watched."""
        self._read: deque[tuple[Cut, Any]] = deque(maxlen=8)
        """What went to Python or NumPy from graphs that still wait for their backward."""

    def of(self, tensor: Tensor) -> Cut | None:
        if tensor.grad_fn is not None:
            return None
        cut = self._by_tensor.get(tensor)
        if cut is None and tensor.requires_grad and type(tensor) is Tensor and address(tensor):
            return self._by_storage.get(tensor.untyped_storage())
        return cut

    def note_result(self, outputs: Iterable[Tensor], inputs: Sequence[Tensor], name: str, at: Place) -> None:
        """For results without a graph."""
        cut = self._cut(inputs, name, at)
        for output in outputs:
            if cut is None:
                self._by_tensor.pop(output, None)
            else:
                self._by_tensor[output] = cut
                if name in _DETACHING and inputs[0].grad_fn is not None and address(output):
                    self._by_storage[output.untyped_storage()] = cut

    def note_checkpoint(self, outputs: Iterable[Tensor], at: Place) -> None:
        """A reentrant one has returned. Its own line is to blame, and not those that it ran."""
        for output in outputs:
            if (cut := self.of(output)) is not None:
                self._by_tensor[output] = replace(cut, place=at, how="a reentrant checkpoint")

    def note_new_leaf(self, leaf: Tensor, value: Any) -> None:
        """As in `torch.tensor(loss.item(), requires_grad=True)`."""
        if isinstance(value, float) and self._read and (cut := self._returning(value)).kind != "guess":
            self._by_tensor[leaf] = cut

    def note_gradient(self, gradient: Tensor, how: str, at: Place, slope_of: int | None = None) -> int:
        """`slope_of` is the weights that a result of autograd.grad depends on. Returns the time."""
        time, bits = self._ledger.tick(), -1 if slope_of is None else slope_of
        cut = Cut(at, how, "gradient", bits, time, frozenset([time]), slope=slope_of is not None)
        self._by_tensor[gradient] = cut
        return time

    def note_reading(self, tensor: Tensor, value: Any, name: str, at: Place) -> None:
        cut = self._cut([tensor], name, at)
        if cut is not None and not cut.spent:
            self._read.append((cut, value if isinstance(value, float) else None))

    def forget_readings(self) -> None:
        self._read.clear()

    def addends(self, operands: Iterable[Any], *, is_subtraction: bool) -> list[Addend]:
        """Those operands of a sum that may have been cut from the graph."""
        found = []
        for operand in operands:
            cut, value = None, operand
            if isinstance(operand, Tensor) and operand.grad_fn is None:
                cut, scalar = self.of(operand), operand.numel() == 1
                if not scalar and (operand.requires_grad or operand.dim() > 2 or cut is None):
                    continue
                if operand.requires_grad and self._ledger.weight(operand).owners:
                    continue
                if cut is None and not operand.requires_grad and self._read:
                    cut = self._returning(float(operand.real))
                value = operand.detach().clone()
            elif isinstance(operand, float) and self._read:
                cut = self._returning(operand)
            if cut is not None:
                found.append(Addend(cut, value, is_subtraction))
        return found

    def _returning(self, value: float) -> Cut:
        """A number from Python is known to be a cut value only if it is the very one that was read."""
        for cut, read in self._read:
            if read == value and (value * 64) % 1:
                return cut
        return replace(self._read[-1][0], kind="guess", summands=frozenset())

    def _cut(self, inputs: Sequence[Tensor], name: str, at: Place) -> Cut | None:
        cuts = [cut for cut in map(self.of, inputs) if cut is not None]
        bits, spent = 0, False
        nodes = [tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None]
        for node in nodes:
            made = stamp(node, at, self._ledger)
            bits, spent = bits | made.bits, spent or made.spent
        for tensor in inputs:
            if tensor.requires_grad and tensor.grad_fn is None:
                bits |= self._ledger.weight(tensor).bit
        if bits:
            time, sums = self._ledger.tick(), frozenset(each.time for each in summands(nodes))
            cuts.append(Cut(at, _how(name), "detached", bits, time, frozenset([time]), sums, spent))
        if not cuts:
            return None
        return replace(_merged(cuts), slope=False) if name in _DETACHING else _merged(cuts)


def _how(name: str) -> str:
    if name == "data":
        return ".data"
    if name in ("detach", "item", "numpy", "tolist") or torch.is_grad_enabled():
        return f"{name.strip('_')}()"
    return "a forward under no_grad"


def _merged(cuts: list[Cut]) -> Cut:
    if all(cut is cuts[0] for cut in cuts):
        return cuts[0]
    # A gradient that is scaled by a weight or a detached value is still, above all, a gradient.
    first = next((cut for cut in cuts if cut.kind == "gradient"), cuts[0])
    bits = 0
    for cut in cuts:
        bits |= cut.bits
    origins = sorted(frozenset().union(*(cut.origins for cut in cuts)))
    half = _MOST_REMEMBERED // 2
    return replace(
        first,
        bits=bits,
        time=max(cut.time for cut in cuts),
        origins=frozenset(origins[:half] + origins[-half:]),
        summands=frozenset(sorted(frozenset().union(*(cut.summands for cut in cuts)))[-_MOST_REMEMBERED:]),
        spent=all(cut.spent for cut in cuts),
        slope=all(cut.slope for cut in cuts),
    )
