"""Puts arrays together again from the pointers, lengths and strides that the IR passes around.

An array's extents are its shape and then its strides. A list's only extent is its length.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpulab.tileir.ir import Op, TileType, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.printer.specs import ArraySpec, ListSpec

Number = Value | int
EXTENT_TYPES = TileType("i32"), TileType("i64")


class Cut(NamedTuple):
    """A slice along one axis. Its length is None if nothing in the program tells it."""

    axis: int
    start: Number
    length: Number | None


class Arrays:
    """Says which array each pointer belongs to, through slices, branches and loops."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._specs: dict[Value, ArraySpec | ListSpec] = {}
        self._extents: dict[Value, list[Value | None]] = {}

    def add(self, pointer: Value, spec: ArraySpec | ListSpec, extents: list[Value | None]) -> None:
        """Notes a parameter, or an item of a list."""
        self._specs[pointer], self._extents[pointer] = spec, extents

    def is_undefined(self, pointer: Value) -> bool:
        """Whether it stands for an array variable that has not been assigned yet."""
        op = self.facts.made(pointer, "int_to_ptr")
        return op is not None and self.facts.bits(op.operand("x")) == 0

    def _roots(self, pointer: Value, seen: set[Value]) -> Iterator[Value]:
        """The parameters and items that it may point into."""
        if pointer in seen:
            return
        seen.add(pointer)
        if offset := self.facts.made(pointer, "offset"):
            yield from self._roots(offset.operand("x"), seen)
        elif pointer in self._specs:
            yield pointer
        for source in self.facts.incoming.get(pointer, ()):
            yield from self._roots(source, seen)

    def spec(self, pointer: Value) -> ArraySpec | ListSpec | None:
        """The spec of an array that it may point into, of which only the dtypes and the rank hold.

        It is None unless all such arrays agree on those.
        """
        specs = [self._specs[root] for root in self._roots(pointer, set())]
        return specs[0] if len(set(map(type_of, specs))) == 1 else None

    def has(
        self, pointer: Value, slot: int, number: Number, assumed: set[tuple] | None = None
    ) -> bool:
        """Whether extent `slot` of the array at `pointer` is always `number`."""
        assumed = set() if assumed is None else assumed
        number = number if isinstance(number, int) else self.facts.plain(number)
        if (pointer, number) in assumed or self.is_undefined(pointer):
            return True
        assumed.add((pointer, number))  # so that a loop's turns are proved by induction
        if spec := self._specs.get(pointer):
            known = (*spec.shape, *spec.strides) if isinstance(spec, ArraySpec) else (None,)
            return number in (self._extents[pointer][slot], known[slot])
        if offset := self.facts.made(pointer, "offset"):
            spec = self.spec(pointer)
            in_shape = isinstance(spec, ArraySpec) and slot < spec.rank
            if in_shape and (cut := self.cut(offset)) and cut.axis == slot:
                return number == cut.length
            return self.has(offset.operand("x"), slot, number, assumed)
        if pointer not in self.facts.incoming:
            return False
        sources = self.facts.incoming[pointer]
        numbers: list[Number] = [number] * len(sources)
        if number in self.facts.joined[pointer]:
            numbers = [*self.facts.incoming[number]]
        return all(self.has(p, slot, n, assumed) for p, n in zip(sources, numbers, strict=True))

    def _axis_and_start(self, offset: Op) -> tuple[int, Number] | None:
        (base, distance), spec = offset.inputs, self.spec(offset.operand("x"))
        if not isinstance(spec, ArraySpec):
            return None
        product, folded = self.facts.made(distance, "muli"), self.facts.number(distance)
        # Several axes may have the same constant stride, if some have a length of 1.
        for axis in sorted(range(spec.rank), key=lambda axis: spec.shape[axis] == 1):
            if product and self.has(base, spec.rank + axis, product.operand("y")):
                return axis, self.facts.plain(product.operand("x"))
            stride = spec.strides[axis]
            divides = stride and folded is not None and folded >= 0 and folded % stride == 0
            if stride and divides and self.has(base, spec.rank + axis, stride):
                return axis, folded // stride
        return None

    def cut(self, offset: Op) -> Cut | None:
        """The slice that an `offset` of a pointer stands for, or None if its axis isn't found."""
        if not (found := self._axis_and_start(offset)):
            return None
        axis, start = found
        # cuTile works the length out just after the pointer, unless it has hoisted or dropped it.
        after = self.facts.results_after(offset, Kind.CONSTANT | Kind.CAST | Kind.ARITHMETIC)
        guesses = [value for value in after if self.facts.made(value, "subi")]
        if isinstance(start, int):
            guesses += [value for value in after[:1] if self.facts.made(value, "constant")]
        guesses = [value for value in guesses if value.type in EXTENT_TYPES]
        for length in map(self.facts.plain, [*self._viewed_lengths(offset, axis), *guesses]):
            if isinstance(length, int):
                if length >= 0:
                    return Cut(axis, start, length)
            elif self.stop(offset, Cut(axis, start, length)) or self.facts.precedes(length, offset):
                return Cut(axis, start, length)
        return Cut(axis, start, None)

    def _viewed_lengths(self, offset: Op, axis: int) -> Iterator[Value]:
        for user in self.facts.users[offset.results[0]]:
            slices = any(self.facts.made(result, "offset") for result in user.results)
            if slices and (self._axis_and_start(user) or (axis,))[0] != axis:
                yield from self._viewed_lengths(user, axis)
            else:
                yield from user.operands.get("shape", ())[axis : axis + 1]

    def stop(self, offset: Op, cut: Cut) -> Value | None:
        """The `stop` from which the length was worked out."""
        if not isinstance(length := cut.length, Value):
            return None
        narrowed = self.facts.made(length, "trunci")
        difference = self.facts.made(narrowed.operand("x") if narrowed else length, "subi")
        if difference and self.facts.plain(difference.operand("y")) == cut.start:
            stop = difference.operand("x")
            return stop if self.facts.precedes(stop, offset) else None
        return None


def type_of(spec: ArraySpec | ListSpec) -> tuple:
    """Arrays or lists of one type can share a variable."""
    if isinstance(spec, ListSpec):
        return "list", spec
    return spec.dtype, spec.rank, spec.index_dtype


def extent_text(array: object, spec: ArraySpec | ListSpec, slot: int) -> str:
    if isinstance(spec, ListSpec):
        return f"len({array})"
    return f"{array}.{'shape' if slot < spec.rank else 'strides'}[{slot % spec.rank}]"


def extent_count(spec: ArraySpec | ListSpec) -> int:
    return 1 if isinstance(spec, ListSpec) else 2 * spec.rank
