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
from gpulab.tileir.ir import FLOAT_BITS, Op, Program, Value
from gpulab.tileir.kinds import MAX, MIN, PRODUCT, SUM, Fold, Kind
from gpulab.tileir.printer import literals
from gpulab.tileir.touches import integer_forms

UNKNOWN = math.nan
_KEEPS = Kind.MOVE | Kind.CAST
_TILE_PLACES = {"block", "counter"}
_FUSED = {"fma": SUM}
_HUGE = 1e4  # a mask that fills with this much or more, as with -1e9, means an infinity


class Edge(NamedTuple):
    """`number` is in every lane past the edge, or is NaN if that isn't known.

    It is `masked` if an index has decided it. The tile is a `magnitude` if none of its
    lanes is negative.
    """

    number: float
    masked: bool = False
    magnitude: bool = False


class Overhang(NamedTuple):
    """A load whose tile goes past an edge along that axis, and has `padding` there."""

    load: Op
    axis: int | None
    padding: float


# By the tile's axis along which the edge lies. None stands for any axis.
Table = dict[Value, dict[int | None, Edge]]


class EdgeFlow:
    """Follows the edges through one program."""

    def __init__(self, program: Program) -> None:
        self.flow = flow = Dataflow(program)
        self._forms = integer_forms(program)
        controls = [op for op in flow.ops if op.kind in Kind.CONTROL]
        self._owners = {exit: op for op in controls for exit in exits_of(op)}
        loops = [op for op in controls if op.kind in Kind.LOOP]
        self._accumulators = {v for loop in loops for v in carried(loop) if v.type.size > 1}
        self._plain: Table = {}  # what is known with no padding: constants, indices and masks
        for op in flow.ops:
            self._plain |= _source(op)
        self._follow(self._plain)

    def padding_of(self, load: Op) -> float:
        """The value that a load gives past an array's edge, or NaN if that isn't known."""
        if view := load.attrs.get("view"):
            return UNKNOWN if view.padding is None else view.padding
        given = load.operands.get("padding")
        edge = self._plain.get(given[0], {}).get(None) if given else Edge(0.0)
        return edge.number if edge else UNKNOWN

    def after(self, overhangs: Iterable[Overhang]) -> Table:
        """The values that the padding of these loads reaches. It lies in the same lanes of each."""
        table: Table = {}
        for load, axis, padding in overhangs:
            table.setdefault(load.results[0], {})[axis] = Edge(padding)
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
        plain = _arriving(self._plain, op, keep_lost=False)
        own = plain if table is self._plain else _arriving(table, op, keep_lost=True)
        for axis in dict.fromkeys(axis for each in own for axis in each):
            given = [along(each, axis) for each in own]
            if table is not self._plain:
                operands = zip(given, op.inputs, plain, strict=True)
                given = [x or self._unpadded(op, v, along(other, axis)) for x, v, other in operands]
            if op.kind is Kind.SELECT:
                edge = self._selected(op, *given)
            elif op.kind is Kind.COMPARISON and self._is_window(op, *given):
                edge = Edge(UNKNOWN)
            else:
                known = [edge for edge in given if edge]
                number = _through(op, axis, [edge and edge.number for edge in given])
                edge = Edge(number, any(each.masked for each in known), _is_magnitude(op, given))
            if edge and (table is not self._plain or not math.isnan(edge.number)):
                yield axis, edge

    def _is_window(self, op: Op, *sides: Edge | None) -> bool:
        """Whether an index is held to more than another, as by `column <= row + 8`. That may pass an edge."""
        x, y = map(self._forms.get, op.inputs)
        left, right = (edge.number if edge else 0.0 for edge in sides)
        if x is None or y is None or not math.isinf(left - right):
            return False
        terms = dict((y - x if left > right else x - y).terms)  # the bound, less the index
        added = {atom.name for atoms, n in terms.items() if n > 0 for atom in atoms}
        taken = {atom.name for atoms, n in terms.items() if n < 0 for atom in atoms}
        # A tile of one row has no lanes, and a loop that runs backwards adds its own counter.
        has_index = "lane" in added or bool(added & _TILE_PLACES and taken & _TILE_PLACES)
        test = getattr(operator, op.attrs["predicate"])
        slack = terms.get((), 0) - (test(0, 0) == test(left, right))
        return has_index and (slack > 0 or "parameter" in added)

    def _unpadded(self, op: Op, value: Value, edge: Edge | None) -> Edge | None:
        fold = SUM if op.kind is Kind.MATMUL else _FUSED.get(op.name, op.info.fold)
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
    if op.kind is Kind.IOTA and op.type.size > 1:
        return {op.results[0]: {0: Edge(math.inf, masked=True)}}
    if op.kind is Kind.CONSTANT:
        bits, *others = literals.elements(op.attrs["value"], op.type)
        number = float(literals.number(bits, literals.dtype_name(op.type.element)))
        return {} if others else {op.results[0]: {None: Edge(number, magnitude=number >= 0)}}
    return {}


