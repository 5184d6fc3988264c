"""What is chosen for one launch: how each gradient is written, and which work leaves the kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gpulab.derive.gradients.activity import Activity
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.products import Product, is_whole
from gpulab.derive.gradients.terms import wide
from gpulab.derive.ownership import (
    LaunchNumbers,
    Ownership,
    Sharing,
    most_turns,
    ownership_of,
)
from gpulab.runtime.arrays import Array
from gpulab.tileir.counts import address_inputs
from gpulab.tileir.ir import BITS, Op
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.specs import ScalarSpec

# A loop with an unknown number of turns saves its variables in a ring. One block's ring holds as
# many turns as fit in RING_BYTES, within the bounds RING_TURNS.
RING_BYTES, RING_TURNS = 2**18, (64, 4096)


class Twin(NamedTuple):
    """The array for a gradient or a seed, as the derived kernel sees it."""

    place: int
    element: str
    sharing: Sharing


@dataclass(frozen=True)
class Recipe:
    """All that the derived source depends on.

    Attributes:
        twins: How the kernel sees each seed and each gradient.
        products: The matrix products whose factors' gradients are left to other kernels.
        rank: The number of the grid's axes.
        axis: The axis along which a block does the work of many of the forward's, or None.
        deferred: The loads whose gradients a block sums in registers, and adds once at its end.
        taped: The loops that run backwards, from variables that were saved at each turn.
        rings: Those of them that save only so many turns at a time, with that number. Such a loop
            runs again from its start whenever the saved turns are used up.
    """

    twins: tuple[Twin, ...]
    products: tuple[Product, ...]
    rank: int
    axis: int | None
    deferred: tuple[Op, ...]
    taped: tuple[Op, ...]
    rings: tuple[tuple[Op, int], ...]


class Decision(NamedTuple):
    """A recipe, and the facts of one launch that don't change the source.

    `covered` has the places of the gradients that the derived kernel writes whole, so they need no
    zeros first. `turns` has the number of turns to save for each taped loop.
    """

    recipe: Recipe
    covered: frozenset[int]
    turns: Mapping[Op, int]


def result_type(element: str) -> str:
    """The type of an array's gradient. Eight bits would lose most of it."""
    return element if BITS[element] >= 16 else "f32"


def choose(
    forward: Forward, arrays: Mapping[int, Array], numbers: LaunchNumbers, seeds: Mapping[int, str]
) -> Decision:
    """Decides how one launch is differentiated.

    `arrays` has the array arguments by place, without lists. `seeds` has each seed's element type.
    """

    def owners(ops: Sequence[Op]) -> dict[int, Ownership]:
        by_place: dict[int, list[Op]] = {}
        for op in ops:
            by_place.setdefault(forward.places[op], []).append(op)
        return {p: _ownership(forward, arrays.get(p), by_place[p], numbers) for p in by_place}

    stored = {forward.places[op] for op in forward.writes if op.kind is Kind.STORE}
    written = owners([op for op in forward.writes if forward.places[op] in stored])
    twins = []
    for place in dict.fromkeys(forward.places[op] for op in forward.writes):
        sharing = written[place].sharing if place in written else Sharing.ONCE
        spent = sharing is not Sharing.ONCE  # only an element's last store gets its seed
        twins.append(Twin(place, wide(seeds[place]) if spent else seeds[place], sharing))

    products = []
    for product in forward.products:
        if is_whole(product, forward.coverages, arrays, numbers):
            out = product.store
            plain = out and written[out.place].covers and not out.flipped
            same = out and plain and arrays[out.place].shape == product.shape(arrays)
            products.append(product if same else product._replace(store=None))
    activity = forward.activity_beside(products)

    read = owners(activity.loads)
    factors = {factor.place for product in products for factor in (product.left, product.right)}
    for place, (sharing, covers) in read.items():
        final = sharing is Sharing.ONCE and place not in factors
        element = (result_type if final else wide)(forward.inputs[place].element)
        # A kernel that stores to only a part of an array would look faulty. It adds to the zeros.
        adds = sharing is Sharing.ONCE and not covers
        twins.append(Twin(place, element, Sharing.BLOCK if adds else sharing))
    scalars = [
        Twin(place, wide(each.element), Sharing.SHARED)
        for place, each in forward.inputs.items()
        if isinstance(each.spec, ScalarSpec)
        if forward.program.body.parameters[place] in activity.values
    ]

    spending = {place for place, each in written.items() if each.sharing is not Sharing.ONCE}
    taped = [
        loop
        for loop, places in forward.stored_in_loops.items()
        if activity.changing(loop) or not spending.isdisjoint(places)
    ]
    turns = {loop: most_turns(forward.counters[loop], numbers) for loop in taped}
    rings = {loop: _ring(activity, loop) for loop in taped if turns[loop] is None}
    shared = [op for op in activity.loads if read[forward.places[op]].sharing is Sharing.SHARED]
    axis, deferred = _shortened_axis(activity, shared, numbers.grid)
    # Beside a whole product, a bias's atomics cost less than a loop over blocks does in registers.
    if products and not (scalars or taped) and _are_few(forward, deferred):
        deferred = []
    recipe = Recipe(
        (*twins, *scalars),
        tuple(products),
        len(numbers.grid),
        axis if deferred or scalars or taped else None,
        tuple(deferred),
        tuple(taped),
        tuple(rings.items()),
    )
    covered = frozenset(place for place, each in read.items() if each.covers)
    return Decision(
        recipe, covered, {loop: rings[loop] if n is None else n for loop, n in turns.items()}
    )


