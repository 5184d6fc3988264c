"""What one memory op touches."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from gpulab.tileir.touches.forms import Atom, Form, Proviso, constant, symbol


class Unknown(Enum):
    DATA = "depends on data"
    OTHER = "unknown"


class TouchedAxis(NamedTuple):
    """Nothing is touched where `position` is negative or reaches `size`, unless that is None."""

    position: Form
    stride: Form
    size: Form | None


@dataclass(frozen=True)
class Touch:
    """Each lane touches the element at `origin` plus the sum of each axis's `position * stride`.

    `array` counts the program's parameters, and `origin` is 0 but for a slice. The op runs for each
    value of its loops' `counters`, outermost first, in the lanes for which all of `when` are 1.
    If it isn't `exact`, a condition or a loop has no form, and the op may touch less.
    """

    array: int
    origin: Form
    axes: tuple[TouchedAxis, ...]
    counters: tuple[Form, ...]
    when: tuple[Form, ...]
    exact: bool

    def box(self) -> list[tuple[Form, int]] | None:
        """The start and the length along each axis, if the lanes fill a box."""
        box, lanes = [], []
        for axis in self.axes:
            start = axis.position.replaced(
                lambda atom: constant(0) if atom.name == "lane" else None
            )
            place = axis.position - start
            if place.atom and place.atom.name == "lane" and place.atom not in lanes:
                lanes.append(place.atom)
            elif place.terms:
                return None
            box.append((start, place.bounds[1] + 1))
        return None if any(atom.name == "lane" for atom in self.origin.atoms()) else box

    def tile_index(self) -> tuple[Form, ...] | None:
        """Which tile the box is, if it is one of those that the array is cut into."""
        box = self.box()
        if box is None or any((start % length).terms for start, length in box):
            return None
        return tuple(start // length for start, length in box)

    def at(self, grid: Sequence[int], parameters: Sequence[Any]) -> "Touch | Unknown":
        """For one launch: `parameters` has a number for each of the program's own.

        It is unknown if an integer on the way to an address may wrap, or a divisor be 0 or less.
        """

        def new(atom: Atom) -> Form | None:
            if atom.name == "parameter":
                return constant(int(parameters[atom.number]))
            if atom.name == "blocks":
                return constant(grid[atom.number])
            if atom.name == "block":
                return symbol("block", atom.number, 0, max(grid[atom.number] - 1, 0))
            return None

        def holds(form: Form | None) -> bool:
            provisos = form.provisos if form else ()
            return all(Proviso(each.form.replaced(new), each.bounds).holds() for each in provisos)

        def fixed(form: Form) -> Form:
            return Form(form.replaced(new).terms)

        if not all(map(holds, (self.origin, *(form for axis in self.axes for form in axis)))):
            return Unknown.OTHER
        axes = (TouchedAxis(fixed(i), fixed(stride), n and fixed(n)) for i, stride, n in self.axes)
        counters, when = (tuple(map(fixed, filter(holds, x))) for x in (self.counters, self.when))
        exact = self.exact and len(counters + when) == len(self.counters + self.when)
        return Touch(self.array, fixed(self.origin), tuple(axes), counters, when, exact)
