"""Questions about a program that let the printer undo cuTile's lowering."""

from collections import defaultdict
from functools import cached_property
from itertools import takewhile
from typing import Any

from gpulab.tileir.counts import control_inputs
from gpulab.tileir.dataflow import Dataflow, carried, exits_of, initial
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import literals


class Facts:
    """An index of a program's ops and values.

    Paths join at the results of a branch or a loop, and at a loop's variables. For each such value,
    `incoming` has what each path gives it, `joined` all the values that join at that place, and
    `joined_by` the op.
    """

    def __init__(self, program: Program) -> None:
        self.ops = list(program.body.walk())
        self._flow = Dataflow(program)
        self.producer = self._flow.producer
        self.position = {op: index for index, op in enumerate(self.ops)}
        self.users: dict[Value, list[Op]] = defaultdict(list)
        self.incoming: dict[Value, list[Value]] = {}
        self.joined: dict[Value, tuple[Value, ...]] = {}
        self.joined_by: dict[Value, Op] = {}
        self.absorbed: set[Op] = set()  # ops that another's rule prints
        self.returns = {op for op in self.ops if op.kind is Kind.RETURN}  # and exits that mean it
        for op in self.ops:
            for value in op.inputs:
                self.users[value].append(op)
            if op.kind in Kind.CONTROL:
                self._note_joins(op)

    def _note_joins(self, op: Op) -> None:
        turns = [exit.inputs for exit in exits_of(op) if exit.kind is Kind.CONTINUE]
        ends = [exit.inputs for exit in exits_of(op) if exit.kind is not Kind.CONTINUE]
        joins = [(op.results, [initial(op), *turns] if op.kind is Kind.FOR else ends)]
        if op.kind in Kind.LOOP:
            joins.append((carried(op), [initial(op), *turns]))
        for values, paths in joins:
            self.joined_by.update(dict.fromkeys(values, op))
            for index, value in enumerate(values):
                self.incoming[value], self.joined[value] = [path[index] for path in paths], values

    def made(self, value: Value, name: str) -> Op | None:
        """The op that makes the value, if it has this name."""
        op = self.producer.get(value)
        return op if op and op.name == name else None

    def sole_user(self, value: Value, name: str) -> Op | None:
        users = self.users[value]
        return users[0] if len(users) == 1 and users[0].name == name else None

    def source(self, value: Value) -> Value:
        """What a value is a copy of, if the same one comes by every path. The join may vanish."""
        paths = set(self.incoming.get(value, ()))
        return self.source(paths.pop()) if len(paths) == 1 else value

    def live_uses(self, value: Value) -> int:
        """How many uses of the value are left once dead code is dropped."""
        users = (op for op in self.users[value] if op.kind not in Kind.CONTROL | Kind.EXIT)
        computed = (op.kind in Kind.EFFECT or bool(self._needed & {*op.results}) for op in users)
        handed_on = (
            value in paths for join, paths in self.incoming.items() if join in self._needed
        )
        return sum(computed) + sum(handed_on)

    @cached_property
    def _needed(self) -> set[Value]:
        roots = [value for op in self.ops if op.kind in Kind.EFFECT for value in op.inputs]
        roots += [
            value for op in self.ops if op.kind in Kind.CONTROL for value in control_inputs(op)
        ]
        return self._flow.ancestors(roots)

    def precedes(self, value: Value, op: Op) -> bool:
        """For a value that is in scope somewhere after `op`, whether it is at `op` too."""
        producer = self.producer.get(value)
        if producer is None or self.bits(value) is not None:  # a literal can stand anywhere
            return True
        return self.position[producer] < self.position[op]

    def results_after(self, op: Op, kinds: Kind) -> list[Value]:
        """The first result of each of the next few ops, as long as they are of these kinds."""
        following = self.ops[self.position[op] + 1 : self.position[op] + 6]
        return [each.results[0] for each in takewhile(lambda each: each.kind in kinds, following)]

    def unbroadcast(self, value: Value) -> Value:
        """The value from before the steps that cuTile takes by itself to match shapes."""
        if op := self.made(value, "broadcast"):
            value = op.operand("x")
        if (op := self.made(value, "reshape")) and op not in self.absorbed:
            old, new = op.operand("x").type.shape, value.type.shape
            if new == (1,) * (len(new) - len(old)) + old:
                return op.operand("x")
        return value

    def bits(self, value: Value) -> int | None:
        """The bits of a constant whose elements are all the same, and None for any other value."""
        op = self.made(self.unbroadcast(value), "constant")
        found = literals.elements(op.attrs["value"], op.type) if op else []
        return found[0] if len(found) == 1 else None

    def number(self, value: Value) -> Any:
        bits = self.bits(value)
        dtype = literals.dtype_name(value.type.element) if bits is not None else ""
        return None if bits is None else literals.number(bits, dtype)

    def plain(self, value: Value) -> Value | int:
        """An integer without its broadcasts and widening. Equal results mean equal numbers."""
        value = self.unbroadcast(value)
        if (op := self.made(value, "exti")) and op.attrs["signed"]:
            return self.plain(op.operand("x"))
        number = self.number(value)
        return value if number is None else number

    def match(self, pattern: Any, value: Value, found: dict[str, Value]) -> bool:
        """A pattern is a constant, a name to put in `found`, or an op and its operands' patterns.

        A comparison is named with its predicate, as in "cmpi lt".
        """
        if isinstance(pattern, str):
            first = found.setdefault(pattern, value)
            bits = self.bits(value)
            return first is value or (bits is not None and bits == self.bits(first))
        if not isinstance(pattern, tuple):
            return repr(self.number(value)) == repr(pattern)
        name, _, predicate = pattern[0].partition(" ")
        op = self.made(value, name)
        if op is None or op.attrs.get("predicate", "") != predicate:
            return False
        if op.attrs.get("ordered") == (predicate == "ne"):  # cuTile's only unordered one is !=
            return False
        return all(self.match(*pair, found) for pair in zip(pattern[1:], op.inputs, strict=True))
