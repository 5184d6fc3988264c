"""The layout in which each tile is cheapest to have. A poor choice costs time, and no more."""

from collections.abc import Iterable, Mapping
from enum import IntEnum

from gpulab.backends.webgpu.threads.bindings import MemoryRoute
from gpulab.backends.webgpu.threads.layouts import RUN_BITS, TileLayout, axis_bits, log2
from gpulab.backends.webgpu.threads.moves import PLACES
from gpulab.tileir import Kind, Op, TileType, Value
from gpulab.tileir.dataflow import Dataflow, carried


class _Strength(IntEnum):
    FOLD = 1
    LOAD = 2
    RUNS = 3
    PRODUCT = 4


def product_layout(tile: TileType, thread_bits: int) -> TileLayout:
    """A thread gets a patch that is nearly square, so that it reads the fewest operands."""
    *batch, rows, columns = (list(bits) for bits in axis_bits(tile.shape))
    batch_bits = [place for bits in batch for place in bits][:thread_bits]
    down = across = 0
    for _ in range(min(thread_bits - len(batch_bits), len(rows) + len(columns))):
        rows_left, columns_left = len(rows) - down, len(columns) - across
        if rows_left and (rows_left >= columns_left or columns_left <= RUN_BITS):
            down += 1
        else:
            across += 1
    run = min(RUN_BITS, len(columns) - across)
    rows, columns = rows[:down], columns[run : run + across]
    # Four neighbours form a square. An NVIDIA GPU then serves their reads in half the cycles.
    order = [*rows[:1], *columns, *rows[1:], *batch_bits, *[None] * thread_bits]
    return TileLayout(log2(tile.size), tuple(order[:thread_bits]))


class Preferences:
    """Loads and products have layouts of their own, which flow to what is computed from them."""

    def __init__(self, flow: Dataflow, routes: Mapping[Op, MemoryRoute], thread_bits: int) -> None:
        self._flow, self._routes, self._thread_bits = flow, routes, thread_bits
        self._best: dict[Value, tuple[_Strength, TileLayout]] = {}
        while sum(map(self._improve, flow.ops)):
            pass

    def of(self, *values: Value) -> TileLayout | None:
        """For tiles of one size."""
        found = self._strongest(values)
        return found[1] if found else None

    def layout(self, *values: Value) -> TileLayout:
        return self.of(*values) or TileLayout.plain(values[0].type.size, self._thread_bits)

    def _strongest(self, values: Iterable[Value]) -> tuple[_Strength, TileLayout] | None:
        known = (self._best[value] for value in values if value in self._best)
        return max(known, key=lambda each: each[0], default=None)

    def _improve(self, op: Op) -> bool:
        improved = False
        for value in (*(carried(op) if op.kind in Kind.LOOP else ()), *op.results):
            found = self._find(op, value) if value.type.size > 1 else None
            if found and (value not in self._best or found[0] > self._best[value][0]):
                self._best[value], improved = found, True
        return improved

    def _find(self, op: Op, value: Value) -> tuple[_Strength, TileLayout] | None:
        if op.kind is Kind.MATMUL:
            return _Strength.PRODUCT, product_layout(value.type, self._thread_bits)
        if op.kind in Kind.CONTROL:
            return self._strongest(self._flow.sources[value])
        if route := self._routes.get(op):
            given = None if "view" in op.attrs else self._strongest(op.inputs)
            claim = _Strength.RUNS if route.run_bits else _Strength.LOAD
            return given or (claim, route.layout(self._thread_bits))
        if op.kind in Kind.FOLD:
            claim, layout = self._strongest(op.inputs) or (_Strength.FOLD, self.layout(*op.inputs))
            folded = axis_bits(op.inputs[0].type.shape)[op.attrs["axis"]]
            return claim, layout.without(folded if op.kind is Kind.REDUCE else ())
        if op.name not in PLACES:
            return self._strongest(op.inputs)
        grows = value.type.size > op.inputs[0].type.size
        if grows and op.kind is Kind.SUBTILE:  # a part is put into a whole
            return self._best.get(op.inputs[1])
        if not (found := self._best.get(op.inputs[0])) or is_broadcast(op):
            return None
        layout = found[1].moved(log2(value.type.size), PLACES[op.name](op))
        return found[0], layout.keeping() if grows else layout


def is_broadcast(op: Op) -> bool:
    return op.kind is Kind.SHAPE and op.info.moves == 1 and op.type.size > op.inputs[0].type.size
