"""Finds loops that multiply two whole arrays, whose gradients are two more such products.

On the forward's own grid, many blocks would add atomically to each tile of those gradients. So each
is left to a launch of `kernels.product`, which writes each tile once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpulab.derive.gradients.activity import Activity, last_values
from gpulab.derive.ownership import Coverage, LaunchNumbers, Runs, Unlisted
from gpulab.runtime.arrays import Array
from gpulab.tileir.dataflow import carried
from gpulab.tileir.ir import BITS, Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.arrays import Number


class Factor(NamedTuple):
    """An access to tiles of the array at `place`.

    `tile_index` has the index in the batch, if there is one, and then the row and the column as the
    product sees them. The factor is `flipped` if the array has its rows and columns the other way.
    """

    op: Op
    place: int
    flipped: bool
    tile_index: tuple[Number, ...]

    def oriented(self, by_axis: Sequence) -> tuple:
        return (*by_axis[:-2], *by_axis[-2:][:: -1 if self.flipped else 1])


class Product(NamedTuple):
    """`op` adds to variable `slot` of `loop`. With a `store`, the sum is an output as it stands.

    If it is `masked`, a factor may hold NaN where the gradient is 0.
    """

    op: Op
    loop: Op
    slot: int
    left: Factor
    right: Factor
    store: Factor | None
    masked: bool

    @property
    def tile_index(self) -> tuple[Number, ...]:
        return (*self.left.tile_index[:-1], self.right.tile_index[-1])

    def shape(self, arrays: Mapping[int, Array]) -> tuple[int, ...]:
        left, right = (each.oriented(arrays[each.place].shape) for each in (self.left, self.right))
        return (*left[:-1], right[-1])


def find_products(activity: Activity) -> Iterator[Product]:
    facts = activity.facts
    for loop in activity.program.body.find(Kind.FOR):
        [body], (start, _, step) = loop.regions, map(facts.number, loop.inputs[:3])
        inside = {*body.parameters, *(value for op in body.walk() for value in op.results)}
        for slot, total in enumerate(last_values(loop)):
            op = facts.made(total, "mmaf")
            if not op or (start, step) != (0, 1) or op.operand("acc") is not carried(loop)[slot]:
                continue
            left, right = (_loaded(activity, op.operand(name)) for name in "xy")
            if not (left and right and total in activity.values and activity.is_sum(loop, slot)):
                continue
            store, masked = _stored(activity, loop, slot), activity.may_be_masked(op)
            product = Product(op, loop, slot, left, right, store, masked)
            if (
                left.tile_index[-1] is right.tile_index[-2] is body.parameters[0]
                and right.tile_index[:-2] in ((), left.tile_index[:-2])
                and inside.isdisjoint(product.tile_index)
                and {left.op, right.op} <= {*body.ops}
            ):
                in_place = product.store and product.store.tile_index == product.tile_index
                yield product if in_place else product._replace(store=None)


def _long(shape: tuple[int, ...]) -> list[int]:
    return [n for n in shape if n > 1]


def _keeps_matrix(op: Op) -> bool:
    """Whether it is a cast that rounds little, or only adds or drops axes of length 1."""
    source = op.inputs[0].type if op.inputs else None
    if op.kind is Kind.CAST:
        return source is not None and "signed" not in op.attrs and BITS[op.type.element] >= 16
    unmoved = op.kind is Kind.SHAPE and not op.attrs.get("permutation") and len(op.inputs) == 1
    return bool(unmoved and source and _long(source.shape) == _long(op.type.shape))


def _loaded(activity: Activity, value: Value) -> Factor | None:
    """The load that gives this operand of an `mma`, if it is only cast or transposed since."""
    if len(_long(value.type.shape)) != 2 or 1 in value.type.shape[-2:]:
        return None
    flipped = False
    while op := activity.flow.producer.get(value):
        if op.kind is Kind.LOAD:
            view = op.attrs.get("view")
            padded = view and view.padding in (0, None)
            return _factor(activity, op, flipped) if padded else None
        if order := op.attrs.get("permutation"):
            first, second = (axis for axis in order if op.inputs[0].type.shape[axis] > 1)
            flipped ^= first > second
        elif not _keeps_matrix(op):
            break
        value = op.inputs[0]
    return None


def _stored(activity: Activity, loop: Op, slot: int) -> Factor | None:
    """The store that takes this result of the loop, if nothing else uses or changes it."""
    facts, value = activity.facts, loop.results[slot]
    regions = [activity.program.body, *(region for op in facts.ops for region in op.regions)]
    beside = next(region.ops for region in regions if loop in region.ops)
    while len(users := facts.users[value]) == 1 and (op := users[0]) in beside:
        if op.kind is Kind.STORE and "view" in op.attrs:
            return _factor(activity, op, False)
        if not op.results or not _keeps_matrix(op):
            break
        value = op.results[0]
    return None


def _factor(activity: Activity, op: Op, flipped: bool) -> Factor | None:
    view, parameters = op.attrs["view"], activity.program.body.parameters
    rank, pointer = len(view.tile), op.operand("pointer")
    long = [axis for axis, n in zip(view.order, view.tile, strict=True) if n > 1]
    if rank > 3 or sorted(long) != [rank - 2, rank - 1] or pointer not in parameters:
        return None
    if view.steps != view.tile or view.sparse_axis is not None:
        return None
    index = [activity.facts.plain(op.operands["index"][view.order.index(a)]) for a in range(rank)]
    factor = Factor(op, parameters.index(pointer), flipped ^ (long[0] > long[1]), ())
    return factor._replace(tile_index=factor.oriented(index))


def is_whole(
    product: Product,
    coverages: Mapping[Op, Coverage | None],
    arrays: Mapping[int, Array],
    numbers: LaunchNumbers,
) -> bool:
    """Whether this launch makes every tile of the product, once and over the whole inner axis."""
    factors = product.left, product.right
    left, right = (factor.oriented(arrays[factor.place].shape) for factor in factors)
    first, second = (coverages[factor.op] for factor in factors)
    if not (first and second and first.touch.exact and 0 not in left + right):
        return False
    if right[:-2] not in ((), left[:-2]) or left[-1] != right[-2]:
        return False
    rows, columns = product.left.oriented(first.box), product.right.oriented(second.box)
    box = (*rows[:-1], columns[-1])
    counts = [-(-n // length) for n, (_, length) in zip(product.shape(arrays), box, strict=True)]
    try:
        runs = Runs(numbers, first.touch.counters[:-1], first.touch.when)
        turns = runs.turns(first.touch.counters[-1])
        tiles = [runs.of(start) // n for start, n in box]
        uncut = all(is_uncut(coverages[each.op], arrays[each.place], runs) for each in factors)
        listed = np.ravel_multi_index(tiles, counts)
    except (Unlisted, ValueError):  # the latter for a tile outside the product
        return False
    complete = len(np.unique(listed)) == len(listed) == math.prod(counts)
    return runs.exact and uncut and complete and bool((turns == -(-left[-1] // rows[-1][1])).all())


def is_uncut(coverage: Coverage | None, array: Array, runs: Runs) -> bool:
    """Whether the access sees the array with its own shape and strides."""
    axes = coverage.touch.axes if coverage else ()
    return len(axes) == len(array.shape) and all(
        axis.size and (runs.of(axis.size) == size).all() and (runs.of(axis.stride) == stride).all()
        for axis, size, stride in zip(axes, array.shape, array.strides, strict=True)
    )
