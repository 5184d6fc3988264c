"""What each tile holds in the lanes that lie past an array's edge, found with no data.

An index counts as infinite there. So `column < n` is false, and hides the edge, while `column != row`
is true, and hides nothing.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpulab.tileir.dataflow import Dataflow, carried, exits_of
from gpulab.tileir.ir import FLOAT_BITS, Op, Value
from gpulab.tileir.kinds import MAX, MIN, PRODUCT, SUM, Fold, Kind
from gpulab.tileir.printer import literals

UNKNOWN = math.nan
_KEEPS = Kind.MOVE | Kind.CAST
_HUGE = 1e4  # a mask that fills with this much or more, as with -1e9, means an infinity


class Edge(NamedTuple):
    """`number` is in every lane past the edge, or is NaN if that isn't known.

    It is `masked` if an index has decided it. The tile is a `magnitude` if none of its
    lanes is negative.
    """

    number: float
    masked: bool = False
    magnitude: bool = False


# By the tile's axis along which the edge lies. None stands for any axis.
Table = dict[Value, dict[int | None, Edge]]


class Edges:
    """Follows the edges through one program."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        controls = [op for op in flow.ops if op.kind in Kind.CONTROL]
        self._owners = {exit: op for op in controls for exit in exits_of(op)}
        loops = [op for op in controls if op.kind in Kind.LOOP]
        self._accumulators = {v for loop in loops for v in carried(loop) if v.type.size > 1}
        self._plain: Table = {}  # what is known with no padding: constants, indices and masks
        for op in flow.ops:
            self._plain |= _source(op)
        self._follow(self._plain)

    def after(self, load: Op, axis: int | None, padding: float) -> Table:
        """The values that the load's padding along that axis of its tile reaches."""
        table: Table = {load.results[0]: {axis: Edge(padding)}}
        self._follow(table)
        return table

    def _follow(self, table: Table) -> None:
        for op in self.flow.ops:
            if op.kind in Kind.LOOP:
                self._merge(table, carried(op))
            elif owner := self._owners.get(op):
                self._merge(table, carried(owner) if owner.kind in Kind.LOOP else ())
                self._merge(table, owner.results)
            elif op.results and op.kind is not Kind.IF and not table.keys().isdisjoint(op.inputs):
                for axis, edge in self._step(table, op):
                    for value in op.results:
                        table.setdefault(value, {}).setdefault(axis, edge)

    def _merge(self, table: Table, values: Iterable[Value]) -> None:
        """A branch that masks is taken to be the one that runs at the edge."""
        for value in values:
            ways: dict[int | None, list[Edge]] = {}
            for source in self.flow.sources[value]:
                for axis, edge in table.get(source, {}).items():
                    if table is not self._plain or edge.masked:
                        ways.setdefault(axis, []).append(edge)
            for axis, edges in ways.items():
                first, *others = [edge for edge in edges if edge.masked] or edges
                agree = all(edge.number == first.number for edge in others)
                table.setdefault(value, {})[axis] = first if agree else Edge(UNKNOWN)

    def _step(self, table: Table, op: Op) -> Iterator[tuple[int | None, Edge]]:
        own, plain = _arriving(table, op), _arriving(self._plain, op)
        for axis in dict.fromkeys(axis for each in own for axis in each):
            given = [along(each, axis) for each in own]
            if table is not self._plain:
                operands = zip(given, op.inputs, plain, strict=True)
                given = [x or self._unpadded(op, v, along(other, axis)) for x, v, other in operands]
            if op.kind is Kind.SELECT:
                edge = self._selected(op, *given)
            else:
                known = [edge for edge in given if edge]
                number = _through(op, axis, [edge and edge.number for edge in given])
                edge = Edge(number, any(each.masked for each in known), _is_magnitude(op, given))
            if edge and (table is not self._plain or not math.isnan(edge.number)):
                yield axis, edge

    def _unpadded(self, op: Op, value: Value, edge: Edge | None) -> Edge | None:
        fold = SUM if op.name == "fma" or op.kind is Kind.MATMUL else op.info.fold
        is_factor = op.kind is Kind.MATMUL and value is not op.inputs[2]
        if fold and value in self._accumulators and not is_factor:
            return Edge(fold.neutral)  # it stands for a fold across the turns
        is_index = edge and math.isinf(edge.number) and value.type.element not in FLOAT_BITS
        return None if is_index and op.kind is not Kind.COMPARISON else edge

    def _selected(self, op: Op, test: Edge | None, *sides: Edge | None) -> Edge | None:
        numbers = [UNKNOWN if side is None else side.number for side in sides]
        magnitude = all(side and side.magnitude for side in sides)
        if test is None or math.isnan(test.number):
            return Edge(numbers[0] if numbers[0] == numbers[1] else UNKNOWN, False, magnitude)
        chosen = 0 if test.number else 1
        if sides[chosen] is None and op.inputs[1 + chosen] in self._accumulators:
            return None  # those lanes keep what earlier turns have left
        number = numbers[chosen]
        number = math.copysign(math.inf, number) if abs(number) >= _HUGE else number
        return Edge(number, test.masked or any(side and side.masked for side in sides), magnitude)


