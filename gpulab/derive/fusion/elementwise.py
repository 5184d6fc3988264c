"""Finds the formula of an elementwise kernel: what it does for one element, whatever its tiles."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpulab.derive.fusion.extents import Extent
from gpulab.derive.fusion.places import Survey
from gpulab.derive.fusion.stages import StageArgument
from gpulab.derive.ownership import Runs, Unlisted
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import literals
from gpulab.tileir.touches import Form
from gpulab.tileir.touches.forms import lane

# For each axis of a tile, the axis of the output that it runs along. None if its length is 1.
Along = tuple[int | None, ...]


class ElementAccess(NamedTuple):
    """Each axis of the array follows one of the output's, or else stays at its `fixed` index."""

    op: Op
    argument: StageArgument
    axes: Along
    fixed: tuple[int, ...]

    @property
    def extent(self) -> Extent:
        return self.argument.extent

    def spans(self, shape: tuple[int, ...]) -> bool:
        """Whether the array has exactly one element for each of the output's."""
        lengths = tuple(None if axis is None else shape[axis] for axis in self.axes)
        return len(self.axes) == len(shape) and lengths == self.extent.shape


class ElementIndex(NamedTuple):
    """The element's own index along an axis."""

    op: Op
    axis: int
    element: str


class ElementOp(NamedTuple):
    """An elementwise op or a constant. Its operands are earlier steps."""

    op: Op
    operands: tuple[int, ...]


class ElementNumber(NamedTuple):
    """An array's length."""

    number: int
    element: str


Step = ElementAccess | ElementIndex | ElementOp | ElementNumber | StageArgument


@dataclass(frozen=True)
class ElementFormula:
    """For each element of `shape`: the `steps`, and then each write of one of them."""

    shape: tuple[int, ...]
    steps: Sequence[Step]
    writes: Sequence[tuple[ElementAccess, int]]

    @property
    def reads(self) -> list[ElementAccess]:
        return [step for step in self.steps if isinstance(step, ElementAccess)]

    @property
    def accesses(self) -> list[ElementAccess]:
        return [*self.reads, *(access for access, _ in self.writes)]

    @property
    def read(self) -> set[Extent]:
        return {access.extent for access in self.reads}

    @property
    def written(self) -> set[Extent]:
        return {access.extent for access, _ in self.writes}

    @property
    def arguments(self) -> list[StageArgument]:
        scalars = [step for step in self.steps if isinstance(step, StageArgument)]
        return [each.argument for each in self.accesses] + scalars


class _NotElementwise(Exception):
    pass


def formula_of(survey: Survey) -> ElementFormula | None:
    """None unless each output's element comes from the inputs' at that place, and all are written."""
    try:
        return _FormulaFinder(survey).formula()
    except (_NotElementwise, Unlisted):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _NotElementwise


