"""The variance of an op's result, from its operands and theirs. None is a variance of zero.

An integer or a boolean has one only where a float that it comes from is too close to call.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from gpulab.backends.cpu.dtypes import unsigned
from gpulab.backends.cpu.ops import PURE
from gpulab.backends.cpu.ops.products import product
from gpulab.backends.cpu.ops.table import whole
from gpulab.backends.cpu.rounding import FORMATS, Format
from gpulab.tileir import Kind, Op, TileType, Value
from gpulab.tileir.ir import BITS, FLOAT_BITS

Variance = np.ndarray | None
Tiles = Sequence[np.ndarray]
# Takes the operands, their variances and the result.
Rule = Callable[[Tiles, Sequence[Variance], np.ndarray], Variance]

# An error counts as rounding up to this many standard deviations, which 10¹¹ elements stay within.
SIGMAS = 7

_FORMATS = FORMATS | {"f64": Format(52, -1022, float(np.finfo(np.float64).max))}
_APPROXIMATE = {"tanh": ("tf32", 1)}  # fast versions that are good to only this type's ulps
_PRODUCTS_AT_ONCE = 16  # a tensor core rounds its accumulator after about this many


def half_ulp(x: np.ndarray, element: str) -> np.ndarray:
    format = _FORMATS[element]
    exponent = np.where(x == 0, format.min_exponent, np.frexp(x)[1] - 1)
    return np.ldexp(0.5, np.maximum(exponent, format.min_exponent) - format.fraction_bits)


def rounding(x: np.ndarray, element: str) -> np.ndarray:
    """The variance of one rounding. Wide types get more, for sums that go in another order."""
    return (half_ulp(x, element) * (4 if BITS[element] >= 32 else 1)) ** 2 / 3


def literal(x: np.ndarray, element: str) -> Variance:
    """A number that was typed, or passed from Python, has been rounded to float32 or less."""
    x = wide(x)
    exact = (np.frexp(x)[0] * 16 % 1 == 0) | ((x % 1 == 0) & (abs(x) <= 256)) | ~np.isfinite(x)
    narrow = "f32" if element == "f64" else element
    return None if exact.all() else half_ulp(x, narrow) ** 2 / 3 * ~exact


def wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64, copy=False)


def filled(variance: Variance, like: np.ndarray) -> np.ndarray:
    return np.zeros((1,) * like.ndim) if variance is None else variance


def total(*variances: Variance) -> Variance:
    present = [variance for variance in variances if variance is not None]
    return reduce(np.add, present) if present else None


def rule_for(op: Op, only_stored: bool) -> Rule:
    """`only_stored` says that the result goes to memory and nowhere else."""
    if op.kind in Kind.MOVE:
        return _moved(op)
    if op.kind is Kind.SELECT:
        return _selected
    if op.kind is Kind.MATMUL and op.info.rounds:
        return _product(op)
    if op.kind is Kind.CAST and op.info.rounds:
        return _cast(op, only_stored)
    if op.kind not in (Kind.ARITHMETIC, Kind.COMPARISON, Kind.CAST) or op.type.element == "ptr":
        return lambda xs, variances, result: None
    if op.inputs[0].type.element not in FLOAT_BITS:
        return _added
    inherited = _HANDED_ON.get(op.name) or _shaken(op)
    if not op.info.rounds:
        return inherited
    element, ulps = op.type.element, 1 if op.info.rounds == "once" else 4
    if op.attrs.get("rounding") == "approx" and element == "f32":
        element, ulps = _APPROXIMATE.get(op.name, (element, 8))
    return lambda xs, variances, result: total(
        inherited(xs, variances, result), ulps**2 * rounding(wide(result), element)
    )


def _moved(op: Op) -> Rule:
    function, tiles = PURE[op.name](op), op.info.moves

    def rule(xs: Tiles, variances: Sequence[Variance], result: np.ndarray) -> Variance:
        if all(variance is None for variance in variances[:tiles]):
            return None
        return function(*map(filled, variances[:tiles], xs), *xs[tiles:])

    return rule


def _selected(xs: Tiles, variances: Sequence[Variance], result: np.ndarray) -> Variance:
    (condition, x, y), (doubt, *sides) = xs, variances
    if all(variance is None for variance in variances):
        return None
    first, second = map(filled, sides, (x, y))
    chosen = np.where(condition, first, second)
    if doubt is None:
        return chosen
    return np.where(doubt > 0, first + second + ((wide(x) - wide(y)) / SIGMAS) ** 2, chosen)


def _added(xs: Tiles, variances: Sequence[Variance], result: np.ndarray) -> Variance:
    return total(*variances)


def _multiplied(xs: Tiles, variances: Sequence[Variance], result: np.ndarray) -> Variance:
    pairs = zip(variances[:2], xs[1::-1], strict=True)
    return total(*(v * wide(other) ** 2 for v, other in pairs if v is not None), *variances[2:])


_HANDED_ON = {"addf": _added, "subf": _added, "mulf": _multiplied, "fma": _multiplied}


def _shaken(op: Op) -> Rule:
    """Moves each operand as far as it may be off, and sees how far the result follows."""

    def in_float64(value: Value) -> Value:
        element = "f64" if value.type.element in FLOAT_BITS else value.type.element
        return Value(value.number, TileType(element, value.type.shape))

    attrs = op.attrs | {"rounding": "even", "ftz": False}
    function = PURE[op.name](replace(op, results=(in_float64(op.results[0]),), attrs=attrs))

    def rule(xs: Tiles, variances: Sequence[Variance], result: np.ndarray) -> Variance:
        if all(variance is None for variance in variances):
            return None
        xs = list(map(wide, xs))
        centre = wide(function(*xs))

        def shift(place: int, step: np.ndarray) -> np.ndarray:
            moved = function(*xs[:place], xs[place] + step, *xs[place + 1 :])
            return abs(wide(moved) - centre)

        steps = ((i, SIGMAS * np.sqrt(v)) for i, v in enumerate(variances) if v is not None)
        return total(*((np.fmax(shift(i, s), shift(i, -s)) / SIGMAS) ** 2 for i, s in steps))

    return rule


def _cast(op: Op, only_stored: bool) -> Rule:
    element, source = op.type.element, op.inputs[0].type.element
    widens = source in _FORMATS and (
        _FORMATS[source].fraction_bits <= _FORMATS[element].fraction_bits
        and _FORMATS[source].min_exponent >= _FORMATS[element].min_exponent
    )
    if widens:
        return lambda xs, variances, result: variances[0]

    def rule(xs: Tiles, variances: Sequence[Variance], result: np.ndarray) -> Variance:
        x = wide(unsigned(xs[0]) if op.attrs.get("signed") is False else xs[0])
        before, half = filled(variances[0], x), half_ulp(wide(result), element)
        # What saturation or overflow loses is not rounding.
        lost = np.minimum(
            abs(wide(result) - x), half * (1 if op.attrs["rounding"] == "even" else 2)
        )
        if BITS[element] > 8:
            return before + np.where((lost > 0) | (before > 0), half**2 / 3, 0)
        # These steps are so coarse that the error itself serves better than its bound. Where it
        # meets no other, it can at most double, if a near tie falls the other way.
        own = lost * (2.1 / SIGMAS if only_stored else 1)
        return before + own**2 + np.minimum(4 * before, half**2 / 3)

    return rule


def _product(op: Op) -> Rule:
    shapes = [value.type.shape for value in op.inputs]
    depth, element = shapes[0][-1], op.type.element
    roundings = float(depth if element != "f16" else max(depth // _PRODUCTS_AT_ONCE, 1))
    if BITS[op.inputs[0].type.element] <= 8 and element != "f16":
        # These tensor cores keep some 14 bits of a sum, and cut off the rest.
        element, roundings = (
            "tf32",
            depth / _PRODUCTS_AT_ONCE * (1 if op.attrs.get("fast") else 0.1),
        )

    def times(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return product([whole(x, shapes[0])], [whole(y, shapes[1])], np.float64)

    def rule(xs: Tiles, variances: Sequence[Variance], result: np.ndarray) -> Variance:
        x, y, acc, *scales = (wide(each) ** 2 for each in xs)
        x_scale = y_scale = np.ones(())
        if scales:
            run = depth // shapes[3][-1]
            x_scale = whole(scales[0], shapes[3]).repeat(run, -1)
            y_scale = whole(scales[1], shapes[4]).repeat(run, -2)
        x, y = x * x_scale, y * y_scale
        partial_sums = np.sqrt(times(x, y) + acc + wide(result) ** 2)
        return total(
            roundings * rounding(partial_sums, element),
            None if variances[0] is None else times(variances[0] * x_scale, y),
            None if variances[1] is None else times(x, variances[1] * y_scale),
            variances[2],
        )

    return rule
