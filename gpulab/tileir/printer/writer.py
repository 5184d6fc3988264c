"""What the rules write with: the text of each value so far, and the block that is being filled."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpulab.errors import CompileError
from gpulab.tileir.ir import Op, Program, Region, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import literals
from gpulab.tileir.printer.arrays import Arrays, Number, type_of
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.printer.specs import ArraySpec, ListSpec
from gpulab.tileir.printer.statements import Block, Impact, Statement, Variable, parsed
from gpulab.tileir.printer.user_names import UserNames

Rule = Callable[["SourceWriter", Op], None]
POINTERS_AS_DATA = "it treats pointers as data, or mixes arrays of different types"
_SIGN_SEARCH_DEPTH = 3


class Spelling(NamedTuple):
    """The IR's integers have no sign and cuTile's do, so each value's text has a dtype."""

    text: str
    dtype: str


def refusal(op: Op, reason: str) -> CompileError:
    return CompileError(f"The Tile IR op {op.name} can't be printed: {reason}.", op.location)


def call(function: str, *arguments: object, **options: object) -> str:
    """Options that are None are left out."""
    given = (f"{name}={value}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*map(str, arguments), *given])})"


class SourceWriter:
    def __init__(self, program: Program, rules: Mapping[str, Rule]) -> None:
        self.program, self.rules = program, rules
        self.facts = Facts(program)
        self.arrays, self.user_names = Arrays(self.facts), UserNames(self.facts)
        self.variables: dict[str, Variable] = {}
        self.spellings: dict[Value, Spelling] = {}
        self.statements: Block = []
        self.exits: dict[Op, Callable[[], None]] = {}
        self.op = program.body.ops[0]
        self.in_function = False

    def block(self, region: Region) -> Block:
        outer = self.statements, self.spellings, self.op
        self.statements, self.spellings = [], dict(self.spellings)
        for op in region.ops:
            if op not in self.facts.absorbed:
                self.op = op
                self.rules[op.name](self, op)
        block = self.statements
        self.statements, self.spellings, self.op = outer
        return block

    def variable(self, type: Hashable, name: str | None = None, stem: str = "t") -> Variable:
        key = f"_{len(self.variables)}"
        self.variables[key] = Variable(key, type, name, stem, local=self.in_function)
        return self.variables[key]

    def variable_for(self, value: Value, dtype: str, name: str | None, stem: str = "t") -> Variable:
        pointer = value.type.element == "ptr"
        type = type_of(self.spec(value)) if pointer else (dtype, value.type.shape)
        variable = self.variable(type, name, stem)
        self.spell(value, variable, dtype)
        return variable

    def spell(self, value: Value, text: object, dtype: str) -> None:
        """The value gets no statement: this text stands wherever it is used."""
        self.spellings[value] = Spelling(f"({text})", dtype)

    def let(
        self, value: Value, text: str, dtype: str, stem: str = "t", impact: Impact = Impact.NOTHING
    ) -> Statement:
        variable = self.variable_for(value, dtype, self.user_names.of_result(value), stem)
        self.statements.append(Statement("let", [variable], [parsed(text)], impact=impact))
        return self.statements[-1]

    def let_if_named(self, value: Value, text: str, dtype: str) -> None:
        if self.user_names.of_result(value):
            self.let(value, text, dtype)
        else:
            self.spell(value, text, dtype)

    def do(self, text: str) -> None:
        self.statements.append(Statement("let", [], [parsed(text)], impact=Impact.WRITES))

    def absorb_reshape(self, value: Value, shape: tuple[int, ...]) -> Value | None:
        """If the value is only ever given this shape, the caller is to print that result instead."""
        reshape = self.facts.sole_user(value, "reshape")
        if reshape is None or reshape.type.shape != shape:
            return None
        self.facts.absorbed.add(reshape)
        return reshape.results[0]

    def spec(self, pointer: Value) -> ArraySpec | ListSpec:
        if pointer.type.shape or not (spec := self.arrays.spec(pointer)):
            raise refusal(self.op, POINTERS_AS_DATA)
        return spec

    def array(self, pointer: Value) -> tuple[str, ArraySpec]:
        if not isinstance(spec := self.spec(pointer), ArraySpec):
            raise refusal(self.op, "it reads the table behind a list of arrays")
        return self.spellings[pointer].text, spec

    def dtype(self, *values: Value, signed: bool | None = None) -> str:
        """A dtype for operands of one type. Unless the op has a sign, the first variable's will do."""
        if values[0].type.element == "ptr":
            raise refusal(self.op, POINTERS_AS_DATA)
        if signed is not None:
            return literals.dtype_name(values[0].type.element, signed)
        variables = (value for value in values if self.facts.bits(value) is None)
        return self.spellings[next(variables, values[0])].dtype

    def dtype_wanted(self, value: Value) -> str:
        """For a value whose sign is ours to choose, the one that spares its users a cast."""
        return self.dtype(value, signed=self._wants_sign(value, _SIGN_SEARCH_DEPTH) is not False)

    def _wants_sign(self, value: Value, depth: int) -> bool | None:
        for user in self.facts.users[value] if depth else ():
            if user.kind in Kind.MEMORY and value in user.operands.get("value", ()):
                pointer = user.operand("pointer")
                if offset := self.facts.made(pointer, "offset"):
                    pointer = self.facts.unbroadcast(offset.operand("x"))
                spec = self.arrays.spec(pointer)
                return not (isinstance(spec, ArraySpec) and spec.dtype.startswith("uint"))
            if "signed" in user.attrs and user.kind is not Kind.COMPARISON:
                return user.attrs["signed"]
            for result in user.results:
                same = result.type.element == value.type.element and user.kind not in Kind.MEMORY
                if same and (signed := self._wants_sign(result, depth - 1)) is not None:
                    return signed
        return None

    def tile(self, value: Value, dtype: str | None = None) -> str:
        """The value, with its own shape and exactly this dtype."""
        text, own = (
            self.spellings[value] if value.type.element != "ptr" else ("", self.dtype(value))
        )
        if dtype in (None, own):
            return text
        if (bits := self.facts.bits(value)) is not None:
            return literals.constant([bits], dtype or own, value.type.shape)
        return f"{text}.astype(ct.{dtype})"

    def loose(self, value: Value, dtype: str) -> str:
        """The value's shortest text: a bare literal, or the tile from before its broadcast.

        It is for a place where cuTile broadcasts by itself, and gives a literal the right dtype.
        """
        bits = self.facts.bits(value)
        if bits is not None and (text := literals.literal(bits, dtype)):
            return f"({text})"
        return self.tile(self.facts.unbroadcast(value), dtype)

    def operands(
        self, values: Sequence[Value], dtype: str, others: Iterable[tuple[int, ...]] = ()
    ) -> list[str]:
        """The `loose` text of each. One is exact if the dtype or the shape would otherwise be lost.

        `others` are the shapes of further operands that take part in the broadcast.
        """
        texts = [self.loose(value, dtype) for value in values]
        bits = [self.facts.bits(value) for value in values]
        anchor = bits.index(None) if None in bits else 0
        if np.broadcast_shapes(*others, *map(self.loose_shape, values)) != values[0].type.shape:
            texts[anchor] = self.tile(values[anchor], dtype)
        elif (first := bits[anchor]) is not None:
            texts[anchor] = literals.constant([first], dtype, ())
        return texts

    def loose_shape(self, value: Value) -> tuple[int, ...]:
        return (
            () if self.facts.bits(value) is not None else self.facts.unbroadcast(value).type.shape
        )

    def index(self, number: Number) -> str:
        """A signed scalar, for a place where cuTile widens by itself."""
        number = number if isinstance(number, int) else self.facts.plain(number)
        if isinstance(number, int):
            return f"({number})"
        return self.tile(number, self.dtype(number, signed=True))
