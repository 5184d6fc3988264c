"""The ownership of an array whose tile index is the block's, which needs no list of the tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from gpulab.derive.ownership import Coverage, LaunchNumbers, Ownership, Sharing
from gpulab.runtime.arrays import Array
from gpulab.tileir.touches import Atom, Form
from gpulab.tileir.touches.forms import Bounds, Proviso

_SYMBOLS = "block", "lane", "parameter"


class _TiledAxis(NamedTuple):
    """One axis of an access, whose tiles have this `length`.

    The tile's index is the block's along the grid's axis `along`, or 0 if that is None. `size` and
    `stride` are places among the program's parameters.
    """

    along: int | None
    length: int
    size: int
    stride: int


class GridTiling(NamedTuple):
    """An access that each block makes once, as in `ct.load(x, (ct.bid(0), 0), (1, N))`."""

    axes: Sequence[_TiledAxis]
    provisos: frozenset[Proviso]

    @staticmethod
    def of(coverage: Coverage | None) -> "GridTiling | None":
        if not coverage or coverage.loops or coverage.touch.when or not coverage.touch.exact:
            return None
        axes, forms = [], [coverage.touch.origin]
        for axis, (first, length) in zip(coverage.touch.axes, coverage.box, strict=True):
            size, stride = _symbol("parameter", axis.size), _symbol("parameter", axis.stride)
            along = _symbol("block", first, length)
            if axis.size is None or size is None or stride is None:
                return None
            if first.terms and along is None:
                return None
            axes.append(_TiledAxis(along, length, size, stride))
            forms += axis.position, axis.size, axis.stride
        moving = [axis.along for axis in axes if axis.along is not None]
        provisos = Form().provided(*forms).provisos
        plain = all(atom.name in _SYMBOLS for form, _ in provisos for atom in form.atoms())
        return GridTiling(axes, provisos) if plain and len({*moving}) == len(moving) else None

    def ownership(self, array: Array, numbers: LaunchNumbers) -> Ownership | None:
        """None if the launch is empty, sees the array otherwise, or has indices that may wrap."""
        grid, given = (*numbers.grid, 1, 1), numbers.parameters

        def bounds(atom: Atom) -> Bounds:
            if atom.name == "parameter":
                return int(given[atom.number]), int(given[atom.number])
            return (0, grid[atom.number] - 1) if atom.name == "block" else atom.bounds

        seen = [(given[axis.size], given[axis.stride]) for axis in self.axes]
        if 0 in grid + array.shape or seen != [*zip(array.shape, array.strides, strict=True)]:
            return None
        for form, (low, high) in self.provisos:
            least, most = form.span(bounds)
            if least < low or most > high:
                return None
        moving = [axis.along for axis in self.axes]
        if any(blocks > 1 and along not in moving for along, blocks in enumerate(grid)):
            return Ownership(Sharing.SHARED)
        reach = (x.length * (1 if x.along is None else grid[x.along]) for x in self.axes)
        return Ownership(Sharing.ONCE, all(a >= b for a, b in zip(reach, array.shape, strict=True)))


def _symbol(name: str, form: Form | None, factor: int = 1) -> int | None:
    """The symbol's number, if the form is that multiple of one with this name."""
    match form and form.terms:
        case [[[atom], n]] if (atom.name, n) == (name, factor):
            return atom.number
    return None
