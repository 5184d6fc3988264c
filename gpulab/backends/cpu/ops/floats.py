"""Floating-point arithmetic and casts. A narrow type computes in float32 and rounds every op."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpulab.backends.cpu.dtypes import dtype_of, signed, unsigned
from gpulab.backends.cpu.ops.table import COMPARISONS, Function, pure
from gpulab.backends.cpu.rounding import (
    DIRECTED,
    exact_product,
    exact_sum,
    flush_subnormals,
    round_exact,
    round_to,
    widen,
)
from gpulab.tileir import Op

Exact = tuple[np.ndarray, np.ndarray]


def _product_past_underflow(x: np.ndarray, y: np.ndarray) -> Exact:
    """Where the product's error is too small to hold, a directed rounding still needs its sign."""
    product, lost = exact_product(x, y)
    (a, a_exponent), (b, b_exponent) = np.frexp(x), np.frexp(y)
    scaled, scaled_lost = exact_product(a, b)
    sign = np.sign(scaled - np.ldexp(product, -a_exponent - b_exponent) + scaled_lost)
    return product, np.where(lost == 0, sign * np.finfo(np.float64).smallest_subnormal, lost)


def _exact_fma(
    x: np.ndarray, y: np.ndarray, z: np.ndarray, multiply: Callable[..., Exact] = exact_product
) -> Exact:
    product, low = multiply(x, y)
    total, lost = exact_sum(product, z)
    rest, tail = exact_sum(lost, low)
    nearest, error = exact_sum(total, rest)
    usable = np.isfinite(total) & (rest != 0)
    overflow = np.where(np.isfinite(product), lost, low * np.isfinite(z))
    return np.where(usable, nearest, total), np.where(
        usable, error + tail, overflow * ~np.isfinite(total)
    )


def _exact_quotient(x: np.ndarray, y: np.ndarray) -> Exact:
    quotient = x / y
    product, low = exact_product(quotient, y)
    return quotient, np.where(y == 0, 0, (x - product - np.nan_to_num(low)) * np.sign(y))


def _exact_root(x: np.ndarray) -> Exact:
    root = np.sqrt(x)
    square, low = exact_product(root, root)
    return root, x - square - low


def _fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    if x.itemsize == 8:
        return _exact_fma(x, y, z)[0]
    return np.multiply(x, y, dtype=np.float64) + z  # the product is exact


_EXACT: dict[str, Callable[..., Exact]] = {
    "addf": exact_sum,
    "subf": lambda x, y: exact_sum(x, -y),
    "mulf": _product_past_underflow,
    "divf": _exact_quotient,
    "sqrt": _exact_root,
    "fma": partial(_exact_fma, multiply=_product_past_underflow),
}

_NEAREST: dict[str, Function] = {
    "addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide, "fma": _fma,
    "remf": np.fmod, "negf": np.negative, "absf": np.abs, "ceil": np.ceil, "floor": np.floor,
    "maxf": np.fmax, "minf": np.fmin, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2, "fpowf": np.power,
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "atan2": np.arctan2,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
}  # fmt: skip
# The version that propagates NaN, and what makes the winner's bits of two equal numbers.
_EXTREMES = {"maxf": (np.maximum, np.bitwise_and), "minf": (np.minimum, np.bitwise_or)}
# The operands of a sum, changed so that its sign flips.
_NEGATED: dict[str, Callable[..., tuple]] = {
    "addf": lambda x, y: (-x, -y),
    "subf": lambda x, y: (-x, -y),
    "fma": lambda x, y, z: (-x, y, -z),
}


def _with_signed_zeros(extreme: Function, merge: Function) -> Function:
    """The GPU counts -0 as less than 0."""

    def apply(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result, ties = extreme(x, y), x == y
        return (
            np.where(ties, merge(signed(x), signed(y)).view(x.dtype), result)
            if ties.any()
            else result
        )

    return apply


@pure(*_NEAREST)
def arithmetic(op: Op) -> Function:
    element, mode = op.type.element, op.attrs.get("rounding")
    function = _NEAREST[op.name]
    if op.name in _EXTREMES:
        propagating, merge = _EXTREMES[op.name]
        function = _with_signed_zeros(propagating if op.attrs["propagate_nan"] else function, merge)

    def directed(*xs: np.ndarray) -> np.ndarray:
        nearest, error = _EXACT[op.name](*(x.astype(np.float64) for x in xs))
        if mode == "down" and op.name in _NEGATED:
            # Terms that cancel give -0 in this mode alone.
            nearest = np.where(nearest == 0, -function(*_NEGATED[op.name](*xs)), nearest)
        return round_exact(nearest, error, element, str(mode))

    def nearest(*xs: np.ndarray) -> np.ndarray:
        return round_to(function(*map(widen, xs)), element)

    rounded = directed if mode in DIRECTED else nearest
    if op.attrs.get("ftz"):
        return lambda *xs: flush_subnormals(rounded(*map(flush_subnormals, xs)))
    native = rounded is nearest and element in ("f32", "f64") and function is not _fma
    return function if native else rounded


@pure("fpowi")
def integer_power(op: Op) -> Function:
    return lambda x, n: round_to(np.power(x.astype(np.float64), n), op.type.element)


@pure("cmpf")
def compare(op: Op) -> Function:
    predicate, ordered = op.attrs["predicate"], op.attrs["ordered"]
    test = COMPARISONS[predicate]
    if ordered == (predicate != "ne"):  # what NumPy makes of a NaN
        return lambda x, y: test(widen(x), widen(y))
    return lambda x, y: np.where((x != x) | (y != y), not ordered, test(widen(x), widen(y)))


@pure("ftof")
def float_to_float(op: Op) -> Function:
    return lambda x: round_to(widen(x), op.type.element, op.attrs["rounding"])


@pure("itof")
def integer_to_float(op: Op) -> Function:
    element = op.type.element

    def convert(x: np.ndarray) -> np.ndarray:
        x = x if op.attrs["signed"] else unsigned(x)
        return round_to(x.astype(np.float32 if element == "f32" else np.float64), element)

    return convert


@pure("ftoi")
def float_to_integer(op: Op) -> Function:
    """Truncates, and saturates as the GPU's conversion does, which is at least 16 bits wide."""
    target = dtype_of(op.type.element)
    wide = np.dtype(f"{'i' if op.attrs['signed'] else 'u'}{max(target.itemsize, 2)}")
    limits = np.iinfo(wide)

    def convert(x: np.ndarray) -> np.ndarray:
        x = widen(x)
        if target.kind == "b":
            return x != 0
        result = x.astype(wide)
        if not (x.min() > limits.min - 1.0 and x.max() < float(limits.max)):
            result[x >= float(limits.max)] = limits.max
            result[x <= limits.min] = limits.min
            top_bit = np.iinfo(f"i{wide.itemsize}").min
            signed(result)[np.isnan(x)] = top_bit if 8 in (x.itemsize, wide.itemsize) else 0
        return result.astype(target, copy=False)

    return convert
