"""How far each access of a launch reaches, and whether two launches reach alike.

Other tile sizes give the same answer only if they do. This needs no data, and no run.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gpulab.frontend.grids import padded
from gpulab.measure.auto.overhangs import Overhangs
from gpulab.runtime.arrays import Array
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind, Op, Program
from gpulab.tileir.counts import DataDependence, address_inputs
from gpulab.tileir.edges import EdgeFlow
from gpulab.tileir.effects import accesses
from gpulab.tileir.padding import spoiled_along
from gpulab.tileir.touches import Atom, Form, Touch, Unknown, touches
from gpulab.tileir.touches.forms import Bounds, constant

_MOVING = ("block", "counter", "lane")
_STRAY = "a stray tile"
OVERHANGS = "Its tiles go past the edge of"


class Numbers:
    """One launch's values for the symbols of a form. `arrays` are by their pointer's parameter."""

    def __init__(self, call: TileCall) -> None:
        self.grid = padded(call.grid)
        self.parameters: list[int | float] = []
        self.arrays: dict[int, Array] = {}
        for each in call.binding.arguments:
            if isinstance(each, Array):
                self.arrays[len(self.parameters)] = each
                self.parameters += [0, *each.shape, *each.strides]
            else:
                self.parameters += [each] if isinstance(each, int | float) else [0, len(each)]

    def __call__(self, atom: Atom) -> Bounds:
        if atom.name == "parameter":
            return (value := int(self.parameters[atom.number])), value
        if atom.name == "block":
            return 0, max(self.grid[atom.number] - 1, 0)
        return (self.grid[atom.number],) * 2 if atom.name == "blocks" else atom.bounds

    def turns(self, counter: Form) -> float:
        """At most, for a block. Where the blocks share out a loop, it is their mean."""
        assert counter.atom is not None
        start, stop, step = counter.atom.arguments
        turns = max((stop - start).span(self)[1], 0) / max(step.span(self)[0], 1)
        return turns if any(atom.name == "blocks" for atom in step.atoms()) else math.ceil(turns)


def place_of(op: Op) -> tuple:
    """A key for an op that is the same for any constants, and for a static loop's copies of it."""
    return op.kind, op.location, op.location and op.location.column, op.call_site


def length_of(position: Form) -> int:
    """How many positions the lanes of one tile span."""
    one_turn = position.replaced(lambda atom: constant(1) if atom.name == "counter" else None)
    low, high = one_turn.span(lambda atom: atom.bounds if atom.name == "lane" else (1, 1))
    return high - low + 1


@dataclass(frozen=True)
class MemoryOp:
    """What is known of one memory op without a launch's numbers.

    `array` is the number of its pointer's parameter, or -1. If `padding_counts`, what it loads past
    an edge may reach the answer. An axis of the array is `harmless` if it is as long as each form listed.
    """

    op: Op
    array: int
    tile: tuple[int, ...]
    touch: Touch | Unknown
    lengths: tuple[int, ...]  # of a touch's axes
    linear: bool  # then the bounds of its positions are exact
    padding_counts: bool
    harmless: dict[int, list[Form]]


_known: WeakKeyDictionary[Program, list[MemoryOp]] = WeakKeyDictionary()


def memory_ops(program: Program) -> list[MemoryOp]:
    if program not in _known:
        _known[program] = list(_memory_ops(program))
    return _known[program]


def _memory_ops(program: Program) -> Iterator[MemoryOp]:
    edges, known = EdgeFlow(program), accesses(program)
    dependence = DataDependence(program, lambda op: False)
    # No edge of an array holds back the lanes of these.
    loose = [op for op, access in known.items() if access.writes and dependence.steers(op)]
    steering = edges.flow.ancestors(value for op in loose for value in address_inputs(op))
    overhangs = Overhangs(edges, touched := touches(program))
    for op, touch in touched.items():
        positions = [axis.position for axis in touch.axes] if isinstance(touch, Touch) else []
        counts, harmless = op.kind is Kind.LOAD, {}
        if counts and op.results[0] not in steering:
            spoiled = spoiled_along(edges, op, edges.padding_of(op))
            counts, harmless = bool(spoiled), overhangs.harmless(op, spoiled)
        linear = bool(positions) and not any(
            inner.name in _MOVING
            for atom in (atom for position in positions for atom in position.atoms())
            if atom.name != "counter"
            for argument in atom.arguments
            for inner in argument.atoms()
        )
        array, lengths = min(known[op].parameters, default=-1), tuple(map(length_of, positions))
        yield MemoryOp(op, array, known[op].tile, touch, lengths, linear, counts, harmless)


