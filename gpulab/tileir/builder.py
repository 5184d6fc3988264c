"""Builds programs, op by op. The table gives each op's operands, attributes and result types."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpulab.errors import Location
from gpulab.tileir.inference import result_types
from gpulab.tileir.ir import BITS, INTEGER_BITS, Op, Program, Region, TileType, Value, ViewType
from gpulab.tileir.table import OPS

# Takes a region's parameters, adds its ops, and returns the values that it hands on.
Body = Callable[..., Sequence[Value]]

_IEEE = ("f16", "f32", "f64")
_DEFAULTS = {"rounding": "even", "overflow": 0, "signed": True, "reverse": False, "order": "weak"}
_ROUNDING = {"divi": "down", "ftoi": "zero", "exp": "full", "tanh": "full"}


class ArrayParameter(NamedTuple):
    element: str
    pointer: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]


class Builder:
    """New ops go to the end of the innermost open region, and get `location` and `call_site`."""

    def __init__(self) -> None:
        self.location: Location | None = None
        self.call_site: Location | None = None
        self._parameters: list[Value] = []
        self._ops: list[Op] = []
        self.value_count = 0

    @property
    def last(self) -> Op:
        """The op that was added last. It may be changed until the program is made."""
        return self._ops[-1]

    def has_just_made(self, value: Value) -> bool:
        """Whether it is the one result of the open region's last op."""
        return bool(self._ops) and self.last.results == (value,)

    def value(self, type: TileType) -> Value:
        self.value_count += 1
        return Value(self.value_count - 1, type)

    def parameter(self, element: str) -> Value:
        self._parameters.append(self.value(TileType(element)))
        return self._parameters[-1]

    def array(self, element: str, rank: int) -> ArrayParameter:
        """The parameters that a launch passes for one array."""
        pointer, *numbers = map(self.parameter, ["ptr"] + ["i32"] * 2 * rank)
        return ArrayParameter(element, pointer, tuple(numbers[:rank]), tuple(numbers[rank:]))

    def program(self) -> Program:
        end = Op("return", operands={"values": ()})
        return Program(Region(tuple(self._parameters), [*self._ops, end]), self.value_count)

    def add(self, op: Op, types: Iterable[TileType]) -> tuple[Value, ...]:
        """Adds an op as it is, with new results."""
        self._ops.append(replace(op, results=tuple(map(self.value, types))))
        return self._ops[-1].results

    def emit(
        self,
        name: str,
        *inputs: Value,
        element: str | None = None,
        shape: tuple[int, ...] | None = None,
        regions: tuple[Region, ...] = (),
        **named: Any,
    ) -> tuple[Value, ...]:
        """`named` has the attributes, and the optional operands, such as `mask`.

        `element` and `shape` are the result's, for an op whose operands don't decide them.
        """
        if name not in OPS:
            raise ValueError(f"Tile IR has no op {name!r}.")
        op = Op(name, regions=regions, location=self.location, call_site=self.call_site)
        _fill(op, list(inputs), named)
        return self.add(op, result_types(op, element, shape))

    def op(self, name: str, *inputs: Value | float, **named: Any) -> Value:
        """An op with one result. A number becomes a constant like the last operand that isn't one."""
        types = [x.type for x in inputs if isinstance(x, Value)]
        if inputs and not types:
            raise ValueError(f"One of the operands of {name} must be a value, to give the type.")
        values = (
            x if isinstance(x, Value) else self.constant(x, types[-1].element, types[-1].shape)
            for x in inputs
        )
        [result] = self.emit(name, *values, **named)
        return result

    def constant(self, number: float, element: str, shape: tuple[int, ...] = ()) -> Value:
        if element not in INTEGER_BITS and element not in _IEEE:
            return self.op("ftof", self.constant(number, "f32", shape), element=element)
        bits = 255 * bool(number) if element == "i1" else _bits(number, element)
        data = bits.to_bytes(-(-BITS[element] // 8), "little")
        return self.op("constant", value=data, element=element, shape=shape)

    def load(
        self,
        array: ArrayParameter,
        index: Sequence[Value],
        tile: tuple[int, ...],
        padding: float | None = None,
    ) -> Value:
        return self.op("load_view_tko", *index, **_view(array, index, tile, padding))

    def store(self, array: ArrayParameter, index: Sequence[Value], tile: Value) -> None:
        self.emit("store_view_tko", tile, *index, **_view(array, index, tile.type.shape, None))

    def region(self, types: Iterable[TileType], body: Body, exit: str | None = "yield") -> Region:
        """A region with parameters of these types, whose ops `body` adds.

        It ends with the op `exit`, which hands on what `body` returns. If `exit` is None, `body`
        must add the last op itself.
        """
        region = Region(tuple(map(self.value, types)), [])
        outer, self._ops = self._ops, region.ops
        try:
            values = body(*region.parameters)
            if exit:
                self.emit(exit, *values)
        finally:
            self._ops = outer
        return region

    def if_(self, condition: Value, then: Body, otherwise: Body = tuple) -> tuple[Value, ...]:
        sides = self.region((), then), self.region((), otherwise)
        return self.emit("if", condition, regions=sides)

    def for_(
        self, start: Value, stop: Value, step: Value, initial: Sequence[Value], body: Body
    ) -> tuple[Value, ...]:
        """`body` takes the counter and the variables, and returns their next values."""
        region = self.region((value.type for value in (start, *initial)), body, "continue")
        return self.emit("for", start, stop, step, *initial, regions=(region,))

    def fold(self, name: str, x: Value, axis: int, by: str, identity: float, **named: Any) -> Value:
        """A "reduce" or a "scan" that combines elements with the op `by`."""
        element = x.type.element
        body = self.region([TileType(element)] * 2, lambda a, b: [self.op(by, a, b)])
        identities = [_bits(identity, element)]
        return self.op(name, x, axis=axis, identities=identities, regions=(body,), **named)


def _bits(number: float, element: str) -> int:
    if element in INTEGER_BITS:
        if number != int(number) or not -(2 ** (BITS[element] - 1)) <= number < 2 ** BITS[element]:
            raise ValueError(f"{element} can't hold {number}.")
        return int(number) % 2 ** BITS[element]
    if element == "bf16":
        return _bits(number, "f32") >> 16
    if element not in _IEEE:
        raise ValueError(f"Cast {element} to a wider type before folding it.")
    return int.from_bytes(np.array(number, f"<f{BITS[element] // 8}").tobytes(), "little")


def _view(
    array: ArrayParameter, index: Sequence[Value], tile: tuple[int, ...], padding: float | None
) -> dict[str, Any]:
    rank = len(array.shape)
    if not rank == len(index) == len(tile):
        raise ValueError(
            f"The array has {rank} axes, the index {len(index)}, and the tile {len(tile)}."
        )
    unknown = (None,) * rank
    view = ViewType(array.element, unknown, unknown, tile, tile, tuple(range(rank)), padding)
    return {"view": view, "array": array, "inbounds": (False,) * rank}


def _fill(op: Op, inputs: list[Value], named: dict[str, Any]) -> None:
    """Gives the op its operands and attributes, as the reader would."""
    if array := named.pop("array", None):
        op.operands |= {"pointer": (array.pointer,), "shape": array.shape, "strides": array.strides}
    fields = [field for field in op.info.layout.split() if field not in ("T", "Ts", "{}")]
    optional = {field.strip("%?") for field in fields if field.endswith("?")}
    defaults = _DEFAULTS | {"rounding": _ROUNDING.get(op.name, "even")}
    try:
        for position, field in enumerate(fields):
            name = field.strip("%*?")
            if field.startswith("["):
                flags = (flag for flag in field[1:-1].split(",") if flag not in optional)
                op.attrs |= {flag: named.pop(flag, False) for flag in flags}
            elif name in optional and name not in named:
                continue
            elif name == "view" or not field.startswith("%"):
                op.attrs[name] = named.pop(name) if name in named else defaults[name]
            elif field.endswith("*"):
                later = sum(f[0] == "%" and f[-1] != "?" for f in fields[position + 1 :])
                op.operands[name] = tuple(inputs.pop(0) for _ in range(len(inputs) - later))
            else:
                op.operands[name] = (named.pop(name) if name in optional else inputs.pop(0),)
    except (KeyError, IndexError):
        raise ValueError(f"{op.name} lacks its `{name}`.") from None
    if named or inputs:
        raise ValueError(f"{op.name} takes no {f'`{min(named)}`' if named else 'further operand'}.")
