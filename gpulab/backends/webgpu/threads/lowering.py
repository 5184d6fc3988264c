"""Takes a program's ops in order. Branches and loops are the same for all threads of a block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.threads import atomics, folds, narrow, products, refusals, transfers
from gpulab.backends.webgpu.threads.bindings import routes_of
from gpulab.backends.webgpu.threads.code import (
    Assign,
    Barrier,
    Body,
    Jump,
    Memory,
    Repeat,
    Section,
    ThreadCode,
    When,
    declare,
    read,
)
from gpulab.backends.webgpu.threads.constants import constant_elements, iota_elements
from gpulab.backends.webgpu.threads.exchange import Workgroup
from gpulab.backends.webgpu.threads.interface import Failure, Signature
from gpulab.backends.webgpu.threads.layouts import log2
from gpulab.backends.webgpu.threads.moves import MOVES
from gpulab.backends.webgpu.threads.nodes import WIDTHS, Expr, apply, constant, join, low, select
from gpulab.backends.webgpu.threads.preferences import Preferences
from gpulab.backends.webgpu.threads.pruning import prune
from gpulab.backends.webgpu.threads.reports import Reports
from gpulab.backends.webgpu.threads.scalars import ELEMENTWISE
from gpulab.backends.webgpu.threads.tiles import TileValues
from gpulab.tileir import Kind, Op, Program, Region, Value
from gpulab.tileir.dataflow import Dataflow, break_flag, carried, exits_of, initial
from gpulab.tileir.effects import accesses

_FEWEST_THREADS, _USUAL_THREADS = 32, 256
_GRID = {"get_tile_block_id": 0, "get_num_tile_blocks": 1}


def lower(
    program: Program, signature: Signature, capabilities: Capabilities
) -> tuple[ThreadCode, int, tuple[Failure, ...]]:
    """The code, the most elements that a thread has of one tile, and what it can report."""
    flow = Dataflow(program)
    largest = max((value.type.size for op in flow.ops for value in op.results), default=1)
    threads = _threads(program, largest, capabilities.threads)
    refusals.refuse_ops(program, flow, threads)
    lowering = _ThreadLowering(program, flow, signature, capabilities, threads)
    body, reports = lowering.region(program.body), lowering.reports
    prune(body)
    refusals.refuse_wide_types(body, capabilities)
    storage = lowering.storage + [reports.status] * bool(reports.failures)
    shared = list(lowering.tiles.group.memories.values())
    code = ThreadCode(signature.name, threads, lowering.uniforms, storage, shared, body)
    return code, -(-largest // threads), tuple(reports.failures)


def _threads(program: Program, largest: int, most: int) -> int:
    """The workgroup's size: a thread for each 4 elements of the largest tile, or 32 with a product.

    That is kept between 32 and 256, unless `num_worker_warps` sets it. It then grows, up to `most`,
    until a thread has at most 64 elements, or 128 with that hint.
    """
    each = 32 if program.body.find(Kind.MATMUL) else 4
    threads, crowded = min(max(largest // each, _FEWEST_THREADS), _USUAL_THREADS), 64
    if warps := program.hints.get("default", {}).get("num_worker_warps_per_cta"):
        threads, crowded = 32 * warps, 128
    return 2 ** log2(min(max(threads, largest // crowded), most))


class _Kept:
    """One element in variables. A 64-bit integer takes two, since an adapter may lack the type."""

    def __init__(self, body: Body, name: str, first: Expr) -> None:
        self.wide = first.type == "i64"
        self.variables = [declare(body, name, each) for each in self._parts(first)]

    def _parts(self, x: Expr) -> list[Expr]:
        return narrow.words_of(x) if self.wide else [x]

    def read(self, body: Body) -> Expr:
        parts = [read(body, variable) for variable in self.variables]
        return join(*parts) if self.wide else parts[0]

    def assigned(self, x: Expr) -> Body:
        return list(map(Assign, self.variables, self._parts(x)))


@dataclass
class _Join:
    """The variables that hold some values where paths meet, and the code that a path then runs."""

    values: Sequence[Value]
    variables: list[list[_Kept]]
    then: Body = field(default_factory=list)


class _ThreadLowering:
    def __init__(
        self,
        program: Program,
        flow: Dataflow,
        signature: Signature,
        capabilities: Capabilities,
        threads: int,
    ) -> None:
        self.flow, self.accesses = flow, accesses(program)
        self.storage, self.routes = routes_of(program, signature, capabilities, threads)
        kinds = {narrow.TYPES[op.type.element] for op in program.body.find(Kind.MATMUL)}
        group = Workgroup(threads, capabilities.workgroup_bytes, len(kinds))
        self.tiles = TileValues(program, group, Preferences(flow, self.routes, log2(threads)))
        names = "zero", "first_block", "blocks_x", "blocks_y", "blocks_z"
        self.uniforms = [Expr("uniform", "i32", value=name) for name in names]
        _, first, *blocks = self.uniforms
        x, y, z = (Expr("workgroup", "i32", value=axis) for axis in range(3))
        self.grid = [x + first, y, z], blocks
        for value, parameter in zip(program.body.parameters, signature.parameters, strict=True):
            self.tiles.give_scalar(value, self._uniform(parameter.name, value))
        loops = capabilities.cuts_loops and program.body.find(Kind.LOOP | Kind.MATMUL)
        self.reports = Reports(self.grid[0], loops[0] if loops else None)
        self.exits: dict[Kind, _Join] = {}
        # Each memory that was touched since the last barrier, and whether that was a write.
        self.unordered: set[tuple[Memory, bool]] = set()

    def _uniform(self, name: str, value: Value) -> Expr:
        type = narrow.TYPES[value.type.element]
        if type == "f32":
            self.uniforms.append(Expr("uniform", type, value=name))
            return self.uniforms[-1]
        names = [name, f"{name}_high"][: -(-WIDTHS[type] // 32)]
        self.uniforms += (words := [Expr("uniform", "i32", value=each) for each in names])
        return narrow.from_words(words, type)

    def region(self, region: Region) -> Body:
        body: Body = []
        for op in (op for op in region.ops if op.kind not in Kind.ADVICE):
            body.append(section := Section(op.location))
            with self.tiles.inside(section.body):
                next(rule for kinds, rule in _RULES.items() if op.kind in kinds)(self, op)
        return body

    def _elementwise(self, op: Op) -> None:
        rule, operands = ELEMENTWISE[op.name], [self.tiles[value] for value in op.inputs]
        self.tiles.define(op, lambda index: rule(op, *(each(index) for each in operands)))

    def _move(self, op: Op) -> None:
        tiles, first = self.tiles, op.inputs[0]
        operands = [tiles[value] for value in op.inputs]
        if tiles.holds_before(op):
            layout = tiles.preferences.layout(first)
            operands[0] = tiles.held(layout, tiles.nodes(first, layout))
        tiles.define(op, MOVES[op.name](op, *operands))

    def _grid(self, op: Op) -> None:
        for value, node in zip(op.results, self.grid[_GRID[op.name]], strict=True):
            self.tiles.give_scalar(value, node)

    def _tile_count(self, op: Op) -> None:
        view = op.attrs["view"]
        for value, axis, step in zip(op.results, view.order, view.steps, strict=True):
            length = low(self.tiles.scalar(op.operands["shape"][axis]))
            count = apply("udiv", length + (step - 1), length.like(step))
            self.tiles.give_scalar(value, count.to(narrow.TYPES[value.type.element]))

    def _memory(self, op: Op) -> None:
        """Adds a barrier where needed, so that a block sees its own accesses in order."""
        route, access = self.routes[op], self.accesses[op]
        if self.unordered & {(route.memory, True), (route.memory, not access.writes)}:
            self.tiles.body.append(Barrier("storage"))
            self.unordered = set()
        self.unordered |= self._touches([op])
        if op.kind is Kind.UPDATE:
            atomics.lower_update(self.tiles, op, route, access.result_used)
        else:
            lower = transfers.lower_load if op.kind is Kind.LOAD else transfers.lower_store
            lower(self.tiles, op, route)

    def _touches(self, ops: Iterable[Op]) -> set[tuple[Memory, bool]]:
        return {
            (self.routes[op].memory, self.accesses[op].writes) for op in ops if op in self.routes
        }

    def _assert(self, op: Op) -> None:
        layout = self.tiles.preferences.layout(*op.inputs)
        self.tiles.body += self.reports.assertion(op, self.tiles.nodes(op.inputs[0], layout))

    def _uniform_scalar(self, value: Value) -> Expr:
        """A scalar that decides a jump, in a form that a compiler can see is the same for all.

        WGSL allows a barrier only where control flow is provably uniform.
        """

        def varies(value: Value) -> bool:
            op = self.flow.producer.get(value)
            return value.type.size > 1 or (op in self.routes and self.routes[op].memory.writable)

        node = self.tiles.scalar(value)
        if any(map(varies, self.flow.ancestors([value]))):
            return self.tiles.group.agreed(self.tiles.body, node)
        return node

    def _join(self, values: Sequence[Value], first: Sequence[Value] = ()) -> _Join:
        tiles, variables = self.tiles, []
        for place, value in enumerate(values):
            layout, name = tiles.preferences.layout(value), tiles.names.of_join(value) or "value"
            zeros = [constant(0, narrow.TYPES[value.type.element])] * 2 ** len(layout.registers)
            nodes = tiles.nodes(first[place], layout) if first else zeros
            variables.append([_Kept(tiles.body, name, node) for node in nodes])
        return _Join(values, variables)

    def _take(self, meeting: _Join, values: Sequence[Value]) -> None:
        tiles = self.tiles
        for value, joined, variables in zip(values, meeting.values, meeting.variables, strict=True):
            nodes = [variable.read(tiles.body) for variable in variables]
            tiles.give(value, tiles.held(tiles.preferences.layout(joined), nodes))

    def _exit(self, op: Op) -> None:
        tiles = self.tiles
        if op.kind is Kind.RETURN:
            tiles.body += [*self.reports.before_return(), Jump("return")]
            return
        meeting = self.exits[op.kind]
        for value, joined, variables in zip(
            op.inputs, meeting.values, meeting.variables, strict=True
        ):
            nodes = tiles.nodes(value, tiles.preferences.layout(joined))
            for variable, node in zip(variables, nodes, strict=True):
                tiles.body += variable.assigned(node)
        tiles.body += meeting.then

    def _within(self, region: Region, exits: dict[Kind, _Join]) -> Body:
        outer, before = self.exits, set(self.unordered)
        self.exits = outer | exits
        body = self.region(region)
        self.exits, self.unordered = outer, before
        return body

    def _if(self, op: Op) -> None:
        condition, end = self._uniform_scalar(op.inputs[0]), self._join(op.results)
        branches = (self._within(each, {Kind.YIELD: end}) for each in op.regions)
        self.tiles.body.append(When(condition, *branches))
        self.unordered |= self._touches(op.walk())
        self._take(end, op.results)

    def _while(self, op: Op) -> None:
        *ops, last = op.regions[0].ops
        if last.kind is Kind.BREAK and list(exits_of(op)) == [last]:  # cuTile's form of a helper
            self.tiles.alias(carried(op), initial(op))
            self.tiles.body += self.region(Region((), ops))
            self.tiles.alias(op.results, last.inputs)
            return
        again, end = self._join(carried(op), initial(op)), self._join(op.results)
        again.then, end.then = [Jump("continue")], [Jump("break")]
        self.unordered |= self._touches(op.walk())
        with self.tiles.inside([]) as body:
            self._take(again, carried(op))
            body += self._within(op.regions[0], {Kind.CONTINUE: again, Kind.BREAK: end})
        self.tiles.body.append(Repeat(body))
        self._take(end, op.results)

    def _for(self, op: Op) -> None:
        tiles, counter = self.tiles, op.regions[0].parameters[0]
        start, stop, step = map(self._uniform_scalar, op.inputs[:3])
        before = lambda x, y: apply("ult" if op.attrs["unsigned"] else "lt", x, y)
        variable = _Kept(tiles.body, tiles.names.of_counter(op) or "turn", start)
        again = self._join(carried(op), initial(op))
        self.unordered |= self._touches(op.walk())
        with tiles.inside([]) as body:
            tiles.give_scalar(counter, now := variable.read(body))
            body.append(When(~before(now, stop), [Jump("break")]))
            self._take(again, carried(op))
            if flag := break_flag(op):
                body.append(When(self._uniform_scalar(flag), [Jump("break")]))
            # A step that wraps, or isn't positive, ends the loop: a shader must not hang.
            later = (
                now + step if step.known == 1 else select(before(now, now + step), now + step, stop)
            )
            again.then = [*variable.assigned(later), Jump("continue")]
            body += self._within(op.regions[0], {Kind.CONTINUE: again})
        tiles.body.append(Repeat(body))
        self._take(again, op.results)


_RULES: dict[Kind, Callable[[_ThreadLowering, Op], None]] = {
    Kind.ELEMENTWISE: _ThreadLowering._elementwise,
    Kind.MOVE | Kind.REPACK: _ThreadLowering._move,
    Kind.CONSTANT: lambda self, op: self.tiles.give(op.results[0], constant_elements(op), 0),
    Kind.IOTA: lambda self, op: self.tiles.define(op, iota_elements(op)),
    Kind.GRID: _ThreadLowering._grid,
    Kind.TILE_COUNT: _ThreadLowering._tile_count,
    Kind.MEMORY: _ThreadLowering._memory,
    Kind.MATMUL: lambda self, op: products.lower_product(self.tiles, op),
    Kind.REDUCE: lambda self, op: folds.lower_reduce(self.tiles, op),
    Kind.SCAN: lambda self, op: folds.lower_scan(self.tiles, op),
    Kind.ASSERT: _ThreadLowering._assert,
    Kind.IF: _ThreadLowering._if,
    Kind.FOR: _ThreadLowering._for,
    Kind.WHILE: _ThreadLowering._while,
    Kind.EXIT: _ThreadLowering._exit,
}
