"""Matrix products. The operands go to workgroup memory, and each thread sums a patch of the result.

An index here has the result's bits, and then those of the depth. The depth's lowest bits are written
out, the next ones count the steps of a loop, and the rest count the parts that fit in the memory.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.code import (
    Assign,
    Barrier,
    Body,
    Jump,
    Memory,
    Repeat,
    When,
    Write,
    declare,
    guarded,
    load,
    pinned,
    read,
)
from gpulab.backends.webgpu.threads.interface import RUN
from gpulab.backends.webgpu.threads.layouts import (
    RUN_BITS,
    Index,
    TileLayout,
    axis_bits,
    bits_of,
    log2,
    number_of,
    picked,
)
from gpulab.backends.webgpu.threads.nodes import WIDTHS, ZERO, Expr, apply, part, select, vector
from gpulab.backends.webgpu.threads.tiles import TileValues
from gpulab.errors import CompileError
from gpulab.tileir import Op

_MOST_WRITTEN_OUT = 256  # multiplications in one turn of the loop, unless one step has more
_BANK_VECTORS = 8


class _Staged:
    """One operand, and where it lies in workgroup memory: in a row of vectors for each step.

    A step is `RUN` elements of the depth. `together` are the bits that differ within a vector, and
    `row` those that pick a vector in its row.
    """

    def __init__(self, tiles: TileValues, op: Op, name: str, result: TileLayout) -> None:
        self.tiles, self.value = tiles, op.operand(name)
        self.signed = op.attrs.get("signed" if name == "x" else "signed_rhs")
        *batch, rows, columns = axis_bits(op.type.shape)
        depth = range(result.bits, result.bits + log2(op.operand("x").type.shape[-1]))
        axes = [*batch, *((rows, depth) if name == "x" else (depth, columns))]
        pairs = zip(axes[::-1], self.value.type.shape[::-1], strict=False)
        self.bits = [place for bits, length in pairs for place in bits[: log2(length)]]
        layout = tiles.preferences.layout(self.value)
        lowest = set(range(RUN_BITS))
        by_columns = name == "y" and lowest <= set(columns) - {*result.threads, *layout.threads}
        self.together = list(columns[:RUN_BITS] if by_columns else depth[:RUN_BITS])
        self.layout = layout.keeping([self.bits.index(place) for place in self.together])
        row = [p for p in self.bits if p not in (*self.together, *depth[RUN_BITS:])]
        # Threads that are neighbours read vectors that are, and so from different banks.
        self.row = sorted(row, key=lambda p: (*result.threads, p).index(p))
        self.steps = depth[RUN_BITS:]

    def pitch(self, steps: int) -> int:
        """The vectors from one row to the next, padded so that writes fall in different banks."""
        return 2 ** len(self.row) + (steps > 1) * max(_BANK_VECTORS // steps, 1)

    def write(self, memory: Memory, start: int, steps: int, turn: Expr) -> Body:
        tiles, inner = self.tiles, self.steps[: log2(steps)]
        weights = [1 << n for n in range(len(self.row))]
        weights += [self.pitch(steps) << n for n in range(len(inner))]
        writes: dict[Expr, Body] = defaultdict(list)
        for own in self.layout.indices(tiles.thread):
            at = dict(zip(self.bits, own, strict=True))
            if 1 in map(at.get, self.together):
                continue
            runs = (
                dict(zip(self.together, bits_of(n, RUN_BITS), strict=False)) for n in range(RUN)
            )
            parts = [self._element(tuple((at | run).values()), memory.type) for run in runs]
            address = number_of(tuple(at[place] for place in (*self.row, *inner)), weights)
            its_turn = number_of(tuple(at[place] for place in self.steps[len(inner) :])).eq(turn)
            writes[its_turn].append(Write(memory, address + start, vector(parts)))
        first = self.layout.is_first(tiles.thread)
        return [each for now, body in writes.items() for each in guarded(first & now, body)]

    def _element(self, index: Index, type: str) -> Expr:
        x = self.tiles[self.value](index)
        if self.signed is not None:
            x = narrow.integer(x, self.value.type.element, self.signed)
        return x.to(type)

    def reader(self, memory: Memory, start: Expr) -> Callable[[Index], Expr]:
        body = self.tiles.body

        @cache
        def item(row: Index) -> Expr:
            return load(body, memory, number_of(row) + start, "ab"[self.bits[:1] == [0]])

        return lambda at: part(
            item(picked(at, self.row)), number_of(picked(at, self.together)).value
        )


def _repeated(
    tiles: TileValues, count: int, sums: list[Expr], turn: Callable[[Expr, list[Expr]], list[Expr]]
) -> list[Expr]:
    """The sums after `count` turns of a loop in the shader. `turn` gets its number and the sums."""
    if count == 1:
        return turn(ZERO, sums)
    counter = declare(tiles.body, "turn", ZERO)
    variables = [declare(tiles.body, "sum", each) for each in sums]
    with tiles.inside([]) as body:
        number = read(body, counter)
        body += map(Assign, variables, turn(number, [read(body, each) for each in variables]))
        body += [When(number.eq(count - 1), [Jump("break")]), Assign(counter, number + 1)]
    tiles.body.append(Repeat(body))
    return [read(tiles.body, each) for each in variables]


def lower_product(tiles: TileValues, op: Op) -> None:
    [value], layout = op.results, tiles.preferences.layout(*op.results)
    type, indices = narrow.TYPES[value.type.element], layout.indices(tiles.thread)
    x, y = (_Staged(tiles, op, name, layout) for name in "xy")
    depth = op.operand("x").type.shape[-1]
    steps = _steps_that_fit(tiles, op, x, y, RUN * WIDTHS[type] // 8)
    y_start = steps * x.pitch(steps)
    memory = tiles.group.memory(f"factors_{type}", type, y_start + steps * y.pitch(steps), RUN)
    together = min(steps, max(_MOST_WRITTEN_OUT // (RUN * len(indices)), 1))

    def add_steps(turn: Expr, sums: list[Expr]) -> list[Expr]:
        for step in range(together):
            left, right = (
                each.reader(memory, turn * (together * pitch) + (start + step * pitch))
                for each, start, pitch in ((x, 0, x.pitch(steps)), (y, y_start, y.pitch(steps)))
            )
            for k in range(min(depth, RUN)):
                places = [index + bits_of(k, RUN_BITS) for index in indices]
                sums = list(map(_multiply_add, map(left, places), map(right, places), sums))
            sums = [pinned(tiles.body, each, "sum") for each in sums] if together > 1 else sums
        return sums

    def add_part(turn: Expr, sums: list[Expr]) -> list[Expr]:
        writes = x.write(memory, 0, steps, turn) + y.write(memory, y_start, steps, turn)
        tiles.body += [Barrier(), *writes, Barrier()]
        return _repeated(tiles, steps // together, sums, add_steps)

    given, parts = tiles.nodes(op.operand("acc"), layout), 2 ** len(x.steps) // steps
    if type == "i32":
        sums = list(map(_saturated, _repeated(tiles, parts, [ZERO] * len(given), add_part), given))
    else:
        sums = [
            narrow.rounded(s, value.type.element) for s in _repeated(tiles, parts, given, add_part)
        ]
    tiles.give(value, tiles.held(layout, sums, tiles.names.of_result(value)))


def _steps_that_fit(tiles: TileValues, op: Op, x: _Staged, y: _Staged, vector_bytes: int) -> int:
    steps, room = 2 ** len(x.steps), tiles.group.stage_bytes
    while (needed := steps * (x.pitch(steps) + y.pitch(steps)) * vector_bytes) > room:
        if steps == 1:
            raise CompileError(
                f"A product of shape {op.type.shape} needs {needed:,} B of workgroup memory, and "
                f"this adapter leaves it {room:,} B. Use fewer rows or columns in a tile.",
                op.location,
            )
        steps //= 2
    return steps


def _multiply_add(x: Expr, y: Expr, total: Expr) -> Expr:
    return total + x * y if total.type == "i32" else apply("fma", x, y, total)


def _saturated(x: Expr, y: Expr) -> Expr:
    """As the tensor cores add integers."""
    total = x + y
    return select(((x ^ total) & (y ^ total)) < 0, (x >> 31) ^ 2**31 - 1, total)
