"""Where each element of a memory op lies, and whether it is to be touched."""

from collections.abc import Callable
from typing import NamedTuple

from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.bindings import MemoryRoute
from gpulab.backends.webgpu.threads.layouts import Index, axis_bits, picked, split_number
from gpulab.backends.webgpu.threads.nodes import TRUE, Expr, high, low
from gpulab.backends.webgpu.threads.tiles import TileValues
from gpulab.tileir import Op


class Address(NamedTuple):
    """`run` counts runs from the start of the binding, and `active` says whether to touch it.

    A run is the elements that the route moves at once: `RUN` of them, or more often one.
    """

    run: Expr
    active: Expr


def addresses(tiles: TileValues, op: Op, route: MemoryRoute) -> Callable[[Index], Address]:
    """A function from an element's index to its address. Ask for the first element of a run."""
    pointer = tiles[op.operand("pointer")]
    if not (view := op.attrs.get("view")):
        mask = tiles[op.operand("mask")] if "mask" in op.operands else lambda index: TRUE
        return lambda index: Address(pointer(index), mask(index))
    shape, strides = (
        [low(tiles.scalar(op.operands[name][axis])) for axis in view.order]
        for name in ("shape", "strides")
    )

    def address(index: Index) -> Address:
        # The part that is the same for all of a thread's elements is kept apart, and shared.
        start, beyond, active = pointer(()), pointer(()).like(0), TRUE
        for axis, bits in enumerate(axis_bits(view.tile)):
            given = op.operands["index"][axis]
            sparse = axis == view.sparse_axis
            number = tiles[given](picked(index, bits) if sparse else ())
            if number.type == "i64":
                active &= high(number).eq(low(number) >> 31)
            number = narrow.integer(low(number), given.type.element, signed=True)
            varying, known = (number, 0) if sparse else split_number(picked(index, bits))
            position = varying if sparse else number * view.steps[axis] + varying
            active &= (position + known).below(shape[axis])
            start, beyond = start + position * strides[axis], beyond + strides[axis] * known
        return Address((start >> route.run_bits) + (beyond >> route.run_bits), active)

    return address
