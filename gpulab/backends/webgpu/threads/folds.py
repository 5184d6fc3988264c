"""Reductions and scans, as steps that each take in a few bits of the axis."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache

from gpulab.backends.webgpu.threads.constants import constant_elements
from gpulab.backends.webgpu.threads.layouts import Index, TileLayout, axis_bits, changed, is_set
from gpulab.backends.webgpu.threads.nodes import Expr, select
from gpulab.backends.webgpu.threads.scalars import ELEMENTWISE
from gpulab.backends.webgpu.threads.tiles import TileValues
from gpulab.errors import CompileError
from gpulab.tileir import Kind, Op

Row = Sequence[Expr]  # one element of each of the tiles that are folded together
_MOST_THREAD_BITS = 4  # in one step, a thread reads the results of up to 16


def _combiner(tiles: TileValues, op: Op) -> Callable[[Row, Row], Row]:
    region = op.regions[0]
    *steps, last = (each for each in region.ops if each.kind not in Kind.ADVICE)

    def combine(left: Row, right: Row) -> Row:
        known = dict(
            zip(region.parameters, itertools.chain(*zip(left, right, strict=True)), strict=True)
        )

        def operands(step: Op) -> list[Expr]:
            return [known[x] if x in known else tiles.scalar(x) for x in step.inputs]

        for step in steps:
            if step.kind is Kind.CONSTANT:
                result = constant_elements(step)(())
            elif step.kind in Kind.ELEMENTWISE | Kind.SHAPE and step.type.size == 1:
                rule = ELEMENTWISE.get(step.name, lambda op, x: x)
                result = rule(step, *operands(step))
            else:
                raise CompileError(
                    "On WebGPU, the function of a reduction or a scan may only compute with "
                    "scalars. Do the rest before it.",
                    step.location,
                )
            known[step.results[0]] = result
        return operands(last)

    return combine


def _next_bits(layout: TileLayout, bits: list[int], in_order: bool) -> list[int]:
    """Those of the axis's `bits` that the next step folds: all of registers, or all of threads.

    Registers come first where the order is free, since they need no other thread.
    """
    if not in_order:
        bits = sorted(bits, key=layout.threads.__contains__)
    of_threads, run = next(itertools.groupby(bits, layout.threads.__contains__))
    alike = list(run)
    steps = -(-len(alike) // _MOST_THREAD_BITS) if of_threads else 1
    return alike[: -(-len(alike) // steps)]


def _with_bits(index: Index, places: list[int], number: int) -> Index:
    bits = list(index)
    for count, place in enumerate(places):
        bits.insert(place, number >> count & 1)
    return tuple(bits)


def lower_reduce(tiles: TileValues, op: Op) -> None:
    layout, combine = tiles.preferences.layout(*op.inputs), _combiner(tiles, op)
    held = [tiles.held(layout, tiles.nodes(value, layout)) for value in op.inputs]
    axis, steps = axis_bits(op.inputs[0].type.shape)[op.attrs["axis"]], op.regions[0].ops
    in_order = len(steps) != 2 or not steps[0].info.fold  # a function of the user's may not commute
    left = list(axis)
    while left:
        places = _next_bits(layout, left, in_order)
        left, across = left[: -len(places)], places[0] in layout.threads
        layout = layout.without(places)
        if across and len(layout.registers) > 1:  # the threads share the rows out
            layout = layout.keeping()
        results = []
        for index in layout.indices(tiles.thread):
            sources = (_with_bits(index, places, n) for n in range(2 ** len(places)))
            rows: list[Row] = [[tile(source) for tile in held] for source in sources]
            while len(rows) > 1:
                rows = list(map(combine, rows[0::2], rows[1::2]))
            results += rows
        held = _hold(tiles, op, layout, results, last=not left)
    for value, tile in zip(op.results, held, strict=True):
        tiles.give(value, tile)


def lower_scan(tiles: TileValues, op: Op) -> None:
    """Each step gives the later half of every span the total of its earlier half."""
    layout, combine = tiles.preferences.layout(*op.inputs), cache(_combiner(tiles, op))
    held = [tiles.held(layout, tiles.nodes(value, layout)) for value in op.inputs]
    axis, early = axis_bits(op.inputs[0].type.shape)[op.attrs["axis"]], int(op.attrs["reverse"])
    for place in axis:
        end_of_early = dict.fromkeys(range(axis.start, place), 1 - early) | {place: early}
        results: list[Row] = []
        for index in layout.indices(tiles.thread):
            own = tuple(tile(index) for tile in held)
            if index[place] != early:
                total = tuple(tile(changed(index, end_of_early)) for tile in held)
                late = ~is_set(index[place]) if early else is_set(index[place])
                own = tuple(map(select, itertools.repeat(late), combine(total, own), own))
            results.append(own)
        held = _hold(tiles, op, layout, results, last=place == axis[-1])
    for value, tile in zip(op.results, held, strict=True):
        tiles.give(value, tile)


def _hold(tiles: TileValues, op: Op, layout: TileLayout, rows: list[Row], last: bool) -> list:
    names = (tiles.names.of_result(value) if last else None for value in op.results)
    columns = zip(zip(*rows, strict=True), names, strict=True)
    return [tiles.held(layout, nodes, name) for nodes, name in columns]
