"""The parameters of a derived kernel. Each has one of these roles:

- "argument": one of the forward's own.
- "twin": the gradient of an input, or the seed of an output.
- "blocks": the length of the forward's grid, along the axis on which a block takes many.
- "tape": room to save one variable of a loop, at each turn of each block.
- "product": the gradient of a matrix product, which is handed to the kernels for its factors.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count, permutations
from typing import Any, Literal

from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.products import Product
from gpulab.derive.gradients.recipes import Recipe
from gpulab.derive.gradients.rules import factor_type
from gpulab.derive.gradients.terms import Term
from gpulab.derive.inputs import Input, identifier
from gpulab.runtime.arrays import Array
from gpulab.tileir.builder import ArrayParameter
from gpulab.tileir.dataflow import carried
from gpulab.tileir.ir import BITS, FLOAT_BITS, Op, TileType, Value
from gpulab.tileir.printer.literals import dtype_name
from gpulab.tileir.printer.specs import ArraySpec, ListSpec, ScalarSpec
from gpulab.tileir.printer.user_names import UserNames
from gpulab.tileir.rewriting import Rewriter

Role = Literal["argument", "twin", "blocks", "tape", "product"]


@dataclass(frozen=True, eq=False)
class DerivedParameter:
    """`key` is an input's place, a tape's loop and variable, or a product."""

    name: str
    role: Role
    key: Any
    spec: ArraySpec | ListSpec | ScalarSpec
    values: tuple[Value, ...]


def stored_type(element: str) -> str:
    """The type in which to store such a value: one that every array library has."""
    return "f32" if element == "tf32" or FLOAT_BITS.get(element, 16) < 16 else element


def tape_type(loop: Op, slot: int) -> TileType:
    type = carried(loop)[slot].type
    return TileType(stored_type(type.element), type.shape or (1,))


def tape_bytes(loop: Op, slot: int) -> int:
    """For one turn of one block."""
    type = tape_type(loop, slot)
    return type.size * -(-BITS[type.element] // 8)


def product_type(product: Product) -> str:
    """The type in which a product's gradient is handed to the kernels for its factors."""
    return stored_type(factor_type(product.op.inputs[0].type.element))


def product_bytes(product: Product, arrays: Mapping[int, Array], wrt: Collection[int]) -> int:
    """The memory for a product's gradient, and for the copies of its factors that hold no NaN."""
    size = 0 if product.store else math.prod(product.shape(arrays))
    pairs = permutations((product.left.place, product.right.place)) if product.masked else ()
    factors = (arrays[other] for place, other in pairs if place in wrt)
    return size * BITS[product_type(product)] // 8 + sum(x.size * x.dtype.itemsize for x in factors)


class DerivedParameters:
    """Adds a derived kernel's parameters to its builder, and writes the accesses to tapes."""

    def __init__(self, b: Rewriter, forward: Forward, recipe: Recipe) -> None:
        self.b, self.forward = b, forward
        self.all: dict[tuple[Role, Any], DerivedParameter] = {}
        for place, each in forward.inputs.items():
            old = self._own(each)
            new = [b.parameter(value.type.element) for value in old]
            b.substitute(old, new)
            self._note(each.name, "argument", place, each.spec, new)
        for place, element, _ in recipe.twins:
            self._twin(forward.inputs[place], element)
        self.blocks = b.parameter("i32")
        self._note("blocks", "blocks", None, ScalarSpec("int32"), [self.blocks])

    def _own(self, given: Input) -> tuple[Value, ...]:
        return self.forward.program.body.parameters[given.place : given.place + given.width]

    def _note(self, name: str, role: Role, key: Any, spec: Any, values: list[Value]) -> None:
        stem, taken = identifier(name), {each.name for each in self.all.values()}
        name = next(each for n in count(1) if (each := stem + f"_{n}" * (n > 1)) not in taken)
        self.all[role, key] = DerivedParameter(name, role, key, spec, tuple(values))

    def _twin(self, given: Input, element: str) -> None:
        name, spec = f"d_{given.name}", given.spec
        if isinstance(spec, ScalarSpec):
            self._array(name, "twin", given.place, element, 1)
            return
        item = replace(spec.item if isinstance(spec, ListSpec) else spec, dtype=dtype_name(element))
        values = [self.b.parameter(value.type.element) for value in self._own(given)]
        whole = ListSpec(item) if isinstance(spec, ListSpec) else item
        self._note(name, "twin", given.place, whole, values)

    def _array(self, name: str, role: Role, key: Any, element: str, rank: int) -> ArrayParameter:
        """The array parameter with this role and key, which is added when it is first asked for."""
        if (role, key) not in self.all:
            _, pointer, shape, strides = self.b.array(element, rank)
            spec = ArraySpec(dtype_name(element), (None,) * rank, (None,) * rank)
            self._note(name, role, key, spec, [pointer, *shape, *strides])
        pointer, *extents = self.all[role, key].values
        return ArrayParameter(element, pointer, tuple(extents[:rank]), tuple(extents[rank:]))

    def twin(self, place: int) -> dict[Value, Value]:
        old = self._own(self.forward.inputs[place])
        return dict(zip(old, self.all["twin", place].values, strict=True))

    def add_to_scalar(self, place: int, d: Term) -> None:
        pointer = self.all["twin", place].values[0]
        array = self._array("", "twin", place, d.element, 1)
        index = Term(self.b, self.b.constant(0, "i64")) * Term(self.b, array.strides[0]).cast("i64")
        first = self.b.op("offset", pointer, index.value)
        self.b.emit("atomic_rmw_tko", first, d.value, order="relaxed", scope="device", mode="addf")

    def save_for(self, product: Product, d: Term) -> None:
        element, rank, b = product_type(product), len(product.tile_index), self.b
        index = [
            b.constant(i, "i32") if isinstance(i, int) else b.new[i] for i in product.tile_index
        ]
        name = (product.op.attrs.get("names") or (None,))[0] or "product"
        array = self._array(f"d_{name}", "product", product, element, rank)
        tile = d.cast(element).spread(product.op.type.shape)
        b.store(array, index, tile.reshaped((1,) * (rank - 2) + tile.shape[-2:]).value)

    def _tape(self, loop: Op, slot: int, index: tuple[Value, ...]) -> tuple[ArrayParameter, list]:
        type, rank = tape_type(loop, slot), 2 + len(tape_type(loop, slot).shape)
        name = f"saved_{self._name(loop, slot) or 'state'}"
        tape = self._array(name, "tape", (loop, slot), type.element, rank)
        return tape, [*index, *(self.b.constant(0, "i32") for _ in type.shape)]

    def _name(self, loop: Op, slot: int) -> str | None:
        return UserNames(self.forward.activity.facts).of_join(carried(loop)[slot])

    def save(self, loop: Op, slot: int, index: tuple[Value, ...], value: Value) -> None:
        type = tape_type(loop, slot)
        tile = Term(self.b, value).cast(type.element).reshaped((1, 1, *type.shape))
        self.b.store(*self._tape(loop, slot, index), tile.value)
        self.b.last.attrs["hints"] = {"default": {"allow_tma": False}}

    def restored(self, loop: Op, slot: int, index: tuple[Value, ...]) -> Value:
        type = carried(loop)[slot].type
        tile = self.b.load(*self._tape(loop, slot, index), (1, 1, *tape_type(loop, slot).shape))
        self.b.last.attrs["hints"] = {"default": {"allow_tma": False}}
        value = Term(self.b, tile).reshaped(type.shape).cast(type.element).value
        self.b.last.attrs["names"] = (self._name(loop, slot),)
        return value
