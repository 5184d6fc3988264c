"""Finds which of a call's constants are tile sizes, by compiling it with another value for each."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from gpulab.errors import Error
from gpulab.measure.auto.folds import own_fold
from gpulab.measure.auto.grids import DerivedGrid, derived_grid
from gpulab.measure.auto.reach import MemoryOp, Numbers, memory_ops, place_of, reach_of
from gpulab.results import listed
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir.printer import PRINTED
from gpulab.tileir.touches import Touch

_MAX_SIZE = 2**16
# What a grid's function raises for constants that it wasn't written for.
UNFIT = (Error, ArithmeticError, AssertionError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class TileSizes:
    """`call` is the given one, perhaps with a derived grid. `notes` say what is left alone, and why.

    For each tile size, `probes` has a call with another value, and `largest` the last that is of use.
    """

    call: TileCall
    probes: dict[str, TileCall]
    largest: dict[str, int]
    notes: tuple[str, ...]


def reasons_to_hold(call: TileCall) -> dict[str, str]:
    """For each positive integer constant, why it isn't a tile size, or "" if it is one.

    The answer doesn't depend on the arrays' lengths.
    """
    return {
        name: _algorithmic(call, others[0]) if others else "no other value nearby compiles"
        for name, others in _neighbours(call).items()
    }


def tile_sizes(call: TileCall) -> TileSizes:
    call.program()  # for its own errors
    neighbours, held = _neighbours(call), reasons_to_hold(call)
    changes = {name: _changes(call, others[0]) for name, others in neighbours.items() if others}
    free = [name for name, reason in held.items() if not reason]
    notes = [f"`{name}` is left alone: {reason}." for name, reason in held.items() if reason]
    grid = None if callable(call.given_grid) else grid_for(call, free)
    start = TileCall(call.kernel, grid, call.values) if grid else call
    probes, reach = {}, reach_of(call)
    for name in free:
        for other in neighbours[name]:
            with suppress(*UNFIT):
                probe = start.replace(**{name: other.args[name]})
                if not reach_of(probe).differs_from(reach):
                    probes[name] = probe
                    break
        else:
            notes.append(_unfollowed(call, name, changes[name], not callable(call.given_grid)))
    if start is not call and any(probe.grid != call.grid for probe in probes.values()):
        notes.insert(0, f"The grid {call.grid} was made to follow the tile sizes.")
    numbers = Numbers(call)
    largest = {name: _largest(call.args[name], changes[name], numbers) for name in probes}
    changed_axes = {(each.op, axis) for changed in changes.values() for each, axis in changed}
    return TileSizes(start, probes, largest, (*notes, *_literals(call, changed_axes)))


def grid_for(call: TileCall, names: Collection[str]) -> DerivedGrid | None:
    """A function that gives the call's grid and follows those constants, if one can be derived."""
    neighbours = _neighbours(call).items()
    return derived_grid(call, {name: x[0] for name, x in neighbours if x and name in names})


