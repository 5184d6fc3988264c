"""The types of an op's results, from its kind and its operands."""

from collections.abc import Callable, Iterable, Sequence

from gpulab.tileir.dataflow import carried, exits_of, initial
from gpulab.tileir.ir import BITS, Op, TileType, Value
from gpulab.tileir.kinds import Kind

Shape = tuple[int, ...]


def result_types(op: Op, element: str | None = None, shape: Shape | None = None) -> list[TileType]:
    """`element` and `shape` count only for an op whose operands don't decide them."""
    types = [value.type for value in op.inputs]
    _require_fitting(op, types)

    def tile(element: str | None, shape: Shape | None) -> list[TileType]:
        if element is None or shape is None:
            raise ValueError(f"{op.name} lacks its result's `{'shape' if element else 'element'}`.")
        return [TileType(element, shape)]

    match op.kind:
        case Kind.CONSTANT | Kind.IOTA:
            return tile(element, shape)
        case Kind.GRID:
            return [TileType("i32")] * 3
        case Kind.TILE_COUNT:
            return tile(element, ()) * len(op.attrs["view"].tile)
        case Kind.ARITHMETIC:
            return types[:1]
        case Kind.COMPARISON:
            return tile("i1", types[0].shape)
        case Kind.SELECT | Kind.MATMUL:
            return [types[2]]
        case Kind.CAST | Kind.BITCAST:
            return tile(element, types[0].shape)
        case Kind.REPACK:
            bits = types[0].size * BITS[types[0].element]
            return tile(element, (bits // BITS[element],) if element else None)
        case Kind.SHAPE | Kind.SUBTILE:
            return tile(types[0].element, _SHAPES[op.name](op, shape, *(t.shape for t in types)))
        case Kind.REDUCE:
            axis = op.attrs["axis"]
            return [TileType(t.element, t.shape[:axis] + t.shape[axis + 1 :]) for t in types]
        case Kind.SCAN:
            return types
        case Kind.LOAD:
            view = op.attrs.get("view")
            return tile(view.element, view.tile) if view else tile(element, types[0].shape)
        case Kind.UPDATE if "view" not in op.attrs:
            return [op.operand("value").type]
        case Kind.IF | Kind.FOR | Kind.WHILE:
            return _handed_on(op)
    return []


def _require_fitting(op: Op, types: list[TileType]) -> None:
    if op.kind in Kind.ELEMENTWISE:
        alike = types[op.kind is Kind.SELECT : _ALIKE.get(op.name)]
        if len({type.shape for type in types}) > 1 or len(set(alike)) > 1:
            raise ValueError(f"The operands of {op.name} differ: {_listed(types)}.")
    elif op.kind is Kind.STORE and (view := op.attrs.get("view")):
        _agreed(op, [[op.operand("value").type], [TileType(view.element, view.tile)]])


def _handed_on(op: Op) -> list[TileType]:
    def types(groups: Iterable[Sequence[Value]]) -> list[list[TileType]]:
        return [[value.type for value in group] for group in groups]

    leaving = [exit.inputs for exit in exits_of(op) if exit.kind is not Kind.CONTINUE]
    if op.kind in Kind.LOOP:
        again = [exit.inputs for exit in exits_of(op) if exit.kind is Kind.CONTINUE]
        variables = _agreed(op, types([initial(op), carried(op), *again]))
        if op.kind is Kind.FOR:
            return variables
    return _agreed(op, types(leaving or [()]))


def _agreed(op: Op, groups: list[list[TileType]]) -> list[TileType]:
    for group in groups:
        if group != groups[0]:
            raise ValueError(f"{op.name} gets both ({_listed(groups[0])}) and ({_listed(group)}).")
    return groups[0]


def _listed(types: list[TileType]) -> str:
    return ", ".join(f"{type.element}{list(type.shape)}" for type in types)


_ALIKE = {"offset": 1, "fpowi": 1}  # how many operands have one type, where not all do
# From the op, the shape that was asked for, and those of the operands.
_SHAPES: dict[str, Callable[..., Shape | None]] = {
    "reshape": lambda op, asked, x: asked,
    "broadcast": lambda op, asked, x: asked,
    "extract": lambda op, asked, x, *index: asked,
    "insert": lambda op, asked, part, x, *index: x,
    "permute": lambda op, asked, x: tuple(x[axis] for axis in op.attrs["permutation"]),
    "cat": lambda op, asked, x, y: tuple(
        n + y[a] * (a == op.attrs["axis"]) for a, n in enumerate(x)
    ),
}
