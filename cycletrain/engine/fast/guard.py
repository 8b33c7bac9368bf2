"""The guard of a fast step: every Python value that its graph has frozen, compared before each use."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, count, repeat
from typing import Any, NamedTuple

from cycletrain.engine.fast.slots import MISSING, Slot, is_same

STEP_NUMBER = "the step's number"


class Condition(NamedTuple):
    """Something that a step made of its own number, such as `step < 1000`, and what it came to."""

    of_step: Callable[[int], object]
    outcome: object

    def at(self, step: int) -> object:
        try:
            return self.of_step(step)
        except ArithmeticError:
            return None


class Guard:
    """Holds while the slots have the values that they have now, and the conditions their outcomes.

    A step has thousands of slots, so they are read and compared in loops that run in C.
    """

    def __init__(self, slots: Sequence[Slot], conditions: Sequence[Condition] = ()) -> None:
        self._slots, self._conditions = slots, conditions
        # Most are a dict's entries. They are read from two flat lists, which spares the processor's cache.
        entries = [slot for slot in slots if slot.mapping is not None]
        self._mappings, self._keys = [slot.mapping for slot in entries], [slot.key for slot in entries]
        others = [slot for slot in slots if slot.mapping is None and not slot.by_value]
        self._objects, self._read_others = entries + others, [slot.read for slot in others]
        self._frozen_objects = list(self._read_objects())
        self._measures = [slot for slot in slots if slot.by_value]
        self._read_measures = [slot.read for slot in self._measures]
        self._frozen_measures = list(map(operator.call, self._read_measures))

    def change(self, step: int) -> str | None:
        """The name of a value that is no longer the frozen one, or None if the graph is still right."""
        if not self.admits(step):
            return STEP_NUMBER
        frozen = self._frozen_objects
        for index in compress(count(), map(operator.is_not, frozen, self._read_objects())):
            if not is_same(frozen[index], self._objects[index].read()):
                return self._objects[index].name
        measures = map(operator.call, self._read_measures)
        changed = next(compress(self._measures, map(operator.ne, self._frozen_measures, measures)), None)
        return changed and changed.name

    def _read_objects(self) -> Iterator[object]:
        entries = map(dict.get, self._mappings, self._keys, repeat(MISSING))
        return chain(entries, map(operator.call, self._read_others))

    def admits(self, step: int) -> bool:
        """Whether that step makes the same of its number as the frozen one did."""
        return all(condition.at(step) == condition.outcome for condition in self._conditions)

    def renewed(self, step: int) -> "Guard":
        """A guard of the same slots at their present values, which tells when those have stopped changing."""
        conditions = []
        for condition in self._conditions:
            conditions.append(condition._replace(outcome=condition.at(step)))
            if conditions[-1].outcome != condition.outcome:
                break  # The step takes another branch here, so the later conditions may not arise.
        return Guard(self._slots, conditions)


class StepNumber:
    """Stands in for `global_step` while a step is watched, and notes each `Condition` that it is put to.

    Arithmetic gives another StepNumber, and anything else is a condition. So `step % 4 == 0` freezes only
    its answer, and `loss * step` freezes the number.
    """

    def __init__(self, step: int, noted: list[Condition], of_step: Callable[[int], Any] = int) -> None:
        self._step, self._noted, self._of_step = step, noted, of_step
        self._value = of_step(step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(step, int)`."""
        return type(self._value)

    def _frozen(self, convert: Callable[[Any], Any] = lambda value: value) -> Any:
        self._noted.append(Condition(lambda step: convert(self._of_step(step)), convert(self._value)))
        return convert(self._value)

    def _combined(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        if type(other) not in (StepNumber, bool, int, float):
            return operation(self._frozen(), other)
        theirs = other._of_step if type(other) is StepNumber else lambda _: other
        return StepNumber(self._step, self._noted, lambda step: operation(self._of_step(step), theirs(step)))


def _teach_arithmetic() -> None:
    def define(name: str, operation: Callable[[Any, Any], Any]) -> None:
        setattr(StepNumber, f"__{name}__", lambda self, other: self._combined(operation, other))
        setattr(StepNumber, f"__r{name}__", lambda self, other: self._combined(_swapped(operation), other))

    def define_conversion(name: str, convert: Callable[..., Any]) -> None:
        def method(self: StepNumber, *options: Any) -> Any:
            return self._frozen(lambda value: convert(value, *options))

        setattr(StepNumber, f"__{name}__", method)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
        define(name, getattr(operator, f"__{name}__"))
    for name in ("lt", "le", "eq", "ne", "ge", "gt"):
        define(name, getattr(operator, name))
    for convert in (bool, int, float, hash, repr, format, round, abs, operator.neg, operator.index):
        define_conversion(convert.__name__, convert)
    for convert in (math.floor, math.ceil):
        define_conversion(convert.__name__, convert)


def _swapped(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda first, second: operation(second, first)


_teach_arithmetic()
