"""Which tiles of its array an access touches, in one launch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpulab.derive.fusion.extents import Extent
from gpulab.derive.fusion.stages import LaunchStage
from gpulab.derive.ownership import Coverage, Ownership, Runs, Unlisted, coverages_of, ownership_of
from gpulab.tileir.ir import INTEGER_BITS, Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import Rewriter
from gpulab.tileir.touches import Form, Touch, integer_forms, touches


@dataclass(frozen=True)
class TilePlace:
    """One of the tiles that an array is cut into. Both tuples are in the order of its axes."""

    extent: Extent
    index: tuple[Value, ...]
    tile: tuple[int, ...]

    def copied(self, b: Rewriter) -> "TilePlace":
        """With the values of the program that is being built."""
        return TilePlace(self.extent, tuple(b.new[value] for value in self.index), self.tile)


class TileStarts(NamedTuple):
    """For each axis, where each of an op's tiles starts. Unless `exact`, some may be skipped."""

    starts: list[np.ndarray]
    lengths: list[int]
    exact: bool


class Survey:
    """What is known of one stage's accesses."""

    def __init__(self, stage: LaunchStage) -> None:
        self.stage = stage
        self._ownership: dict[tuple[Op, ...], Ownership] = {}

    @cached_property
    def touches(self) -> dict[Op, object]:
        return dict(touches(self.stage.program))

    @cached_property
    def forms(self) -> Mapping[Value, Form | None]:
        return integer_forms(self.stage.program)

    @cached_property
    def _labels(self) -> dict[Value, Hashable]:
        stage, grid = self.stage, self.stage.grid
        given = zip(stage.program.body.parameters, stage.numbers.parameters, strict=True)
        labels: dict[Value, Hashable] = {v: int(n) for v, n in given if _is_integer(v)}
        recipes: dict[Hashable, Value] = {}
        for op in stage.program.body.walk():
            if op.kind is Kind.GRID:
                for axis, value in enumerate(op.results):
                    atom = (form := self.forms[value]) and form.atom
                    assert atom
                    alone = 0 if grid[axis] == 1 else ("block", axis)
                    labels[value] = alone if atom.name == "block" else grid[axis]
            elif op.kind is Kind.CONSTANT and _is_integer(op.results[0]) and not op.type.shape:
                labels[op.results[0]] = int.from_bytes(op.attrs["value"], "little", signed=True)
            elif op.kind in Kind.ELEMENTWISE and _is_integer(op.results[0]):
                operands = tuple((labels.get(value, value), value.type) for value in op.inputs)
                recipe = op.info.opcode, op.type, repr(op.attrs), operands
                labels[op.results[0]] = recipes.setdefault(recipe, op.results[0])
        return labels

    def label(self, value: Value) -> Hashable:
        """A key that two integers share only if they are equal wherever both are in scope.

        An integer whose value is known for this launch has that value as its label.
        """
        return self._labels.get(value, value)

    def key(self, place: TilePlace) -> tuple:
        return place.extent, tuple(map(self.label, place.index)), place.tile

    def place(self, op: Op) -> TilePlace | None:
        """None unless the op loads or stores one tile of a whole array."""
        view, extent = op.attrs.get("view"), self.stage.targets[op]
        if not view or op.kind is Kind.UPDATE or op.operand("pointer") not in self.stage.owners:
            return None
        shape, strides = (tuple(map(self.label, op.operands[x])) for x in ("shape", "strides"))
        if view.sparse_axis is not None or view.steps != view.tile:
            return None
        steps = zip(extent.shape, strides, extent.strides, strict=False)
        if shape != extent.shape or any(n > 1 and given != own for n, given, own in steps):
            return None
        order = [view.order.index(axis) for axis in range(len(shape))]
        index = op.operands["index"]
        return TilePlace(extent, tuple(index[i] for i in order), tuple(view.tile[i] for i in order))

    @cached_property
    def _coverages(self) -> dict[Op, Coverage | None]:
        return coverages_of(self.stage.program, self.touches)

    def ownership(self, ops: Sequence[Op]) -> Ownership:
        """Of the one array that these ops touch."""
        if (key := tuple(ops)) not in self._ownership:
            array = self.stage.arrays[self.stage.targets[ops[0]]].value
            coverages = [self._coverages[op] for op in ops]
            self._ownership[key] = ownership_of(array, coverages, self.stage.numbers)
        return self._ownership[key]

    def covers(self, op: Op) -> bool:
        """Whether the launch touches each element of the array through this op, exactly once."""
        return self.ownership([op]).covers

    def starts(self, op: Op) -> TileStarts | None:
        touch = self.touches[op]
        if not (self.place(op) and isinstance(touch, Touch) and (box := touch.box())):
            return None
        try:
            runs = Runs(self.stage.numbers, touch.counters, touch.when)
            for axis in touch.axes:
                runs.require(axis.position)
            starts = [runs.of(Form(start.terms)) for start, _ in box]
        except Unlisted:
            return None
        return TileStarts(starts, [length for _, length in box], touch.exact and runs.exact)

    def overhangs(self, op: Op) -> list[tuple[bool, bool]]:
        """For each axis, whether a tile may reach before the array's start, and past its end."""
        shape = self.stage.targets[op].shape
        if (found := self.starts(op)) is None:
            return [(True, True)] * len(shape)
        axes = zip(found.starts, found.lengths, shape, strict=True)
        return [(bool((at < 0).any()), bool((at + n > size).any())) for at, n, size in axes]

    def strays(self, op: Op) -> bool:
        """Whether one of its tiles may lie wholly outside the array."""
        found, shape = self.starts(op), self.stage.targets[op].shape
        pairs = zip(found.starts, shape, strict=True) if found else ()
        return not found or any(((at < 0) | (at >= size)).any() for at, size in pairs)


def _is_integer(value: Value) -> bool:
    return value.type.element in INTEGER_BITS
