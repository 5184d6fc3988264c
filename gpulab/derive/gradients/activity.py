"""Which values lie on a path from an input to an output, and so need a gradient."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from gpulab.derive.gradients.rules import ELEMENTWISE
from gpulab.derive.gradients.terms import is_float
from gpulab.tileir.dataflow import Dataflow, carried, exits_of, initial
from gpulab.tileir.effects import accesses
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.arithmetic import modulo_of
from gpulab.tileir.printer.facts import Facts

WRITES = Kind.STORE | Kind.UPDATE
# The operands that an op passes on unscaled.
_SUMMANDS = {"addf": ("x", "y"), "subf": ("x",), "fma": ("z",), "mmaf": ("acc",)}


class Activity:
    """`values` are those that get a gradient, and `loads` are the loads of inputs among them.

    `inputs` are places among the program's parameters. Everything that the program writes counts as
    an output. The factors of `products` get no gradient here, since other kernels compute theirs.
    """

    def __init__(
        self, program: Program, inputs: Collection[int], products: Collection[Op] = ()
    ) -> None:
        self.program, self.products = program, products
        self.flow, self.facts = Dataflow(program), Facts(program)
        writes = program.body.find(WRITES)
        useful = self.flow.ancestors((op.operand("value") for op in writes), self._sources)
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for value in useful:
            for source in self._sources(value):
                self._users[source].append(value)
        self.loads = [
            op
            for op, access in accesses(program).items()
            if op.kind is Kind.LOAD and op.results[0] in useful and is_float(op.results[0])
            if any(parameter in inputs for parameter in access.parameters)
        ]
        roots = [op.results[0] for op in (*self.loads, *products)]
        roots += (program.body.parameters[place] for place in inputs)
        self.values = self.descendants(useful.intersection(roots))

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        return self.flow.ancestors(values, self._users.__getitem__)

    def may_be_masked(self, product: Op) -> bool:
        """Whether a later select or masked write may leave out a part of the product."""
        later = self.descendants(product.results)
        masked = (op for op in self.program.body.find(WRITES) if "mask" in op.operands)
        chosen = (op for op in map(self.facts.producer.get, later) if op and op.kind is Kind.SELECT)
        return any(chosen) or any(op.operand("value") in later for op in masked)

    def meant(self, op: Op) -> Op:
        """The op whose rule and operands count: for the last op of a `%`, its remainder."""
        return (op.kind is Kind.SELECT and modulo_of(self.facts, op.results[0])) or op

    def _sources(self, value: Value) -> Sequence[Value]:
        """The values to which this one passes its gradient back.

        Integers count too, so that a bit cast on the way can be found and refused.
        """
        op = self.flow.producer.get(value)
        if op is None or op.kind in Kind.CONTROL:
            return self.flow.sources[value]
        if op.attrs.get("settled"):
            return ()
        op = self.meant(op)
        if op.kind in Kind.MEMORY:
            return op.operands.get("padding", ())
        if op.kind in Kind.FOLD:
            return [x for x in self.flow.sources[value] if is_float(x) == is_float(value)]
        if op in self.products:
            return op.operands["acc"]
        if ELEMENTWISE.get(op.name, True) is None:
            return ()
        return op.inputs[op.kind is Kind.SELECT : op.info.moves or None]

    def holds(self, op: Op) -> bool:
        """Whether the op, or one inside it, has anything to do in the backward pass."""
        return any(
            each.kind in WRITES or not self.values.isdisjoint(each.results) for each in op.walk()
        )

    def taken_by(self, ops: Sequence[Op]) -> list[Value]:
        """The values from outside these ops that get a gradient from inside them."""
        inner = [each for op in ops for each in op.walk()]
        own = {value for op in inner for value in op.results}
        own.update(value for op in inner for region in op.regions for value in region.parameters)
        used = dict.fromkeys(value for op in inner for value in op.inputs)
        return [value for value in used if value in self.values and value not in own]

    def is_sum(self, loop: Op, place: int) -> bool:
        """Whether a loop only adds to this variable. Its gradient is then the same in every turn."""
        links = self._links(last_values(loop)[place], carried(loop)[place])
        if links is None:
            return False
        links.add((loop.regions[0].ops[-1], last_values(loop)[place]))
        return len(links) == sum(self.flow.uses[value] for value in {value for _, value in links})

    def _links(self, total: Value, start: Value) -> set[tuple[Op, Value]] | None:
        """Each partial sum on the way from `start` to `total`, with the op that uses it."""
        op = self.flow.producer.get(total)
        if total is start or op is None:
            return set() if total is start else None

        def through(user: Op, value: Value) -> set[tuple[Op, Value]] | None:
            found = self._links(value, start)
            return None if found is None else found | {(user, value)}

        place = op.results.index(total)
        if op.kind is Kind.IF:
            sides = [through(exit, exit.inputs[place]) for exit in exits_of(op)]
            return set().union(*filter(None, sides)) if all(sides) else None
        if op.kind is Kind.FOR:
            return through(op, initial(op)[place]) if self.is_sum(op, place) else None
        ways = (through(op, op.operand(name)) for name in _SUMMANDS.get(op.name, ()))
        return next(filter(None, ways), None)

    def kept(self, loop: Op) -> list[int]:
        """The places of the loop's variables that aren't sums."""
        return [i for i in range(len(loop.results)) if not self.is_sum(loop, i)]

    def changing(self, loop: Op) -> list[int]:
        """The places of the loop's variables whose gradients change from turn to turn."""
        return [i for i in self.kept(loop) if carried(loop)[i] in self.values]


def last_values(loop: Op) -> tuple[Value, ...]:
    """What the body of a loop with no jumps hands to the next turn."""
    return loop.regions[0].ops[-1].inputs
