"""Integer and pointer arithmetic. Integers are held signed, and wrap."""

import numpy as np

from gpulab.backends.cpu.dtypes import dtype_of, signed, unsigned
from gpulab.backends.cpu.ops.table import COMPARISONS, Function, pure
from gpulab.tileir import Op


def _as_operands(op: Op, function: Function) -> Function:
    """Gives `function` its operands with the op's sign, and holds its result in the op's type."""
    is_signed, one_bit = op.attrs.get("signed", True), op.inputs[0].type.element == "i1"
    target = dtype_of(op.type.element)
    if is_signed and not one_bit and target == dtype_of(op.inputs[0].type.element):
        return function

    def operand(x: np.ndarray) -> np.ndarray:
        if not is_signed:
            return unsigned(x)
        return -signed(x) if one_bit else x

    def apply(*xs: np.ndarray) -> np.ndarray:
        result = function(*map(operand, xs))
        if result.dtype == target:
            return result
        if target.kind == "b":
            return (result & 1).astype(bool)
        return signed(result) if result.itemsize == target.itemsize else result.astype(target)

    return apply


_PLAIN: dict[str, Function] = {
    "addi": np.add, "subi": np.subtract, "muli": np.multiply, "negi": np.negative, "absi": np.abs,
    "maxi": np.maximum, "mini": np.minimum, "exti": lambda x: x, "trunci": lambda x: x,
}  # fmt: skip
_BITWISE = {"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor}
_SHIFTS = {"shli": np.left_shift, "shri": np.right_shift}


@pure(*_PLAIN)
def arithmetic(op: Op) -> Function:
    return _as_operands(op, _PLAIN[op.name])


@pure(*_BITWISE)
def bitwise(op: Op) -> Function:
    return _BITWISE[op.name]


@pure("cmpi")
def compare(op: Op) -> Function:
    return _as_operands(op, COMPARISONS[op.attrs["predicate"]])


@pure(*_SHIFTS)
def shift(op: Op) -> Function:
    move = _SHIFTS[op.name]
    if op.type.element == "i64":  # the GPU reads 32 bits of the count
        return _as_operands(op, lambda x, count: move(x, count & 0xFFFFFFFF))
    return _as_operands(op, move)


# Dividing by zero is undefined. The GPU sets every bit, and then rounds that as it would a quotient.
@pure("divi")
def divide(op: Op) -> Function:
    mode = op.attrs["rounding"]

    def quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = x // y
        if mode != "down":
            inexact = result * y != x
            result += inexact if mode == "up" else inexact & (result < 0)
        if y.all():
            return result
        ones = ~np.zeros_like(x)
        rounded = {"down": ones - (x < 0), "up": ones + ((x > 0) | (x.dtype.kind == "u"))}
        return np.where(y == 0, rounded.get(mode, ones), result)

    return _as_operands(op, quotient)


@pure("remi")
def remainder(op: Op) -> Function:
    def rest(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.fmod(x, y) if y.all() else np.where(y == 0, ~x.dtype.type(0), np.fmod(x, y))

    return _as_operands(op, rest)


@pure("offset")
def offset(op: Op) -> Function:
    return np.add
