"""The types, values and ops of a kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpulab.errors import Location
from gpulab.tileir.kinds import Kind, OpInfo
from gpulab.tileir.table import OPS

# Integers are signless: an op that cares carries the sign.
INTEGER_BITS = {"i1": 1, "i4": 4, "i8": 8, "i16": 16, "i32": 32, "i64": 64}
FLOAT_BITS = {
    "f64": 64, "f32": 32, "tf32": 19, "f16": 16, "bf16": 16,
    "f8e4m3fn": 8, "f8e5m2": 8, "f8e8m0fnu": 8, "f8e5m3fnu": 8, "f4e2m1fn": 4,
}  # fmt: skip
BITS = INTEGER_BITS | FLOAT_BITS


@dataclass(frozen=True)
class TileType:
    """A tile of numbers, or of pointers (`element` is "ptr"). A scalar has shape ()."""

    element: str
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ViewType:
    """An array cut into tiles. Tile axis `i` runs along array axis `order[i]`.

    Index `n` starts at element `n * steps[i]`. Along `sparse_axis` the index is a tile of element
    numbers. `padding` is None where it has no defined value. In `shape` and `strides`, None stands
    for a number that is known only at run time.
    """

    element: str
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    tile: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    order: tuple[int, ...] = ()
    padding: float | None = None
    sparse_axis: int | None = None


@dataclass(eq=False)
class Value:
    """A result or a parameter. `number` is unique in its program."""

    number: int
    type: TileType


@dataclass(eq=False)
class Op:
    """`location` is the innermost line of the user's code, and `call_site` the kernel's own.

    `hoisted` counts the loops that cuTile has moved a load out of, where its tokens tell.
    """

    name: str
    results: tuple[Value, ...] = ()
    operands: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    regions: tuple["Region", ...] = ()
    location: Location | None = None
    call_site: Location | None = None
    hoisted: int = 0
    info: OpInfo = field(init=False, repr=False)
    kind: Kind = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.info = OPS[self.name]
        self.kind = self.info.kind

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for group in self.operands.values() for value in group)

    @property
    def type(self) -> TileType:
        return self.results[0].type

    @property
    def is_atomic_float_add(self) -> bool:
        """Such sums are made in any order, so their last bits vary."""
        return self.attrs.get("mode") == "addf"

    @property
    def orders_accesses(self) -> bool:
        """Whether no access may be moved past it: an effect, a dependency, or a load that isn't weak."""
        has_effect = self.kind in Kind.EFFECT | Kind.DEPENDENCY
        return has_effect or self.attrs.get("order", "weak") != "weak"

    def operand(self, name: str) -> Value:
        return self.operands[name][0]

    def walk(self) -> Iterator["Op"]:
        yield self
        for region in self.regions:
            yield from region.walk()


@dataclass(eq=False)
class Region:
    parameters: tuple[Value, ...]
    ops: list[Op]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()

    def find(self, kind: Kind) -> list[Op]:
        """The ops of a kind or a group, at any depth."""
        return [op for op in self.walk() if op.kind in kind]


@dataclass(eq=False)
class Program:
    """One kernel. Its values are numbered from 0 to `value_count - 1`.

    `hints` are by architecture, or under "default", as those of a load or a store are. They have
    the bytecode's names, such as "num_worker_warps_per_cta".
    """

    body: Region
    value_count: int
    hints: dict[str, dict[str, int]] = field(default_factory=dict)
