"""Turns a grid of plain numbers into a function of the tile sizes, where the accesses allow."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import cuda.tile as ct

from gpulab import cache
from gpulab.cpython import run_source
from gpulab.measure.auto.reach import MemoryOp, Numbers, memory_ops, place_of
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind
from gpulab.tileir.touches import Form, Touch


@dataclass(frozen=True)
class TileCount:
    """How many steps cover an axis of an array. A step is `factor` times the `constants`."""

    array: str
    axis: int
    factor: Fraction
    constants: tuple[str, ...]

    def of(self, args: Mapping[str, Any]) -> int:
        step = self.factor * math.prod(args[name] for name in self.constants)
        return -(-args[self.array].shape[self.axis] // max(int(step), 1))

    def source(self, cutile_name: str) -> str:
        terms = [f'args["{name}"]' for name in self.constants]
        terms += [str(self.factor.numerator)] * (self.factor.numerator > 1 or not terms)
        step = " * ".join(terms) + f" // {self.factor.denominator}" * (self.factor.denominator > 1)
        return f'{cutile_name}.cdiv(args["{self.array}"].shape[{self.axis}], {step})'


@dataclass(frozen=True)
class DerivedGrid:
    """A grid function. Each axis is a number, or the product of some counts."""

    axes: tuple[int | tuple[TileCount, ...], ...]

    def __call__(self, args: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(
            axis if isinstance(axis, int) else math.prod(count.of(args) for count in axis)
            for axis in self.axes
        )

    def giving(self, call: TileCall) -> "DerivedGrid | None":
        """This grid with the plain numbers of `call`, or None if that doesn't give its grid."""
        pairs = zip(self.axes, call.grid, strict=False)
        grid = DerivedGrid(tuple(size if isinstance(axis, int) else axis for axis, size in pairs))
        return grid if grid(call.args) == call.grid else None

    def source(self, cutile_name: str, given: Sequence[str] = ()) -> str:
        """A lambda. `given` has, by axis, what to write for a plain number."""
        return f"lambda args: {self._expression(cutile_name, given)}"

    def _expression(self, cutile_name: str, given: Sequence[str] = ()) -> str:
        sizes = [
            (given[place] if given[place:] else str(axis))
            if isinstance(axis, int)
            else " * ".join(count.source(cutile_name) for count in axis)
            for place, axis in enumerate(self.axes)
        ]
        return f"({', '.join(sizes)})" if sizes[1:] else sizes[0]

    def as_function(self) -> Callable[[Mapping[str, Any]], Any]:
        """A plain function with the same sizes, whose source can be read."""
        text = f"def grid(args):\n    return {self._expression('ct')}\n"
        return run_source(text, f"<grid {cache.key(text)}>", {"__name__": "grid", "ct": ct})["grid"]


def derived_grid(call: TileCall, probes: Mapping[str, TileCall]) -> DerivedGrid | None:
    """A function that gives the call's own grid and follows its tile sizes, or None.

    `probes` has, for each such constant, the call with another value for it. Whether the function
    is right for other values is for `Reach` to say.
    """
    axes = tuple(next(_formulas(call, probes, axis), size) for axis, size in enumerate(call.grid))
    return None if axes == call.grid else DerivedGrid(axes)


def _formulas(
    call: TileCall, probes: Mapping[str, TileCall], block: int
) -> Iterator[tuple[TileCount, ...]]:
    """The products of tile counts that equal the grid's axis `block`, those of stores first.

    A product has several counts where the kernel splits one block id among an array's axes.
    """
    arrays = Numbers(call).arrays
    for each in sorted(memory_ops(call.program()), key=lambda each: each.op.kind is Kind.LOAD):
        array, steps = arrays.get(each.array), _steps(each, block)
        if not steps or not array or array.name not in call.args:
            continue
        counts = []
        for axis, step in steps.items():
            names = tuple(
                name
                for name, probe in probes.items()
                if _step_in(probe, each, block, axis) * call.args[name] == step * probe.args[name]
            )
            factor = Fraction(step, math.prod(call.args[name] for name in names))
            counts.append(TileCount(array.name, axis, factor, names))
        follows = max(steps) < len(array.shape) and any(count.constants for count in counts)
        if follows and math.prod(count.of(call.args) for count in counts) == call.grid[block]:
            yield tuple(counts)


def _steps(each: MemoryOp, block: int) -> dict[int, int]:
    """For each axis along which that block id moves the tile, by how much."""
    if not isinstance(each.touch, Touch):
        return {}
    steps = {axis: _step(x.position, block) for axis, x in enumerate(each.touch.axes)}
    return {axis: step for axis, step in steps.items() if step}


def _step(position: Form, block: int) -> int:
    steps = [0]
    for atoms, n in position.terms:
        inside = [inner for atom in atoms for inner in atom.form.atoms()]
        names = {atom.name for atom in inside}
        if "blocks" not in names and any((a.name, a.number) == ("block", block) for a in inside):
            steps.append(n)
    return min(filter(lambda n: n > 0, steps), default=0)


def _step_in(probe: TileCall, like: MemoryOp, block: int, axis: int) -> int:
    same = (each for each in memory_ops(probe.program()) if place_of(each.op) == place_of(like.op))
    return next((_steps(each, block).get(axis, 0) for each in same if each.array == like.array), 0)