class Reach(NamedTuple):
    """The elements that a launch's accesses cover. Each key starts with an array's name.

    `spans` has the lowest and the highest index along each axis, within the array. `excess` has
    what goes past an edge and may do harm there, and `gaps` the stores that have too few tiles to
    fill their span. The accesses in `guarded` stray unless a branch stops them, which only a trace
    can tell. If `exact`, all of that is known.
    """

    spans: dict[tuple, Bounds | None]
    excess: dict[tuple, int]
    gaps: set[tuple]
    guarded: set[tuple]
    exact: bool

    def differs_from(self, given: "Reach") -> str:
        """Why this launch may not do the work of the `given` one, if it may not."""
        keys = [key for key, span in self.spans.items() if given.spans.get(key, span) != span]
        if keys := keys or [*self.gaps - given.gaps]:
            return f"It touches other elements of `{keys[0][0]}` than the untuned call."
        keys = [key for key, n in self.excess.items() if n and n != given.excess.get(key)]
        if strays := [key for key in keys if key[-1] == _STRAY]:
            return f"One of its tiles would be out of the bounds of `{strays[0][0]}`."
        return f"{OVERHANGS} `{keys[0][0]}`, where that may change the answer." if keys else ""


def reach_of(call: TileCall) -> Reach:
    numbers, found = Numbers(call), memory_ops(call.program())
    reach = Reach({}, {}, set(), set(), all(each.linear for each in found))
    for each in found:
        array = numbers.arrays.get(each.array)
        key = array.name if array else "a list", *place_of(each.op)
        if isinstance(each.touch, Touch):
            _add(reach, key, each, each.touch, numbers)
        elif array and (each.touch is Unknown.OTHER or each.padding_counts):
            # All that can be said is whether its tiles divide the array.
            order = view.order if (view := each.op.attrs.get("view")) else range(len(array.shape))
            lengths = each.tile if view else [max(each.tile, default=1)] * len(order)
            for axis, length in zip(order, lengths, strict=True):
                reach.excess[*key, axis] = -array.shape[axis] % length
    return reach


def _add(reach: Reach, key: tuple, each: MemoryOp, touch: Touch, numbers: Numbers) -> None:
    runs = math.prod(numbers.grid) * math.prod(map(numbers.turns, touch.counters))
    tiles = 1
    for axis, (position, _, limit) in enumerate(touch.axes):
        (low, high), length = position.span(numbers), each.lengths[axis]
        if limit is not None:
            size, viewed = limit.span(numbers)[1], "view" in each.op.attrs
            others = each.harmless.get(axis)
            safe = others is not None and all((limit - n).span(numbers) == (0, 0) for n in others)
            if runs and each.padding_counts and not safe:
                if high >= size:
                    reach.excess[*key, axis] = -size % length if viewed else high + 1 - size
                if low < 0 and each.linear:
                    reach.excess[*key, axis, "before the start"] = -low
            outside = viewed and each.linear and high - length + 1 >= size
            crosses = high >= size and (each.linear or size % length)
            if runs and (outside or (crosses and any(each.op.attrs.get("inbounds", ())))):
                if touch.when:
                    reach.guarded.add(key)
                else:
                    reach.excess[*key, axis, _STRAY] = 1
            low, high = max(low, 0), min(high, size - 1)
        tiles *= -(-(high + 1 - low) // length)
        for name in (*key, axis), (key[0], each.op.kind, axis):
            if not runs:
                reach.spans.setdefault(name, None)
            else:
                before = reach.spans.get(name) or (low, high)
                reach.spans[name] = min(low, before[0]), max(high, before[1])
    if each.op.kind is not Kind.LOAD and not each.linear and round(runs) < tiles:
        reach.gaps.add(key)


def unread_part(call: TileCall) -> str:
    """Says so if the loads of an array certainly stop short of its end, and else gives ""."""
    reach, numbers = reach_of(call), Numbers(call)
    for number, array in numbers.arrays.items():
        own = [each for each in memory_ops(call.program()) if each.array in (number, -1)]
        if all(each.op.kind is Kind.LOAD and _is_plain(each) for each in own):
            for axis, length in enumerate(array.shape):
                span = reach.spans.get((array.name, Kind.LOAD, axis))
                if span and span[1] + 1 < length:
                    return (
                        f"Part of `{array.name}` is never read: along axis {axis}, the loads stop "
                        f"after {span[1] + 1:,} of its {length:,} elements."
                    )
    return ""


def _is_plain(each: MemoryOp) -> bool:
    """Whether the op's positions have exact bounds, and count from the array's own start."""
    return isinstance(each.touch, Touch) and each.linear and not each.touch.origin.terms


def deciding_words(call: TileCall) -> list[int]:
    """The places, in `call.words`, of the lists, lengths, strides and numbers that a reach depends on."""
    known = (each.touch for each in memory_ops(call.program()) if isinstance(each.touch, Touch))
    forms = (x for touch in known for x in (*touch.counters, *chain(*touch.axes)) if x)
    used = {atom.number for form in forms for atom in form.atoms() if atom.name == "parameter"}
    places: list[int] = []
    word = parameter = 0
    for each in call.binding.arguments:
        count, is_list = (
            1 + 2 * len(each.shape) if isinstance(each, Array) else 1,
            type(each) is list,
        )
        places += [word] if is_list or parameter in used else range(word + 1, word + count)
        word, parameter = word + count, parameter + count + is_list
    return places
