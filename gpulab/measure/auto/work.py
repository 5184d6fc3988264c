"""What one block does, counted from the IR, and how that grows with the tile sizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.measure.auto.reach import Numbers, memory_ops, place_of
from gpulab.measure.roofline import unit_of
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind, Op, Region
from gpulab.tileir.counts import flops
from gpulab.tileir.ir import BITS
from gpulab.tileir.touches import Touch

_UNKNOWN_TURNS = 8


@dataclass(frozen=True)
class Work:
    """`steps` has a size, a count of runs and a width for each access, product and loop.

    An access's size and width are in bytes: of its tile, and of one stretch of memory in that. A
    product's are its FLOPs and its accumulator's elements. Any number may be an array of them.
    """

    blocks: Any
    steps: dict[tuple, Any]
    array_bytes: int
    unit: tuple[str, bool]

    def of_kind(self, kind: Kind) -> list[Any]:
        return [step for key, step in self.steps.items() if key[0] in kind]

    def scaled(
        self, doublings: np.ndarray, slopes: Sequence[Mapping[tuple, Any]], blocks: Any
    ) -> "Work":
        """For many sets of tile sizes, with no compile. `doublings` has a row for each set."""
        steps = {}
        for key, step in self.steps.items():
            powers = np.array([slope.get(key, np.zeros(3)) for slope in slopes]).reshape(-1, 3)
            steps[key] = np.maximum(step * 2.0 ** (doublings @ powers), 1).T
        return Work(blocks, steps, self.array_bytes, self.unit)

    def slope(self, other: "Work", ratio: float) -> dict[tuple, Any]:
        """The power with which each number follows a constant that is `ratio` times ours in `other`."""
        return {
            key: np.round(np.log2(other.steps[key] / step) / math.log2(ratio))
            for key, step in self.steps.items()
            if key in other.steps
        }


def work_of(call: TileCall) -> Work:
    program, numbers = call.program(), Numbers(call)
    found = {each.op: each for each in memory_ops(program)}
    counters = [c for x in found.values() if isinstance(x.touch, Touch) for c in x.touch.counters]
    turns = {c.atom.number: max(numbers.turns(c), 1) for c in counters if c.atom}

    def walk(region: Region, runs: float) -> Iterator[tuple[Op, float]]:
        for op in region.ops:
            own = runs
            if op.kind in Kind.LOOP:
                index = op.regions[0].parameters[0].number if op.kind is Kind.FOR else None
                own *= turns.get(index, _UNKNOWN_TURNS) if index is not None else 1
            yield op, own
            for inner in op.regions if op.kind in Kind.CONTROL else ():
                yield from walk(inner, own)

    steps: dict[tuple, Any] = {}
    step: tuple[float, float, float]
    for op, runs in walk(program.body, 1):
        if each := found.get(op):
            array = numbers.arrays.get(each.array)
            itemsize = array.dtype.itemsize if array else 4
            strides = [x.stride for x in each.touch.axes] if isinstance(each.touch, Touch) else []
            along = [
                n for n, s in zip(each.lengths, strides, strict=True) if s.span(numbers)[0] == 1
            ]
            width = max(along, default=1 if strides else each.tile[-1] if each.tile else 1)
            step = math.prod(each.tile) * itemsize, runs, width * itemsize
        elif op.kind is Kind.MATMUL:
            step = flops(op), runs, op.type.size * BITS[op.type.element] / 32
        elif op.kind is Kind.FOR:
            step = 1, runs, 1
        else:
            continue
        key = (*place_of(op), each and each.array)
        # The copies that a static loop makes count as more runs.
        steps[key] = np.array(step, float) + (steps[key] * [0, 1, 0] if key in steps else 0)
    effects = call.effects()
    moved = sum(a.size * a.dtype.itemsize for arrays in effects for a in arrays)
    return Work(math.prod(call.grid), steps, moved, unit_of(program))
