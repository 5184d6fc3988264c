"""Lays a launch's arguments out as the program's parameters."""

from collections.abc import Sequence

import numpy as np

from gpulab.backends.cpu.dtypes import dtype_of
from gpulab.runtime.arrays import Argument, Array, overlapping_groups
from gpulab.runtime.describing import describe
from gpulab.runtime.tile_call import TileCall, arrays_touched
from gpulab.tileir import Kind, Op, Program
from gpulab.tileir.counts import DataDependence
from gpulab.tileir.effects import accesses, read_and_written

# A pointer holds its buffer's number above this many bits, and an offset in elements below.
_OFFSET_BITS = 48


class Parameters:
    """`targets` has the arrays that each memory op may touch. A list's table is one of `tables`."""

    def __init__(self, program: Program, arguments: Sequence[Argument]) -> None:
        self.program = program
        self.buffers: list[Array] = []
        self.origin: dict[Array, int] = {}
        self._numbers: list[int | float] = []
        tables: list[Array] = []
        for argument in arguments:
            if isinstance(argument, Array):
                self._numbers += self._words(argument)
            elif isinstance(argument, int | float):
                self._numbers.append(argument)
            else:
                table = describe("", np.array([self._words(item) for item in argument], np.int64))
                tables.append(table)
                self._numbers += [self._words(table)[0], len(argument)]
        self.tables, self.targets = set(tables), arrays_touched(program, arguments, tables)
        self.read, self.written = read_and_written(program, self.targets)
        self.writers = [op for op, access in accesses(program).items() if access.writes]
        # The groups of overlapping arrays that the kernel changes.
        groups = overlapping_groups(self.buffers)
        self.changing_groups = [group for group in groups if not self.written.isdisjoint(group)]
        self.changing = {buffer for group in self.changing_groups for buffer in group}

    @classmethod
    def of(cls, call: TileCall) -> "Parameters":
        return cls(call.program(), call.binding.arguments)

    def _words(self, buffer: Array) -> list[int]:
        self.origin[buffer] = (2 * len(self.buffers) + 1) << (_OFFSET_BITS - 1)
        self.buffers.append(buffer)
        return [self.origin[buffer], *buffer.shape, *buffer.strides]

    def values(self) -> list[np.ndarray]:
        pairs = zip(self._numbers, self.program.body.parameters, strict=True)
        return [np.full((1, 1, 1), n, dtype_of(value.type.element)) for n, value in pairs]

    def target(self, op: Op, pointers: np.ndarray, mask: np.ndarray | None) -> Array:
        """The array that the op touches. All the blocks of a batch point into the same one."""
        targets = self.targets[op]
        if len(targets) > 1:
            if mask is not None and mask.any():
                pointers, mask = np.broadcast_arrays(pointers, mask)
                pointers = pointers[mask]
            number = int(pointers.flat[0]) >> _OFFSET_BITS
            if 0 <= number < len(self.buffers) and self.buffers[number] in targets:
                return self.buffers[number]
        return targets[0]

    def steered(self) -> set[Array]:
        """The arrays in which the data decides which elements are written."""
        dependence = DataDependence(self.program, self.is_lookup)
        return {b for op in self.writers if dependence.steers(op) for b in self.targets[op]}

    def unordered(self) -> set[Array]:
        """The arrays whose contents may depend on the order in which atomics are made."""
        known, found = accesses(self.program), set[Array]()
        # Under a lock, even a plain load sees what earlier holders have left.
        locks = any(
            access.acquires and access.op.attrs.get("mode") != "add" for access in known.values()
        )
        while True:
            varies = {
                op
                for op, access in known.items()
                if ((access.atomic or locks) and not self.written.isdisjoint(self.targets[op]))
                or not found.isdisjoint(self.targets[op])
            }
            dependence = DataDependence(self.program, (set(known) - varies).__contains__)
            more = {
                buffer
                for op in self.writers
                if dependence.steers(op)
                or not dependence.values.isdisjoint(op.inputs)
                or (op.attrs.get("mode", "xchg") == "xchg" and op.kind is Kind.UPDATE)
                for buffer in self.targets[op]
            }
            if more <= found:
                return found
            found |= more

    def is_lookup(self, op: Op) -> bool:
        """Whether the op reads a list's table."""
        return self.targets[op][0] in self.tables
