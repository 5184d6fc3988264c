"""Where each value of a program comes from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from gpulab.tileir.ir import Op, Program, Region, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.table import OPS


def carried(loop: Op) -> tuple[Value, ...]:
    """The parameters that a loop's `continue` sets."""
    return loop.regions[0].parameters[loop.kind is Kind.FOR :]


def initial(loop: Op) -> tuple[Value, ...]:
    """The first values of `carried(loop)`. A `for` has its start, stop and step before them."""
    return loop.operands["values"][3 if loop.kind is Kind.FOR else 0 :]


def exits_of(op: Op) -> Iterator[Op]:
    """The ops that hand values to `op` from inside its regions."""

    def search(region: Region, kinds: Kind) -> Iterator[Op]:
        for inner in region.ops:
            if inner.kind in kinds:
                yield inner
            elif inner.kind is Kind.IF and kinds is not Kind.YIELD:
                for branch in inner.regions:
                    yield from search(branch, kinds)

    for region in op.regions:
        yield from search(
            region, Kind.CONTINUE | Kind.BREAK if op.kind in Kind.LOOP else Kind.YIELD
        )


def break_flag(loop: Op) -> Value | None:
    """The loop variable that stands for a `break` in a `for`, if there is one.

    cuTile writes such a loop as one whose turns do nothing once that variable is set.
    """
    first = next((op for op in loop.regions[0].ops if op.kind is not Kind.CONSTANT), None)
    if first and first.kind is Kind.IF and first.inputs[0] in carried(loop):
        skip = first.regions[0].ops[0]
        if skip.kind is Kind.CONTINUE and skip.inputs == carried(loop):
            return first.inputs[0]
    return None


class Dataflow:
    """A program's `ops` at every depth but for advice, and each value's `producer` and `uses`."""

    def __init__(self, program: Program) -> None:
        self.ops = [op for op in program.body.walk() if op.kind not in Kind.ADVICE]
        self.producer = {value: op for op in self.ops for value in op.results}
        self.uses = Counter(value for op in self.ops for value in op.inputs)

    def operands_of(self, value: Value, name: str, **attrs: object) -> tuple[Value, ...]:
        """The operands of the op that makes `value`, or () unless it has this name and `attrs`."""
        op = self.producer.get(value)
        wanted = OPS[name]  # a misspelt name raises
        return op.inputs if op and op.info is wanted and attrs.items() <= op.attrs.items() else ()

    @cached_property
    def sources(self) -> dict[Value, list[Value]]:
        """The values that each value is computed or copied from."""
        sources: dict[Value, list[Value]] = defaultdict(list)

        def copy(origins: Iterable[Value], targets: Iterable[Value]) -> None:
            for origin, target in zip(origins, targets, strict=True):
                sources[target].append(origin)

        for op in self.ops:
            if op.kind in Kind.LOOP:
                copy(initial(op), carried(op))
                for exit in exits_of(op):
                    copy(exit.inputs, op.results if exit.kind is Kind.BREAK else carried(op))
                if op.kind is Kind.FOR:
                    copy(carried(op), op.results)
                    sources[op.regions[0].parameters[0]] += op.inputs[:3]
            elif op.kind is Kind.IF:
                for exit in exits_of(op):
                    copy(exit.inputs, op.results)
            else:
                for result in op.results:
                    sources[result] += [value for inner in op.walk() for value in inner.inputs]
        return sources

    def ancestors(
        self, values: Iterable[Value], sources: Callable[[Value], Iterable[Value]] | None = None
    ) -> set[Value]:
        """`values` and all that they come from, by `sources` if it is given."""
        found = set(values)
        pending = list(found)
        while pending:
            value = pending.pop()
            new = set(sources(value) if sources else self.sources[value]) - found
            found |= new
            pending += new
        return found
