"""Writes an elementwise formula into another kernel, on the tile of one of that kernel's accesses."""

from dataclasses import replace

from gpulab.derive.fusion import tiles
from gpulab.derive.fusion.elementwise import (
    Along,
    ElementAccess,
    ElementFormula,
    ElementIndex,
    ElementNumber,
    ElementOp,
    Step,
)
from gpulab.derive.fusion.places import TilePlace
from gpulab.derive.fusion.stages import StageArgument, StageBuilder
from gpulab.tileir.builder import ArrayParameter
from gpulab.tileir.ir import Op, TileType, Value
from gpulab.tileir.kinds import Kind

_WITHOUT_ZERO = ("f8e8m0fnu",)


def keeps_zero(formula: ElementFormula, step: int) -> bool:
    """Whether the step only casts an array like the output, so that its padding can serve."""
    while isinstance(found := formula.steps[step], ElementOp) and found.op.kind is Kind.CAST:
        if {found.op.type.element, found.op.inputs[0].type.element} & {*_WITHOUT_ZERO}:
            return False
        step = found.operands[0]
    return isinstance(found, ElementAccess) and found.spans(formula.shape)


class Retiler:
    """Writes a formula for the tile at `place`, whose axis `a` runs along the formula's `along[a]`.

    The new accesses take the hints of `anchor`, which were chosen for a tile of this shape.
    """

    def __init__(
        self, b: StageBuilder, formula: ElementFormula, anchor: Op, place: TilePlace, along: Along
    ) -> None:
        self.b, self.formula, self.anchor, self.along = b, formula, anchor, along
        self.place = place.copied(b)
        self._spread: dict[Value, Value] = {}

    def compute(self, padding: float | None = None) -> list[Value]:
        """The tile for each of the formula's writes."""
        values: list[Value] = []
        for step in self.formula.steps:
            self._at(getattr(step, "op", None))
            values.append(self._value(step, values, padding))
        self._at(None)
        return [self._whole(values[step]) for _, step in self.formula.writes]

    def run(self) -> None:
        for (access, _), value in zip(self.formula.writes, self.compute(), strict=True):
            self._at(access.op)
            tile = tiles.permuted(self.b, value, [self.along.index(axis) for axis in access.axes])
            self.b.store(self._array(access), self._index(access), tile)
            self._hint()

    def _at(self, op: Op | None) -> None:
        """Gives new ops this op's source line, from which the printer finds the user's names."""
        self.b.location, self.b.call_site = (op.location, op.call_site) if op else (None, None)

    def _hint(self) -> None:
        if hints := self.anchor.attrs.get("hints"):
            self.b.last.attrs["hints"] = hints

    def _array(self, access: ElementAccess) -> ArrayParameter:
        return self.b.array_for(access.argument, access.op.attrs["view"].element)

    def _index(self, access: ElementAccess) -> list[Value]:
        return [
            self.b.constant(n, "i32") if axis is None else self.place.index[self.along.index(axis)]
            for axis, n in zip(access.axes, access.fixed, strict=True)
        ]

    def _whole(self, value: Value) -> Value:
        if value not in self._spread:
            self._spread[value] = tiles.spread(self.b, value, self.place.tile)
        return self._spread[value]

    def _value(self, step: Step, values: list[Value], padding: float | None) -> Value:
        b, tile = self.b, self.place.tile
        match step:
            case StageArgument():
                return b.given(step)[0]
            case ElementNumber(number, element):
                return b.constant(number, element)
            case ElementAccess():
                return self._load(step, padding)
            case ElementIndex(_, axis, element):
                index = self.place.index[own := self.along.index(axis)]
                if index.type.element != element:
                    index = b.op("exti" if element == "i64" else "trunci", index, element=element)
                return self._whole(tiles.positions(b, index, tile, own))
        op, given = step.op, [values[each] for each in step.operands]
        shape = tile if op.type.shape or any(value.type.shape for value in given) else ()
        inputs = iter(map(self._whole, given) if shape else given)
        operands = {key: tuple(next(inputs) for _ in group) for key, group in op.operands.items()}
        new = replace(op, operands=operands, attrs=dict(op.attrs))
        return b.add(new, [TileType(op.type.element, shape)])[0]

    def _load(self, access: ElementAccess, padding: float | None) -> Value:
        b, tile = self.b, self.place.tile
        own = [None if axis is None else self.along.index(axis) for axis in access.axes]
        shape = tuple(1 if axis is None else tile[axis] for axis in own)
        value = b.load(self._array(access), self._index(access), shape, padding)
        self._hint()
        followed = [axis for axis in own if axis is not None]
        if followed != sorted(followed):
            value = tiles.reshaped(b, value, tuple(tile[axis] for axis in followed))
            value = tiles.permuted(b, value, [followed.index(axis) for axis in sorted(followed)])
        if not followed:
            return tiles.reshaped(b, value, ())
        lengths = tuple(n if axis in followed else 1 for axis, n in enumerate(tile))
        return self._whole(tiles.reshaped(b, value, lengths))