def fold_of(op: Op) -> Fold:
    """What a reduction or a scan is called, and the value that leaves its result as it is."""
    body = op.regions[0].ops
    if body[0].info.fold and len(body) == 2:
        return body[0].info.fold
    tests = [each for each in body if each.kind is Kind.COMPARISON]
    order = next((t.attrs["predicate"] for t in tests if t.attrs["predicate"] in ("gt", "lt")), "")
    if len(op.inputs) == 2 and order:
        return Fold("argmax", -math.inf) if order == "gt" else Fold("argmin", math.inf)
    return Fold(op.name, UNKNOWN)


def folded_axes(op: Op) -> list[int]:
    """For each of the op's first operands, the axis whose elements it combines."""
    if op.kind is Kind.MATMUL:
        return [len(op.type.shape) - 1, len(op.type.shape) - 2]
    return [op.attrs["axis"]] * len(op.inputs) if op.kind in Kind.FOLD else []


def _source(op: Op) -> Table:
    if op.kind is Kind.IOTA:
        return {op.results[0]: {0: Edge(math.inf, masked=True)}}
    if op.kind is Kind.CONSTANT:
        bits, *others = literals.elements(op.attrs["value"], op.type)
        number = float(literals.number(bits, literals.dtype_name(op.type.element)))
        return {} if others else {op.results[0]: {None: Edge(number, magnitude=number >= 0)}}
    return {}


def along(edges: dict[int | None, Edge], axis: int | None) -> Edge | None:
    return edges.get(axis) or edges.get(None)


def _arriving(table: Table, op: Op) -> list[dict[int | None, Edge]]:
    """Each operand's edges, by the axis of the result along which they come to lie."""
    folded, found = dict(enumerate(folded_axes(op))), []
    for place, value in enumerate(op.inputs):
        edges = table.get(value, {}).items()
        if place in folded and op.kind is not Kind.SCAN:
            ends = all(result.type.size == 1 for result in op.results)
            edges = {a: edge for a, edge in edges if a != folded[place] and not ends}.items()
        found.append({_moved(op, place, axis): edge for axis, edge in edges})
    return found


def _moved(op: Op, place: int, axis: int | None) -> int | None:
    """The result's axis for that axis of an operand, or None if its lanes can't be followed."""
    if axis is None:
        return None
    if op.kind is Kind.REDUCE:
        return axis - (axis > op.attrs["axis"])
    if "permutation" in op.attrs:
        return op.attrs["permutation"].index(axis)
    if op.name == "reshape":
        old, new = long_axes(op.inputs[0]), long_axes(op.results[0])
        same = [*old.values()] == [*new.values()]
        return dict(zip(old, new, strict=True)).get(axis) if same else None
    gathers = op.kind is Kind.LOAD and "view" not in op.attrs
    multiplies = op.kind is Kind.MATMUL and place < 3  # scales follow
    keeps = op.kind in Kind.ELEMENTWISE | Kind.SCAN or op.name == "broadcast"
    return axis if gathers or multiplies or keeps else None