def _neighbours(call: TileCall) -> dict[str, list[TileCall]]:
    """For each positive integer constant, the calls with its double and its half that compile."""
    found: dict[str, list[TileCall]] = {}
    for (name, value), annotation in zip(call.args.items(), call.kernel.annotations, strict=True):
        if annotation.constant and type(value) is int and value > 0:
            found[name] = []
            for other in filter(None, (2 * value, value // 2)):
                with suppress(Error):
                    values = tuple({**call.args, name: other}.values())
                    (neighbour := TileCall(call.kernel, call.grid, values)).program()
                    found[name].append(neighbour)
    return found


Changes = list[tuple[MemoryOp, int]]  # accesses, each with an axis


def _changes(call: TileCall, other: TileCall) -> Changes:
    """Where the two calls' tiles differ in length."""
    theirs = {(place_of(x.op), x.array): x.lengths or x.tile for x in memory_ops(other.program())}
    return [
        (each, axis)
        for each in memory_ops(call.program())
        for axis, length in enumerate(each.lengths or each.tile)
        if theirs.get((place_of(each.op), each.array), ())[axis : axis + 1] not in ((), (length,))
    ]


def _movers(each: MemoryOp, axis: int) -> list | None:
    """The block ids and counters that move the tile along an axis. None if that isn't known."""
    if not (isinstance(each.touch, Touch) and each.lengths):
        return None
    return [a for a in each.touch.axes[axis].position.atoms() if a.name in ("block", "counter")]


def needs_no_other_grid(call: TileCall, other: TileCall) -> bool:
    """Whether the calls' tiles differ only along axes that no block id moves them along."""
    movers = [_movers(each, axis) for each, axis in _changes(call, other)]
    return bool(movers) and all(
        atoms is not None and all(atom.name != "block" for atom in atoms) for atoms in movers
    )


def _name(call: TileCall, each: MemoryOp) -> str:
    array = Numbers(call).arrays.get(each.array)
    return array.name if array else "a list"


def _algorithmic(call: TileCall, other: TileCall) -> str:
    """Why the constant in which the calls differ is more than a tile size, or "" if it isn't."""
    if not (changed := _changes(call, other)):
        return "it sets the size of no tile that is loaded or stored"
    for each, axis in changed:
        if _movers(each, axis) == []:
            return f"one tile must cover axis {axis} of `{_name(call, each)}`"
    movers = [atom for each, axis in changed for atom in _movers(each, axis) or ()]
    counters = {atom.number for atom in movers if atom.name == "counter"}
    if any(_movers(each, axis) is None for each, axis in changed):
        counters = set(range(call.program().value_count))
    if fold := own_fold(call.program(), other.program(), counters):
        where = f"line {fold.location.line}" if fold.location else "the kernel"
        return f"{where} folds each tile on its own, so its size may be part of the answer"
    return ""


def _unfollowed(call: TileCall, name: str, changed: Changes, fixed: bool) -> str:
    """The note for a tile size whose other values make the launch touch other elements."""
    moved = [
        (each, axis)
        for each, axis in changed
        if any(atom.name == "block" for atom in _movers(each, axis) or ())
    ]
    if not (fixed and moved):
        return f"`{name}` is left alone: with another value the kernel touches other elements."
    each, axis = moved[-1]
    count = f'ct.cdiv(args["{_name(call, each)}"].shape[{axis}], args["{name}"])'
    return (
        f"`{name}` is left alone: the grid is fixed at {call.grid}, and the stores don't show how "
        f"it follows. Give it as a function of the arguments, such as `lambda args: {count}`."
    )


def _largest(value: int, changed: Changes, numbers: Numbers) -> int:
    """The value at which one tile covers each of its axes, so that a larger one is of no use."""
    needed = 1
    for each, axis in changed:
        array = numbers.arrays.get(each.array)
        size = max(array.shape, default=1) if array else _MAX_SIZE
        if isinstance(each.touch, Touch) and each.lengths and (limit := each.touch.axes[axis].size):
            size = limit.span(numbers)[1]
        needed = max(needed, size * value // (each.lengths or each.tile)[axis])
    return max(value, min(1 << (needed - 1).bit_length(), _MAX_SIZE))


def _literals(call: TileCall, changed: set[tuple]) -> Iterator[str]:
    """A note on the tile sizes that no constant sets, and that therefore can't be tuned."""
    found = [
        (each.op.location, length)
        for each in memory_ops(call.program())
        for axis, length in enumerate(each.lengths)
        if length > 1 and (each.op, axis) not in changed and _movers(each, axis)
    ]
    if found:
        sizes = [str(size) for size in dict.fromkeys(length for _, length in found)]
        are = "sizes {} are" if sizes[1:] else "size {} is"
        fact = f"the tile {are.format(listed(sizes))} written into the kernel"
        module = call.kernel.function.__module__
        if module == PRINTED:
            yield f"This kernel is derived, and {fact}. Change that in the call that it came from."
        elif not (module or "").startswith(("gpulab.derive.", "gpulab.linalg.")):
            yield (
                f"{found[0][0]}: {fact}, and can't be tuned there. Pass each size as a parameter, "
                "such as `T: ct.Constant[int]`."
            )