def _ownership(
    forward: Forward, array: Array | None, ops: Sequence[Op], numbers: LaunchNumbers
) -> Ownership:
    if array is None:
        return Ownership(Sharing.SHARED)
    tiling = forward.tilings[ops[0]] if len(ops) == 1 else None
    known = tiling.ownership(array, numbers) if tiling else None
    return known or ownership_of(array, [forward.coverages[op] for op in ops], numbers)


def _are_few(forward: Forward, loads: Sequence[Op]) -> bool:
    """Whether each is made once in a block, and is one row or one column at most."""
    once = all(op in forward.program.body.ops for op in loads)
    return once and all(op.type.size == max(op.type.shape, default=1) for op in loads)


def _ring(activity: Activity, loop: Op) -> int:
    kept = (loop.results[slot].type for slot in activity.kept(loop))
    fit = 8 * RING_BYTES // max(sum(type.size * BITS[type.element] for type in kept), 1)
    return 1 << min(max(fit, RING_TURNS[0]), RING_TURNS[1]).bit_length() - 1


def _shortened_axis(
    activity: Activity, loads: Sequence[Op], grid: Sequence[int]
) -> tuple[int, list[Op]]:
    """The axis along which most atomics can be saved, and the loads that don't move along it."""
    fixed = [[op for op in loads if _is_fixed(activity, op, axis)] for axis in range(len(grid))]
    saving = lambda axis: (sum(op.type.size for op in fixed[axis]) * (grid[axis] > 1), grid[axis])
    axis = max(range(len(grid)), key=saving)
    return axis, fixed[axis]


@lru_cache(1024)
def _is_fixed(activity: Activity, load: Op, axis: int) -> bool:
    """Whether the load reads the same elements in all blocks along this axis of the grid.

    Its gradient is then added at the kernel's end, outside any branch or loop. So a load inside one
    counts only if it reads the tile at index 0, which is always safe.
    """
    facts, body = activity.facts, activity.program.body
    first = "view" in load.attrs and all(facts.number(i) == 0 for i in load.operands["index"])
    if not (first or load in body.ops):
        return False
    for value in activity.flow.ancestors(address_inputs(load)).difference(body.parameters):
        op, block = facts.producer.get(value), facts.made(value, "get_tile_block_id")
        if (
            not op
            or op.regions
            or op.kind in Kind.MEMORY
            or (block and block.results[axis] is value)
        ):
            return False
    return True