def along(edges: dict[int | None, Edge], axis: int | None) -> Edge | None:
    return edges.get(axis) or edges.get(None)


def _arriving(table: Table, op: Op, *, keep_lost: bool) -> list[dict[int | None, Edge]]:
    """Each operand's edges, by the axis of the result along which they come to lie.

    Padding whose axis is lost may lie along any, but a mask whose axis is lost hides nothing.
    """
    folded, found = dict(enumerate(folded_axes(op))), []
    for place, value in enumerate(op.inputs):
        edges = table.get(value, {}).items()
        if place in folded and op.kind is not Kind.SCAN:
            ends = all(result.type.size == 1 for result in op.results)
            edges = {a: edge for a, edge in edges if a != folded[place] and not ends}.items()
        moves = ((axis, _moved(op, place, axis), edge) for axis, edge in edges)
        found.append(
            {new: e for old, new, e in moves if keep_lost or new is not None or old is None}
        )
    return found


def _moved(op: Op, place: int, axis: int | None) -> int | None:
    """The result's axis for that axis of an operand, or None if its lanes can't be followed."""
    if axis is None:
        return None
    if op.kind is Kind.REDUCE:
        return axis - (axis > op.attrs["axis"])
    if "permutation" in op.attrs:
        return op.attrs["permutation"].index(axis)
    if op.kind is Kind.SHAPE and op.info.moves == 1:
        if op.type.size > op.inputs[0].type.size:  # a broadcast
            return axis
        old, new = long_axes(op.inputs[0]), long_axes(op.results[0])
        same = [*old.values()] == [*new.values()]
        return dict(zip(old, new, strict=True)).get(axis) if same else None
    gathers = op.kind is Kind.LOAD and "view" not in op.attrs
    multiplies = op.kind is Kind.MATMUL and place < 3  # scales follow
    keeps = op.kind in Kind.ELEMENTWISE | Kind.SCAN
    return axis if gathers or multiplies or keeps else None


def long_axes(value: Value) -> dict[int, int]:
    """The length of each axis that has several lanes."""
    return {axis: length for axis, length in enumerate(value.type.shape) if length > 1}


def _is_magnitude(op: Op, given: list[Edge | None]) -> bool:
    if op.kind in _KEEPS:
        return all(edge and edge.magnitude for edge in given[: op.info.moves or 1])
    squares = op.info.fold is PRODUCT and op.inputs[0] is op.inputs[1]
    return op.name in _ABSOLUTE or (squares and op.type.element in FLOAT_BITS)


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
    """A factor that is None is taken to be positive, as a scale is."""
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
# The absolute value of an index, like its square, is a distance. A bound on that is a window.
_ABSOLUTE: dict[str, Callable[[float], float]] = {
    "absf": abs,
    "absi": lambda x: UNKNOWN if math.isinf(x) else abs(x),
}
_THROUGH: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("addf", "addi"), _sum),
    **dict.fromkeys(("subf", "subi"), lambda x, y: _sum(x, y and -y)),
    "mulf": _product,
    "muli": lambda x, y: UNKNOWN if x == y and math.isinf(x) else _product(x, y),
    **dict.fromkeys(("maxf", "maxi"), _extreme(np.maximum)),
    **dict.fromkeys(("minf", "mini"), _extreme(np.minimum)),
    **dict.fromkeys(("negf", "negi"), lambda x: -x),
    **_ABSOLUTE,
    **dict.fromkeys(("fpowf", "fpowi"), lambda x, y: 0.0 if x == 0 and y and y > 0 else UNKNOWN),
    **dict.fromkeys(("exp", "exp2"), lambda x: math.exp(x) if x in (0, -math.inf) else UNKNOWN),
    **dict.fromkeys(("sqrt", "sin", "tan", "sinh", "tanh", "ftoi"), _keeps_zero),
    "divf": _quotient,
    "fma": lambda x, y, z: _sum(None if x is y is None else _product(x, y), z),
    "itof": lambda x: UNKNOWN if math.isinf(x) else x,
}
