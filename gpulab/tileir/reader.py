"""Decodes a kernel's ops into a Program in which every value is a tile.

The bytecode has three other kinds of value, and none is needed to run it in program order. Tokens
are dropped. A view is folded into the ops that use it: they get the operands `pointer`, `shape` and
`strides`, and the attribute `view`. An `assume` has no result: it states a `divisor` of its operand
from there on. Only the user's are kept, since cuTile derives the others.
"""

import math
from dataclasses import dataclass
from typing import Any

from gpulab.errors import CompileError
from gpulab.tileir.container import VERSION, Container, Cursor
from gpulab.tileir.ir import Op, Program, Region, TileType, Value, ViewType
from gpulab.tileir.kinds import Kind
from gpulab.tileir.table import ATTRIBUTES, ENUMS, OPS, REFUSED

__all__ = ["VERSION", "Impossible", "read_container", "read_program"]

_MAX_TILE_ELEMENTS = 2**24
_TOKEN = TileType("token")
_NAMES = {info.opcode: name for name, info in OPS.items()}


@dataclass(frozen=True)
class _TensorView:
    type: ViewType
    operands: dict[str, tuple[Value, ...]]


@dataclass(frozen=True)
class _LoadToken:
    """cuTile joins it to the others where the load was written, and may then hoist the load."""

    load: Op
    depth: int


def read_program(bytecode: bytes) -> Program:
    """The one kernel in `bytecode`."""
    return read_container(Container(bytecode))


def read_container(container: Container) -> Program:
    return _Reader(container).program()


class Impossible(CompileError):
    """What the GPU's assembler refuses too, without saying where."""


def _require_possible(op: Op) -> None:
    for result in op.results:
        if result.type.size > _MAX_TILE_ELEMENTS:
            raise Impossible(
                f"A tile of shape {result.type.shape} has {result.type.size:,} elements, and the "
                f"limit is {_MAX_TILE_ELEMENTS:,}. Use smaller tiles and more blocks.",
                op.location,
            )
    view = op.attrs.get("view")
    if view and len(view.tile) != (rank := len(op.operands["shape"])):
        raise Impossible(
            f"A tile of shape {view.tile} doesn't fit an array with {rank} "
            f"{'axis' if rank == 1 else 'axes'}. Give it as many, with .reshape or as in t[:, None].",
            op.location,
        )
    if view and view.padding and math.isinf(view.padding) and view.element.endswith(("fn", "fnu")):
        raise Impossible(
            f"{view.element} has no infinity to pad with. Use ZERO or NAN.", op.location
        )


