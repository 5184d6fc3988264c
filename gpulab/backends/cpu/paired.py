"""A run in which each value carries a second one that says something about it."""

from collections.abc import Iterable

from gpulab.backends.cpu.plain import Plain
from gpulab.tileir import Kind, Op, Program, Value
from gpulab.tileir.counts import flops

WORK_OF_A_STEP = 2048  # the interpreter's own cost, in elements


def work_of(op: Op) -> int:
    """What a pure op costs one block, in elements."""
    return flops(op) // 64 if op.kind is Kind.MATMUL else op.type.size


class Paired(Plain):
    """A value's mark moves with it through branches, loops and folds. It may be None."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._marks = len(self.values)
        self.values += [None] * self._marks

    def mark(self, value: Value) -> int:
        return self.slot(value) + self._marks

    def slots(self, values: Iterable[Value]) -> list[int]:
        return [slot for value in values for slot in (self.slot(value), self.mark(value))]

    def keeps(self, op: Op) -> bool:
        return op.kind is not Kind.PRINT
