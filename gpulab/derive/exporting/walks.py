"""How far a call's accesses go along each axis, at its own lengths or at others."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpulab.derive.source import general_program
from gpulab.runtime.arrays import Array
from gpulab.runtime.binding import is_run_time_number
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind, Op
from gpulab.tileir.effects import accesses
from gpulab.tileir.touches import Atom, Form, Touch, TouchedAxis, touches
from gpulab.tileir.touches.forms import constant, symbol

_LONGEST_TAIL = 2**24
_HALO_TILES = 2  # that may begin past the end, as a stencil's do


class Length(NamedTuple):
    """Of an array along an axis. With no axis, it is a run-time integer."""

    name: str
    axis: int | None = None

    def __str__(self) -> str:
        return self.name if self.axis is None else f"{self.name}.shape[{self.axis}]"


class _AxisWalk(NamedTuple):
    """One access along one axis.

    `start` is the `position` of its first lane. `size` is that of the array or slice which it is
    in, made from the lengths `sizing`. It `is_bare` if its bounds are exact and no branch or mask
    guards it.
    """

    length: Length
    writes: bool
    position: Form
    start: Form
    size: Form | None
    sizing: set[Length]
    is_bare: bool


class _WalkEnd(NamedTuple):
    """Where a walk ends, beside the end of its axis."""

    short: int  # the elements that it leaves out
    tiles_past: int | None  # how far past the end its last tile starts, if it `is_bare`


class Walks:
    """A call's accesses, axis by axis.

    `fixed` are the lengths of the arrays that have an access with no formula. `multiples` has what
    a length must stay a multiple of, since a partial tile at its end would do harm.
    """

    def __init__(self, call: TileCall) -> None:
        self.call = call
        self.program = general_program(call)[0]
        self.lengths = {Length(a.name, i): n for a in call.arrays for i, n in enumerate(a.shape)}
        self.words: list[Any] = []  # for each of the program's parameters, a length or a number
        self.multiples: dict[Length, int] = {}
        self.integers: dict[Length, int] = {}
        owners = self._lay_out()
        self.fixed: set[Length] = set()
        self.walks: list[_AxisWalk] = []
        for op, touch in touches(self.program).items():
            access = accesses(self.program)[op]
            names = [name for place in access.parameters for name in owners.get(place, [])]
            axes = [each for each in self.lengths if each.name in names]
            if isinstance(touch, Touch) and len(touch.axes) == len(axes) and not access.in_list:
                pairs = zip(axes, touch.axes, strict=True)
                walks = [self._walk(n, axis, touch, access.writes) for n, axis in pairs]
                self._guard_edges(op, touch, walks)
                self.walks += walks
            else:
                self.fixed.update(axes)
        for op in self.program.body.find(Kind.ASSUME):
            given = dict(zip(self.program.body.parameters, self.words, strict=True))
            self._hold(given.get(op.inputs[0]), op.attrs["divisor"])
        own = self.lengths | self.integers, call.grid
        self._spanning = [end.short <= 0 for end in self._ends(*own)]
        self.own_margins = self.margins(*own)

    def _walk(self, length: Length, axis: TouchedAxis, touch: Touch, writes: bool) -> _AxisWalk:
        start = axis.position.replaced(lambda atom: constant(0) if atom.name == "lane" else None)
        atoms = list(axis.size.atoms()) if axis.size else []
        sizing = {self.words[a.number] for a in atoms if a.name == "parameter"}
        if (
            not sizing
            or not sizing <= self.lengths.keys()
            or {a.name for a in atoms} != {"parameter"}
        ):
            sizing = set()
        # Only then are the bounds exact, and no guard keeps the access in.
        plain = all(a.name in ("block", "counter") for atoms, _ in start.terms for a in atoms)
        is_bare = plain and touch.exact and not touch.when
        return _AxisWalk(
            length, writes, axis.position, start, axis.size if sizing else None, sizing, is_bare
        )

    def _guard_edges(self, op: Op, touch: Touch, walks: list[_AxisWalk]) -> None:
        """Holds lengths to whole tiles where a partial tile would do harm.

        An unchecked access would leave its array, and undefined padding may reach a sum.
        """
        view, folds = op.attrs.get("view"), self.program.body.find(Kind.FOLD | Kind.MATMUL)
        undefined = view and view.padding is None and op.kind is Kind.LOAD and folds
        for walk, axis in zip(walks, touch.axes, strict=True):
            if undefined or (axis.size is None and not touch.when):
                self._hold(walk.length, (walk.position - walk.start).bounds[1] + 1)

    def _hold(self, length: Any, unit: int) -> None:
        """Requires the length to stay a multiple of `unit`, if it is one in the call.

        If it isn't, the call itself shows that the kernel is meant for other lengths.
        """
        if length in self.lengths and self.lengths[length] % unit == 0:
            self.multiples[length] = math.lcm(unit, self.multiples.get(length, 1))

    def _lay_out(self) -> dict[int, list[str]]:
        """Fills `words`, and gives the names of the arrays behind each pointer."""
        pairs = zip(self.call.args.items(), self.call.kernel.annotations, strict=True)
        scalars = [(n, x) for (n, x), kind in pairs if is_run_time_number(kind, x)]
        if len(scalars) != len(self.call.binding.scalars):
            scalars = []  # some are inside tuples
        owners = {}
        for each in self.call.binding.arguments:
            if isinstance(each, Array):
                owners[len(self.words)] = [each.name]
                self.words += [0, *(Length(each.name, i) for i in range(len(each.shape)))]
                self.words += each.strides
            elif isinstance(each, list):
                owners[len(self.words)] = [item.name for item in each]
                self.words += [0, len(each)]
            elif scalars and type((scalar := scalars.pop(0))[1]) is int:
                self.integers[Length(scalar[0])] = scalar[1]
                self.words.append(Length(scalar[0]))
            else:
                self.words.append(each)
        return owners

    def groups(self) -> list[dict[Length, int]]:
        """Axes that the kernel walks in step belong together."""
        groups = {each: {each} for each in self.lengths}
        first: dict[Form, Length] = {}
        for walk in self.walks:
            moving = Form(tuple(term for term in walk.start.terms if term[0]))
            leader = first.setdefault(moving, walk.length) if moving.terms else walk.length
            joined = set().union(*(groups[each] for each in (walk.length, leader, *walk.sizing)))
            groups.update(dict.fromkeys(joined, joined))
        distinct = {frozenset(group): None for group in groups.values()}
        return [{n: x for n, x in self.lengths.items() if n in group} for group in distinct]

    def margins(self, lengths: Mapping[Length, int], grid: tuple[int, ...]) -> list[int]:
        """How badly the accesses fit these lengths and this grid. A margin of 0 or less is a fit.

        Margins say how far short of an axis's end the reads and the writes stop, and by how many
        tiles an unguarded access starts too far past it. They always come in the same order.
        """
        margins: list[int] = []
        nearest: dict[tuple[Length, bool], int] = {}
        ends = zip(self.walks, self._ends(lengths, grid), self._spanning, strict=True)
        for walk, (short, tiles_past), spanning in ends:
            key = walk.length, walk.writes
            nearest[key] = min(short, nearest.get(key, short))
            # An access that spans the axis in the call must go on doing so, but for a tail.
            if spanning:
                margins.append(short - _LONGEST_TAIL)
            if tiles_past is not None:
                margins.append(tiles_past - _HALO_TILES)
        return [*margins, *nearest.values()]

    def _ends(self, lengths: Mapping[Length, int], grid: tuple[int, ...]) -> Iterator[_WalkEnd]:
        grid = (*grid, 1, 1, 1)

        def known(atom: Atom) -> Form | None:
            if atom.name == "parameter":
                word = self.words[atom.number]
                return constant(int(lengths.get(word, word)))
            if atom.name == "block":
                return symbol("block", atom.number, 0, max(grid[atom.number] - 1, 0))
            return constant(grid[atom.number]) if atom.name == "blocks" else None

        for walk in self.walks:
            last = (walk.size.replaced(known).bounds[1] if walk.size else lengths[walk.length]) - 1
            lag = min(dict(walk.start.terms).get((), 0), 0)  # as for a left neighbour
            short = last - walk.position.replaced(known).bounds[1] + lag
            if walk.is_bare:
                tile = (walk.position - walk.start).bounds[1] + 1
                yield _WalkEnd(short, (walk.start.replaced(known).bounds[1] - last) // tile)
            else:
                yield _WalkEnd(short, None)
