"""A backward pass as a list of things to make and to launch, which holds none of a step's values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpulab.runtime.kernel import Launcher

Launch = tuple[Launcher, list[Any]]


@dataclass(slots=True, eq=False)
class ValueSlot:
    """It stands for a value that is given or made at each step."""

    index: int


class PassSchedule:
    """It is written once, and `filled` at each step with `count` given values.

    An operand is a slot, a list of slots, or a constant.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._rest: list[Any] = []  # the constants, and room for what is made
        self._steps: list[tuple[int, Callable[..., Any], list[int]]] = []
        self._launches: list[tuple[Launcher, list[int]]] = []
        self._results: list[int] = []

    def made(self, function: Callable[..., Any], *operands: Any) -> ValueSlot:
        indices = list(map(self._index, operands))
        self._steps.append((index := self._index(None), function, indices))
        return ValueSlot(index)

    def launch(self, launcher: Launcher, *operands: Any) -> None:
        self._launches.append((launcher, list(map(self._index, operands))))

    def give(self, result: Any) -> None:
        self._results.append(self._index(result))

    def _index(self, operand: Any) -> int:
        if isinstance(operand, list):
            operand = self.made(lambda *items: list(items), *operand)
        if isinstance(operand, ValueSlot):
            return operand.index
        self._rest.append(operand)
        return self._count + len(self._rest) - 1

    def filled(self, given: Sequence[Any]) -> tuple[list[Launch], list[Any]]:
        """Makes one step's arrays. It returns the launches, and the results that they will fill."""
        values = [*given, *self._rest]
        value = values.__getitem__
        for index, function, operands in self._steps:
            values[index] = function(*map(value, operands))
        launches = [(launcher, [*map(value, operands)]) for launcher, operands in self._launches]
        return launches, [*map(value, self._results)]
