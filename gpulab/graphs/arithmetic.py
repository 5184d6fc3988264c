"""Operations that a CPU and a GPU disagree on, or that one of Numba's targets lacks."""

import math
import operator
from typing import Any

import numpy as np

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_LIMIT = 2.0**63


def truncate(x: Any) -> Any:
    # An int near the limit equals it as a float, but only a float equals its own neighbour.
    if x >= _LIMIT and x - 1 == x:
        return _HIGHEST
    if x < -_LIMIT:
        return _LOWEST
    return np.int64(x) if x == x else 0


def floor(x: Any) -> Any:
    whole = truncate(x)
    return whole - 1 if whole > x and whole != _LOWEST else whole


def ceil(x: Any) -> Any:
    whole = truncate(x)
    return whole + 1 if whole < x and whole != _HIGHEST else whole


def nearest(x: Any) -> Any:
    below = floor(x)
    up = x - below > 0.5 or (x - below == 0.5 and below & 1 == 1)
    return below + 1 if up and below != _HIGHEST else below


def shift_left(a: Any, count: Any) -> Any:
    shifted = a << (np.int64(count) & 63)
    return shifted if 0 <= count < 64 else shifted ^ shifted


def shift_right(a: Any, count: Any) -> Any:
    return a >> (np.int64(count) if 0 <= count < 64 else 63)


def smaller(a: Any, b: Any) -> Any:
    return b if b < a else a


def larger(a: Any, b: Any) -> Any:
    return b if b > a else a


def logarithm(x: Any, base: Any) -> Any:
    return math.log(x) / math.log(base)


def remainder(x: Any, y: Any) -> Any:
    return math.copysign(abs(float(x)) % abs(float(y)), float(x))


def divisor(a: Any, b: Any) -> Any:
    a, b = abs(a | 0), abs(b | 0)  # `|` refuses a float, as Python's gcd does
    while b:
        a, b = b, a % b
    return a


def factorial(n: Any) -> Any:
    product = 1
    for factor in range(2, min(n | 0, 66) + 1):  # from 66! on, the low 64 bits are zeros
        product *= factor
    return product


def integer_root(n: Any) -> Any:
    root = truncate(math.sqrt(float(n | 0)))
    return root - 1 if root > 0 and root * root > n else root


# By the function that each stands in for, and the number of its arguments.
STAND_INS = {
    (int, 1): truncate,
    (math.trunc, 1): truncate,
    (math.floor, 1): floor,
    (math.ceil, 1): ceil,
    (round, 1): nearest,
    (operator.lshift, 2): shift_left,
    (operator.ilshift, 2): shift_left,
    (operator.rshift, 2): shift_right,
    (operator.irshift, 2): shift_right,
    (min, 2): smaller,
    (max, 2): larger,
    (math.log, 2): logarithm,
    (math.fmod, 2): remainder,
    (math.gcd, 2): divisor,
    (math.factorial, 1): factorial,
    (math.isqrt, 1): integer_root,
}
