"""Rewrites ops that have no gradient rule with ops that do, and `acc += x @ y` as one `mma`."""

import math
from collections.abc import Sequence
from itertools import permutations

from gpulab.derive.gradients.activity import Activity
from gpulab.derive.gradients.refusals import refusal
from gpulab.derive.gradients.rules import plain_fold
from gpulab.derive.gradients.terms import Term
from gpulab.tileir.ir import BITS, Op, Program, TileType, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import Rewriter, rewrite


def lowered(activity: Activity) -> Program:
    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if activity.values.isdisjoint(op.results):
            return None
        if op.kind in Kind.FOLD:
            length = op.inputs[0].type.shape[op.attrs["axis"]]
            return None if plain_fold(op) and length > 1 else _fold(b, op)
        if parts := _added_product(activity, op):
            return [b.op("mmaf", *(b.new[value] for value in parts))]
        return _scaled_product(b, op) if "x_scale" in op.operands else None

    return rewrite(activity.program, rule)


def _added_product(activity: Activity, op: Op) -> tuple[Value, ...] | None:
    """The operands of the `mma` that does the work of a loop's `acc += x @ y`."""
    facts, summands = activity.facts, activity.facts.made(op.results[0], "addf")
    alone = lambda value: len(facts.users[value]) == 1
    for total, value in permutations(summands.inputs if summands else (), 2):
        while facts.made(value, "ftof") and alone(value) and BITS[value.type.element] >= 16:
            value = facts.producer[value].inputs[0]
        product = facts.made(value, "mmaf")
        fits = alone(value) and value.type == total.type and total in facts.incoming
        if product and fits and facts.number(product.operand("acc")) == 0:
            return product.operand("x"), product.operand("y"), total
    return None


def _fold(b: Rewriter, op: Op) -> list[Value]:
    """Writes a reduction or a scan as a tree of elementwise ops.

    The tree keeps the elements in order, since the fold's function need not commute.
    """
    shape, axis = op.inputs[0].type.shape, op.attrs["axis"]
    before, length, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    tiles = [Term(b, value) for value in b.inputs(op)]
    for level in range(length.bit_length() - 1):
        run = 2**level if op.kind is Kind.SCAN else 1  # how many neighbours are folded already
        half = before * length // 2 ** (level + 1), 1, run * after
        pairs = [tile.reshaped((half[0], 2, half[2])) for tile in tiles]
        left, right = ([pair.part((0, side, 0), half) for pair in pairs] for side in (0, 1))
        if op.kind is Kind.REDUCE:
            tiles = _combined(b, op, left, right)
            continue
        reverse = op.attrs["reverse"]
        done, rest = (right, left) if reverse else (left, right)
        runs, last = (half[0], run, after), (0, 0 if reverse else run - 1, 0)
        totals = [x.reshaped(runs).part(last, (half[0], 1, after)).spread(runs) for x in done]
        rest = _combined(b, op, [total.reshaped(half) for total in totals], rest)
        halves = zip(*((rest, done) if reverse else (done, rest)), strict=True)
        tiles = [Term(b, b.op("cat", x.value, y.value, axis=1)) for x, y in halves]
    return [tile.reshaped(op.type.shape).value for tile in tiles]


def _combined(b: Rewriter, fold: Op, left: list[Term], right: list[Term]) -> list[Term]:
    """The fold's function, applied to whole tiles."""
    [region], shape = fold.regions, left[0].shape
    given = (tile.value for pair in zip(left, right, strict=True) for tile in pair)
    tiles = dict(zip(region.parameters, given, strict=True))

    def tile(value: Value) -> Value:
        return tiles.get(value) or Term(b, b.new[value]).spread(shape).value

    *ops, end = region.ops
    for op in ops:
        if op.kind is Kind.CONSTANT and not op.type.shape:
            b.run([op])
        elif op.kind in Kind.ELEMENTWISE and not op.type.shape:
            operands = {key: tuple(map(tile, group)) for key, group in op.operands.items()}
            whole = Op(op.name, (), operands, op.attrs | {"names": (None,)}, (), op.location)
            [tiles[op.results[0]]] = b.add(whole, [TileType(op.type.element, shape)])
        else:
            raise refusal(op, "the function of a reduction or a scan may only compute on scalars.")
    return [Term(b, tile(value)) for value in end.inputs]


def _scaled_product(b: Rewriter, op: Op) -> list[Value]:
    """Writes an `mma` with block scales as a plain one, of factors that are scaled first."""

    def scaled(name: str, axis: int) -> Value:
        x, scale = (Term(b, b.new[op.operand(key)]).cast("f32") for key in (name, f"{name}_scale"))
        axis %= len(x.shape)
        head, tail = scale.shape[: axis + 1], scale.shape[axis + 1 :]
        runs = scale.reshaped((*head, 1, *tail)).spread((*head, x.shape[axis] // head[-1], *tail))
        return (x * runs.reshaped(x.shape)).cast("tf32").value

    return [b.op("mmaf", scaled("x", -1), scaled("y", -2), b.new[op.operand("acc")])]