class _FormulaFinder:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.stage, body = survey, survey.stage, survey.stage.program.body
        self.stores = body.find(Kind.STORE)
        _require(self.stores and not body.find(Kind.CONTROL | Kind.UPDATE))
        place = survey.place(self.stores[0])
        if place is None or not place.tile or not survey.covers(self.stores[0]):
            raise _NotElementwise
        self.runs = Runs(self.stage.numbers, ())
        self.shape, self.tile = place.extent.shape, place.tile
        self.index = [self._in_each_block(survey.forms.get(value)) for value in place.index]

    def _in_each_block(self, form: Form | None) -> np.ndarray:
        if form is None:
            raise _NotElementwise
        return self.runs.of(form)

    def formula(self) -> ElementFormula:
        """Walks back from the stores, and notes how each tile's axes run along the output's.

        A tile that is used in two orientations gives a step for each.
        """
        ops, writes = self.stage.program.body.ops, []
        wanted: dict[Value, dict[Along, None]] = defaultdict(dict)
        for op in self.stores:
            access = self._access(op, None)
            _require(access.spans(self.shape))
            view = op.attrs["view"]
            axes = zip(view.order, view.tile, strict=True)
            along = tuple(access.axes[axis] if length > 1 else None for axis, length in axes)
            writes.append((access, (op.operand("value"), along)))
            wanted[op.operand("value")][along] = None

        found: list[tuple[tuple[Value, Along], Step | Op, list[tuple[Value, Along]]]] = []
        for op in reversed(ops):
            for value in op.results:
                for along in wanted.pop(value, ()):
                    step, operands = self._step(op, value, along)
                    found.append(((value, along), step, operands))
                    for operand, its in operands:
                        wanted[operand][its] = None
        found += [((value, ()), self._parameter(value), []) for value in wanted]

        steps: list[Step] = []
        numbers: dict[tuple[Value, Along], int] = {}
        for key, step, operands in reversed(found):
            given = tuple(numbers[each] for each in operands)
            if isinstance(step, Op) and step.kind is Kind.SHAPE:
                numbers[key] = given[0]
            else:
                numbers[key] = len(steps)
                steps.append(ElementOp(step, given) if isinstance(step, Op) else step)
        formula = ElementFormula(self.shape, steps, [(to, numbers[key]) for to, key in writes])
        _require(len(formula.written) == len(writes))
        for write, _ in writes:
            for read in formula.reads:
                if read.extent == write.extent:
                    _require(read.axes == write.axes and ops.index(read.op) < ops.index(write.op))
        return formula

    def _parameter(self, value: Value) -> Step:
        argument = self.stage.owners[value]
        if not argument.is_array:
            return argument
        slot = self.stage.parameters[argument].index(value)
        _require(0 < slot <= len(argument.extent.shape))
        return ElementNumber(argument.numbers[slot], value.type.element)

    def _step(self, op: Op, value: Value, along: Along) -> tuple[Step | Op, list]:
        """The step that gives this value, and the operands that it needs, each with its `Along`."""
        if (axis := self._own_index(value, along)) is not None:
            return ElementIndex(op, axis, value.type.element), []
        if op.kind is Kind.LOAD:
            return self._access(op, along), []
        if op.kind is Kind.CONSTANT:
            _require(len(literals.elements(op.attrs["value"], op.type)) == 1)
            return op, []
        if op.kind in Kind.ELEMENTWISE:
            return op, [(operand, along) for operand in op.inputs]
        _require(op.kind is Kind.SHAPE and len(op.inputs) == 1)
        old = op.inputs[0].type.shape
        if order := op.attrs.get("permutation"):
            before = tuple(along[order.index(axis)] for axis in range(len(old)))
        elif op.inputs[0].type.size < op.type.size:  # a broadcast
            before = tuple(axis if n > 1 else None for axis, n in zip(along, old, strict=True))
        else:
            _require([n for n in old if n > 1] == [n for n in op.type.shape if n > 1])
            long = (axis for axis in along if axis is not None)
            before = tuple(next(long) if n > 1 else None for n in old)
        return op, [(op.inputs[0], before)]

    def _own_index(self, value: Value, along: Along) -> int | None:
        """The axis, if the value is such as `bid * T + arange(T)`."""
        form = self.survey.forms.get(value)
        if form is None or value.type.element not in ("i32", "i64"):
            return None
        if not any(atom.name in ("block", "lane") for atom in form.atoms()):
            return None
        for axis, length in enumerate(self.tile):
            if length == 1 or axis in along:
                start = form - lane(along.index(axis), length) if length > 1 else form
                if not any(atom.name == "lane" for atom in start.atoms()) and np.array_equal(
                    self._in_each_block(start), self.index[axis] * length
                ):
                    return axis
        return None

    def _access(self, op: Op, along: Along | None) -> ElementAccess:
        """For a store, `along` is None: its indices alone say how its axes run."""
        if (place := self.survey.place(op)) is None:
            raise _NotElementwise
        axes: list[int | None] = []
        fixed, order, shape = [], op.attrs["view"].order, place.extent.shape
        for own, (value, length) in enumerate(zip(place.index, place.tile, strict=True)):
            index = self._in_each_block(self.survey.forms.get(value))
            steady = bool((index == index[0]).all())
            if along is not None and (given := along[order.index(own)]) is not None:
                choices = [given]
            elif along is not None and steady:  # it stays, unless the array is like the output
                choices = [own] * (shape == self.shape)
            else:
                choices = sorted(range(len(self.shape)), key=lambda axis: axis != own)
            free = (axis for axis in choices if axis not in axes)
            axis = next((k for k in free if self._follows(k, index, length, shape[own])), None)
            _require(axis is not None or (length == 1 and steady and 0 <= index[0] < shape[own]))
            axes.append(axis)
            fixed.append(int(index[0]) if axis is None else 0)
        return ElementAccess(op, self.stage.arrays[place.extent], tuple(axes), tuple(fixed))

    def _follows(self, axis: int, index: np.ndarray, length: int, size: int) -> bool:
        """Whether an axis of an array is tiled and indexed as this `axis` of the output is.

        The array must also be long enough that no padding reaches the output.
        """
        alike = length == self.tile[axis] and np.array_equal(index, self.index[axis])
        return alike and size >= self.shape[axis]