def long_axes(value: Value) -> dict[int, int]:
    """The length of each axis that has several lanes."""
    return {axis: length for axis, length in enumerate(value.type.shape) if length > 1}


def _is_magnitude(op: Op, given: list[Edge | None]) -> bool:
    if op.kind in _KEEPS:
        return all(edge and edge.magnitude for edge in given[: op.info.moves or 1])
    squares = op.info.fold is PRODUCT and op.inputs[0] is op.inputs[1]
    return _THROUGH.get(op.name) is abs or (squares and op.type.element in FLOAT_BITS)


def _through(op: Op, axis: int | None, given: list[float | None]) -> float:
    """The number past the edge of the op's result. An operand that is None is taken to be finite."""
    if op.kind is Kind.COMPARISON:
        x, y = (0.0 if each is None else each for each in given)
        decided = not math.isnan(x - y) and (None not in given or math.isinf(x - y))
        return float(getattr(operator, op.attrs["predicate"])(x, y)) if decided else UNKNOWN
    if op.kind is Kind.MATMUL:
        return _sum(0.0, given[2]) if 0 in given[:2] else UNKNOWN
    if op.kind in Kind.FOLD:
        return _folded(op, axis, UNKNOWN if given[0] is None else given[0])
    if op.name in _LOGIC and op.type.element == "i1":
        return _LOGIC[op.name](*(UNKNOWN if each is None else each for each in given))
    if op.name in _THROUGH:
        return _THROUGH[op.name](*given)
    moved = [each for each in given[: op.info.moves or 1] if each is not None]
    return moved[0] if op.kind in _KEEPS and len(set(moved)) == 1 else UNKNOWN


def _folded(op: Op, axis: int | None, number: float) -> float:
    fold, own = fold_of(op), op.attrs["axis"]
    if op.kind is Kind.SCAN:
        return number if axis not in (own, None) and number == fold.neutral else UNKNOWN
    if fold is SUM:
        return number * op.inputs[0].type.shape[own]
    return number if fold in (MAX, MIN) or (fold is PRODUCT and number in (0, 1)) else UNKNOWN


def _sum(*terms: float | None) -> float:
    known = [x for x in terms if x is not None]
    return sum(known) if len(known) == 2 or math.isinf(known[0]) else UNKNOWN


def _product(*factors: float | None) -> float:
    """A factor that is None is taken to be positive."""
    known = math.prod(x for x in factors if x is not None)
    return known if None not in factors or not known or math.isinf(known) else UNKNOWN


def _quotient(x: float | None, y: float | None) -> float:
    return UNKNOWN if x is None or y == 0 else _product(x, y and 1 / y)


def _extreme(choose: np.ufunc) -> Callable[..., float]:
    return lambda x, y: UNKNOWN if x is None or y is None else float(choose(x, y))


def _keeps_zero(x: float) -> float:
    return UNKNOWN if x else x


_LOGIC: dict[str, Callable[[float, float], float]] = {
    "andi": lambda x, y: 0.0 if 0 in (x, y) else x * y,
    "ori": lambda x, y: 1.0 if 1 in (x, y) else x + y,
    "xori": lambda x, y: abs(x - y),
}
_THROUGH: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("addf", "addi"), _sum),
    **dict.fromkeys(("subf", "subi"), lambda x, y: _sum(x, y and -y)),
    **dict.fromkeys(("mulf", "muli"), _product),
    **dict.fromkeys(("maxf", "maxi"), _extreme(np.maximum)),
    **dict.fromkeys(("minf", "mini"), _extreme(np.minimum)),
    **dict.fromkeys(("negf", "negi"), lambda x: -x),
    **dict.fromkeys(("absf", "absi"), abs),
    **dict.fromkeys(("exp", "exp2"), lambda x: math.exp(x) if x in (0, -math.inf) else UNKNOWN),
    **dict.fromkeys(("sqrt", "sin", "tan", "sinh", "tanh", "ftoi"), _keeps_zero),
    "divf": _quotient,
    "fma": lambda x, y, z: _sum(None if x is y is None else _product(x, y), z),
    "itof": lambda x: UNKNOWN if math.isinf(x) else x,
}
