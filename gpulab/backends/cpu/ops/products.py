"""Matrix products. Blocks that share their operands are merged into one large product."""

import math

import numpy as np

from gpulab.backends.cpu.dtypes import dtype_of, unsigned
from gpulab.backends.cpu.ops.table import Function, pure, whole
from gpulab.backends.cpu.rounding import round_to
from gpulab.tileir import Op

_MAX_PENDING_ELEMENTS = 2**22


def product(xs: list[np.ndarray], ys: list[np.ndarray], dtype: type | np.dtype) -> np.ndarray:
    """The sum of `x @ y` over the pairs. The `xs` have one shape, and the `ys` another."""
    x_shape, y_shape = xs[0].shape, ys[0].shape
    row_axis, column_axis = len(x_shape) - 2, len(x_shape) - 1
    only_x = [a for a in range(row_axis) if x_shape[a] > y_shape[a]]
    only_y = [a for a in range(row_axis) if x_shape[a] < y_shape[a]]
    shared = [a for a in range(row_axis) if x_shape[a] == y_shape[a]]
    count, depth = math.prod(x_shape[a] for a in shared), x_shape[-1] * len(xs)

    def joined(tiles: list[np.ndarray], order: list[int], depth_axis: int) -> np.ndarray:
        parts = [tile.transpose(order) for tile in tiles]
        if len(parts) == 1:
            return parts[0].astype(dtype, order="C", copy=False)
        shape = list(parts[0].shape)
        shape[order.index(depth_axis)] = depth
        out = np.empty(shape, dtype)
        return np.concatenate(parts, order.index(depth_axis), out=out, casting="unsafe")

    left = joined(xs, [*shared, *only_y, *only_x, row_axis, column_axis], column_axis)
    right = joined(ys, [*shared, *only_x, row_axis, *only_y, column_axis], row_axis)
    result = left.reshape(count, -1, depth) @ right.reshape(count, depth, -1)
    order = [*shared, *only_x, row_axis, *only_y, column_axis]
    sizes = [*map(max, x_shape[:-2], y_shape[:-2]), x_shape[-2], y_shape[-1]]
    return result.reshape([sizes[a] for a in order]).transpose(np.argsort(order))


class PendingSum:
    """A loop's accumulator whose products wait to be computed together."""

    def __init__(self, total: np.ndarray) -> None:
        self.total = total
        self.xs: list[np.ndarray] = []
        self.ys: list[np.ndarray] = []

    def add(self, x: np.ndarray, y: np.ndarray) -> None:
        if self.xs and (x.shape, y.shape) != (self.xs[0].shape, self.ys[0].shape):
            self.settle()
        self.xs.append(x)
        self.ys.append(y)
        if len(self.xs) * (x.size + y.size) >= _MAX_PENDING_ELEMENTS:
            self.settle()

    def settle(self) -> np.ndarray:
        if self.xs:
            self.total = product(self.xs, self.ys, self.total.dtype) + self.total
            self.xs, self.ys = [], []
        return self.total


def _factors(op: Op, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The operands with their last two axes whole."""
    x_shape, y_shape = (op.operand(name).type.shape for name in "xy")
    return whole(x, x.shape[3:-2] + x_shape[-2:]), whole(y, y.shape[3:-2] + y_shape[-2:])


def deferred_product(op: Op) -> Function:
    """`mmaf` for an accumulator that nothing else reads before its loop ends."""

    def apply(x: np.ndarray, y: np.ndarray, acc: np.ndarray | PendingSum) -> np.ndarray:
        pending = acc if isinstance(acc, PendingSum) else PendingSum(acc)
        pending.add(*_factors(op, x, y))
        return pending  # type: ignore[return-value]

    return apply


@pure("mmaf")
def float_product(op: Op) -> Function:
    element = op.type.element
    dtype = np.float64 if element == "f64" else np.float32

    def apply(x: np.ndarray, y: np.ndarray, acc: np.ndarray) -> np.ndarray:
        x, y = _factors(op, x, y)
        return round_to(product([x], [y], dtype) + acc, element)

    return apply


@pure("mmaf_scaled")
def scaled_product(op: Op) -> Function:
    multiply = float_product(op)
    x_scales, y_scales = (op.operand(name).type.shape for name in ("x_scale", "y_scale"))
    run = op.operand("x").type.shape[-1] // x_scales[-1]

    def apply(*operands: np.ndarray) -> np.ndarray:
        x, y, acc, x_scale, y_scale = (operand.astype(np.float32) for operand in operands)
        x = x * whole(x_scale, x_scales).repeat(run, -1)
        y = y * whole(y_scale, y_scales).repeat(run, -2)
        return multiply(x, y, acc)

    return apply


@pure("mmai")
def integer_product(op: Op) -> Function:
    dtype = dtype_of(op.type.element)
    limits = np.iinfo(dtype)

    def apply(x: np.ndarray, y: np.ndarray, acc: np.ndarray) -> np.ndarray:
        x, y = _factors(op, x, y)
        x = x if op.attrs["signed"] else unsigned(x)
        y = y if op.attrs["signed_rhs"] else unsigned(y)
        total = product([x], [y], np.float64) + acc  # exact: the sums stay far below 2**53
        return total.clip(limits.min, limits.max).astype(dtype)

    return apply