class _Reader:
    def __init__(self, container: Container) -> None:
        self.container = container
        self.cursor = container.functions()
        self.debug = zip(container.places[1:], container.call_chains[1:], strict=True)
        self.place_of: dict[Value, int] = {}
        # What each of the bytecode's value numbers means here. Most tokens are None.
        self.scope: list[Any] = []
        self.value_count = self.depth = 0
        self.extents: dict[int, Op] = {}

    def program(self) -> Program:
        cursor = self.cursor
        if cursor.varint() != 1:
            raise CompileError("The Tile IR bytecode must hold exactly one kernel.")
        self.container.string(cursor)  # the name
        parameters = self.define(self.container.types[cursor.varint()], self.container.places[0])
        cursor.byte(), cursor.varint()  # flags, and the place of its debug information
        hints, _ = self.container.attribute(cursor), self.container.attribute(cursor)
        self.cursor = Cursor(cursor.take(cursor.varint()))
        ops = []
        while self.cursor.position < len(self.cursor.data):
            ops += self.op()
        return Program(Region(parameters, [*self.extents.values(), *ops]), self.value_count, hints)

    def new_value(self, type: TileType) -> Value:
        self.value_count += 1
        return Value(self.value_count - 1, type)

    def define(self, types: list[TileType], place: int) -> tuple[Value, ...]:
        values = [None if type == _TOKEN else self.new_value(type) for type in types]
        self.scope += values
        self.place_of.update((value, place) for value in values if value)
        return tuple(filter(None, values))

    def region(self, place: int) -> Region:
        cursor, outer = self.cursor, len(self.scope)
        cursor.byte()  # the number of blocks, always one
        parameters = self.define([self.container.types[n] for n in cursor.varints()], place)
        self.depth += 1
        ops = [op for _ in range(cursor.varint()) for op in self.op()]
        self.depth -= 1
        del self.scope[outer:]  # value numbers are used again after a region
        return Region(parameters, ops)

    def op(self) -> list[Op]:
        opcode, (place, lines) = self.cursor.varint(), next(self.debug)
        chain = lines or (None,)
        if opcode not in _NAMES:
            name, reason = REFUSED.get(opcode, (f"number {opcode}", "it is new to gpulab"))
            raise CompileError(f"gpulab can't read the Tile IR op {name}: {reason}.", chain[0])
        op = Op(_NAMES[opcode], location=chain[0], call_site=chain[-1])
        types, operands = self.fields(op, place)
        for token in filter(None, operands.pop("token", ())):
            token.load.hoisted = self.depth - token.depth
        if op.kind is Kind.ASSUME:
            [value], op.attrs = operands["x"], op.attrs["assumption"]
            self.scope.append(value)
            op.operands = {"x": (value,)}
            # cuTile gives its own assumptions the place where their value is made.
            return [op] if "divisor" in op.attrs and place != self.place_of[value] else []
        elif op.kind is Kind.ARRAY:
            self.scope.append(self.tensor_view(types[0], operands))
        elif op.kind is Kind.VIEW:
            self.scope.append(_TensorView(types[0], operands["view"][0].operands))
        else:
            if "view" in operands:
                [view] = operands.pop("view")
                op.attrs["view"] = view.type
                operands = view.operands | operands
            op.operands = {key: tuple(filter(None, group)) for key, group in operands.items()}
            op.results = self.define(types, place)
            if op.kind is Kind.LOAD and op.attrs["order"] == "weak":
                self.scope[-1] = _LoadToken(op, self.depth)
            _require_possible(op)
            return [] if op.kind is Kind.TOKEN else [op]
        return []

    def fields(self, op: Op, place: int) -> tuple[list[Any], dict[str, Any]]:
        """Fills in the op's attributes and regions. Returns its result types and its operands."""
        cursor = self.cursor
        types: list[int] = []
        operands: dict[str, Any] = {}
        for field in op.info.layout.split():
            name = field.strip("%*?")
            if field.endswith("?") and not op.attrs.pop(name):
                continue
            if field in ("T", "Ts"):
                types += [cursor.varint()] if field == "T" else cursor.varints()
            elif field == "{}":
                op.regions = tuple(self.region(place) for _ in range(cursor.varint()))
            elif field.startswith("["):
                word = cursor.varint()
                for bit, flag in enumerate(field[1:-1].split(",")):
                    op.attrs[flag] = bool(word >> bit & 1)
            elif field.startswith("%"):
                numbers = cursor.varints() if field.endswith("*") else [cursor.varint()]
                operands[name] = [self.scope[number] for number in numbers]
            else:
                op.attrs[name] = self.attribute(name)
        return [self.container.types[number] for number in types], operands

    def attribute(self, name: str) -> Any:
        cursor, container = self.cursor, self.container
        match ATTRIBUTES[name]:
            case "enum":
                return ENUMS[name][cursor.byte()]
            case "bool":
                return bool(cursor.byte())
            case "int":
                return cursor.varint()
            case "string":
                return container.string(cursor)
            case "bytes":
                entry = Cursor(container.constants[cursor.varint()])
                return entry.take(entry.varint())
            case "int32s":
                return cursor.integers("i")
            case "bools":
                return cursor.integers("?")
            case "array":
                return [container.attribute(cursor) for _ in range(cursor.varint())]
            case "dictionary":
                return container.dictionary(cursor)
            case _:
                return container.attribute(cursor)

    def tensor_view(self, type: ViewType, operands: dict[str, Any]) -> _TensorView:
        folded = {"pointer": tuple(operands["pointer"])}
        for name, known in (("shape", type.shape), ("strides", type.strides)):
            given = iter(operands[name])
            folded[name] = tuple(next(given) if n is None else self.extent(n) for n in known)
        return _TensorView(type, folded)

    def extent(self, number: int) -> Value:
        """A constant for a length or a stride that the bytecode keeps in a view's type."""
        if number not in self.extents:
            attrs = {"value": number.to_bytes(8, "little")}
            self.extents[number] = Op("constant", (self.new_value(TileType("i64")),), attrs=attrs)
        return self.extents[number].results[0]
