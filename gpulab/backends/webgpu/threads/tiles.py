"""The tiles of the program that is being lowered, and when their elements are computed.

An element is computed when a later op asks for it, in whatever layout that op has. So an index, a
mask or a load needs no exchange between threads. A tile that would be costly to compute twice is
held in one layout instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from gpulab.backends.webgpu.threads.code import Body, pinned
from gpulab.backends.webgpu.threads.exchange import Held, Workgroup
from gpulab.backends.webgpu.threads.layouts import Elements, Index, TileLayout
from gpulab.backends.webgpu.threads.nodes import Expr
from gpulab.backends.webgpu.threads.preferences import Preferences, is_broadcast
from gpulab.tileir import Kind, Op, Program, Value
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.printer.user_names import UserNames

# A tile's cost is the longest chain of ops behind it, in which a load counts as `_LOAD_COST`.
# A tile that costs no more than `_CHEAP` is computed again for each layout that asks for it.
_CHEAP, _LOAD_COST = 40, 30


class TileValues:
    """The elements of each value that has been lowered. New code goes to the end of `body`."""

    def __init__(self, program: Program, group: Workgroup, preferences: Preferences) -> None:
        self.group, self.thread, self.preferences = group, group.thread, preferences
        self.body: Body = []
        self.names = UserNames(Facts(program))
        self._elements: dict[Value, Elements] = {}
        self._costs: dict[Value, int] = {}

    def __getitem__(self, value: Value) -> Elements:
        return self._elements[value]

    def scalar(self, value: Value) -> Expr:
        return self[value](())

    def nodes(self, value: Value, layout: TileLayout) -> list[Expr]:
        return list(map(self[value], layout.indices(self.thread)))

    @contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        outer, self.body = self.body, body
        yield body
        self.body = outer

    def held(self, layout: TileLayout, nodes: Sequence[Expr], name: str | None = None) -> Held:
        return Held(self.group, self.body, layout, nodes, name)

    def give(self, value: Value, elements: Elements, cost: int = _CHEAP) -> None:
        self._elements[value], self._costs[value] = elements, cost * (value.type.size > 1)

    def alias(self, values: Sequence[Value], sources: Sequence[Value]) -> None:
        for value, source in zip(values, sources, strict=True):
            self.give(value, self[source], self._costs[source])

    def give_scalar(self, value: Value, node: Expr) -> None:
        self.give(value, lambda index: node)

    def holds_before(self, op: Op) -> bool:
        """Whether the op's first operand must be held where the op stands.

        Where it was made, an extract's position may not be known yet. And before a broadcast, the
        smaller tile is the one to exchange.
        """
        first = op.inputs[0]
        if op.kind is Kind.SUBTILE and op.type.size < first.type.size:
            return any(self.scalar(number).known is None for number in op.inputs[1:])
        return is_broadcast(op) and self._costs[first] > (_LOAD_COST + _CHEAP) // 2

    def define(self, op: Op, compute: Elements) -> None:
        """Gives the op's one result the elements that `compute` makes, and holds them if costly.

        Its code goes to the op's own place, whenever it is asked for.
        """
        [value], body = op.results, self.body
        name = self.names.of_result(value)
        if value.type.size == 1:
            node = compute(())
            self.give_scalar(value, pinned(body, node, name) if name else node)
            return
        costs = [self._costs[each] for each in op.inputs]
        # An op that joins two tiles may ask both for each element, so a chain of them doubles the work.
        cost = (sum(costs) if op.info.moves > 1 else max(costs, default=0)) + 1
        if op.kind is Kind.LOAD:
            cost = max(cost, _LOAD_COST)
        elif is_broadcast(op) and self.holds_before(op):
            cost = _LOAD_COST
        # A move computes nothing, and 64-bit indices are better made anew from 32-bit ones.
        patient = op.kind in Kind.MOVE or value.type.element == "i64"
        if cost > _CHEAP * (1 + patient):
            layout = self.preferences.layout(value)
            nodes = list(map(compute, layout.indices(self.thread)))
            self.give(value, self.held(layout, nodes, name))
            return

        def named(index: Index) -> Expr:
            return pinned(body, compute(index), name)

        self.give(value, cache(named if name else compute), cost)
