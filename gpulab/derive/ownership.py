"""Which blocks of one launch touch each element of an array. It lists the tiles, and counts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from gpulab.runtime.arrays import Array
from gpulab.tileir.effects import accesses
from gpulab.tileir.ir import Op, Program
from gpulab.tileir.kinds import Kind
from gpulab.tileir.touches import Atom, Form, Touch

MAX_RUNS = 2**22


class Sharing(Enum):
    ONCE = auto()  # no element is touched twice
    BLOCK = auto()  # an element may be touched again, but only by the same block
    SHARED = auto()  # two blocks may touch one element, or nothing is known


class Ownership(NamedTuple):
    sharing: Sharing
    covers: bool = False  # every element is touched, once


class Unlisted(Exception):
    """A formula doesn't hold for this launch, or there is too much to list."""


class LaunchNumbers(NamedTuple):
    """One launch's grid, and its value for each of the program's parameters."""

    grid: tuple[int, ...]
    parameters: Sequence[Any]


def _has_lanes(form: Form) -> bool:
    return any(atom.name == "lane" for atom in form.atoms())


class Runs:
    """Lists each time that an op runs in a launch: the block, and the value of each loop counter.

    Runs that fail a condition in `when` are left out. If a condition can't be evaluated, its runs
    stay in the list, and `exact` is False.
    """

    def __init__(self, numbers: LaunchNumbers, counters: Iterable[Form], when: Iterable[Form] = ()):
        self.numbers, self.exact = numbers, True
        self._require_room(count := math.prod(numbers.grid))
        self.blocks = np.arange(count)
        self._counters: dict[int, np.ndarray] = {}
        for counter in counters:
            self._enter(counter)
        for condition in when:
            try:
                self._keep(np.flatnonzero(self.of(condition)))
            except Unlisted:
                self.exact = False

    def _require_room(self, count: int) -> None:
        if count > MAX_RUNS:
            raise Unlisted

    def _keep(self, places: np.ndarray) -> None:
        self.blocks = self.blocks[places]
        self._counters = {key: values[places] for key, values in self._counters.items()}

    def _enter(self, counter: Form) -> None:
        assert counter.atom
        turns = self.turns(counter)
        self._require_room(int(turns.sum()))
        start, _, step = map(self.of, counter.atom.arguments)
        self._keep(places := np.repeat(np.arange(len(turns)), turns))
        turn = np.arange(len(places)) - (np.cumsum(turns) - turns)[places]
        self._counters[counter.atom.number] = start[places] + turn * step[places]

    def turns(self, counter: Form) -> np.ndarray:
        assert counter.atom
        start, stop, step = map(self.of, counter.atom.arguments)
        return np.maximum(-((start - stop) // step), 0)

    def _value(self, atom: Atom) -> Any:
        grid = (*self.numbers.grid, 1, 1)
        if atom.name == "parameter":
            return int(self.numbers.parameters[atom.number])
        if atom.name == "blocks":
            return grid[atom.number]
        if atom.name == "block":
            return self.blocks // math.prod(grid[: atom.number]) % grid[atom.number]
        if atom.name == "counter" and atom.number in self._counters:
            return self._counters[atom.number]
        raise Unlisted

    def _span(self, atom: Atom) -> tuple[int, int]:
        values = atom.bounds if atom.name == "lane" else self._value(atom)
        return int(np.min(values)), int(np.max(values))

    def _evaluated(self, form: Form) -> np.ndarray:
        with np.errstate(divide="ignore"):  # a proviso finds that
            found = form.evaluate(self._value)
        return found if np.ndim(found) else np.full(len(self.blocks), found)

    def require(self, form: Form) -> None:
        """Checks run by run that the kernel's integers agree with the form."""
        for checked, (low, high) in form.provisos if len(self.blocks) else ():
            by_lane = Form(tuple(term for term in checked.terms if _has_lanes(Form((term,)))))
            rest, (least, most) = self._evaluated(checked - by_lane), by_lane.span(self._span)
            if int(rest.min()) + least < low or int(rest.max()) + most > high:
                raise Unlisted

    def of(self, form: Form) -> np.ndarray:
        """The form's value in each run."""
        self.require(form)
        return self._evaluated(form)


def most_turns(counter: Form | None, numbers: LaunchNumbers) -> int | None:
    """The most turns that a loop takes in any block, or None if they can't be listed."""
    if counter is None:
        return None
    outer = {atom for atom in counter.atoms() if atom.name == "counter"} - {counter.atom}
    try:
        runs = Runs(numbers, (atom.form for atom in sorted(outer, key=lambda atom: atom.number)))
        return int(runs.turns(counter).max(initial=0))
    except Unlisted:
        return None


class Coverage(NamedTuple):
    """What one op touches. `loops` counts those around it, with or without a formula."""

    touch: Touch
    box: Sequence[tuple[Form, int]]
    loops: int

    @staticmethod
    def of(touch: object, tile: tuple[int, ...], loops: int) -> "Coverage | None":
        """None unless the op touches a box of an unsliced array, with one lane for each element."""
        if not isinstance(touch, Touch) or touch.origin.terms or (box := touch.box()) is None:
            return None
        fits = math.prod(length for _, length in box) == math.prod(tile)
        return Coverage(touch, box, loops) if fits else None


def coverages_of(program: Program, touched: Mapping[Op, object]) -> dict[Op, Coverage | None]:
    """For each memory op, given the program's `touches`."""
    loops, found = [{*op.walk()} for op in program.body.find(Kind.LOOP)], accesses(program)
    return {
        op: Coverage.of(touch, found[op].tile, sum(op in each for each in loops))
        for op, touch in touched.items()
    }


class _Cells(NamedTuple):
    """For each run of an op inside the array, its cell and its block."""

    cells: np.ndarray
    blocks: np.ndarray
    whole: bool  # every run fills its tile


def ownership_of(
    array: Array, coverages: Sequence[Coverage | None], numbers: LaunchNumbers
) -> Ownership:
    """How the ops with these coverages share the array. One without a coverage makes it SHARED.

    The array is cut into cells as large as the largest tile, and each op's runs are listed by cell.
    """
    known = [
        coverage for coverage in coverages if coverage and len(coverage.box) == len(array.shape)
    ]
    if len(known) < len(coverages):
        return Ownership(Sharing.SHARED)
    if not known or not array.size:
        return Ownership(Sharing.ONCE, not array.size)
    tiles = {tuple(length for _, length in coverage.box) for coverage in known}
    cell = tuple(map(max, zip(*tiles, strict=True)))
    try:
        listed = [_cells(array, coverage, cell, numbers) for coverage in known]
    except Unlisted:
        return Ownership(Sharing.SHARED)
    cells = np.concatenate([each.cells for each in listed])
    blocks = np.concatenate([each.blocks for each in listed])
    order = np.argsort(cells, kind="stable")
    again = np.diff(cells[order]) == 0
    if np.diff(blocks[order])[again].any():
        return Ownership(Sharing.SHARED)
    if again.any() or any(len(coverage.touch.counters) < coverage.loops for coverage in known):
        return Ownership(Sharing.BLOCK)
    count = math.prod(-(-n // length) for n, length in zip(array.shape, cell, strict=True))
    whole = len(tiles) == 1 and all(each.whole for each in listed)
    return Ownership(Sharing.ONCE, whole and len(cells) == count)


def _edge(touch: Touch, test: Form) -> tuple[int, Form] | None:
    """The axis and the end, if the test is a mask such as `rows < n`."""
    if test.atom and test.atom.name == "negative" and _has_lanes(test):
        for along, axis in enumerate(touch.axes):
            if not _has_lanes(end := axis.position - test.atom.arguments[0]):
                return along, end
    return None


def _cells(
    array: Array, coverage: Coverage, cell: tuple[int, ...], numbers: LaunchNumbers
) -> _Cells:
    touch = coverage.touch
    edges = {test: edge for test in touch.when if (edge := _edge(touch, test))}
    runs = Runs(numbers, touch.counters, (test for test in touch.when if test not in edges))
    runs.require(touch.origin)
    cells, inside = np.zeros_like(runs.blocks), np.ones(len(runs.blocks), bool)
    whole = touch.exact and runs.exact
    for test, (along, end) in edges.items():
        runs.require(test)
        whole &= bool(np.all(runs.of(end) >= array.shape[along]))
    axes = zip(touch.axes, coverage.box, cell, array.shape, array.strides, strict=True)
    for axis, (first, length), width, size, stride in axes:
        runs.require(axis.position)
        start = runs.of(Form(first.terms))
        limit = size if axis.size is None else runs.of(axis.size)
        if (start % length).any() or np.any(limit > size) or (runs.of(axis.stride) != stride).any():
            raise Unlisted
        whole &= bool(np.all(limit == size))
        inside &= (start >= 0) & (start < size)
        cells = cells * -(-size // width) + start // width
    return _Cells(cells[inside], runs.blocks[inside], whole)
