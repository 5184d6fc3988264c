"""Mathematical functions, where a shading language has none or promises too few digits.

WGSL's sine may be off by 2**-11, and nothing but arithmetic exists for f64. These reduce the
argument and sum a Taylor series. A compiler may assume that there is no NaN, so tests read the bits.
"""

import math
from collections.abc import Callable
from fractions import Fraction

from gpulab.backends.webgpu.threads.code import subroutine
from gpulab.backends.webgpu.threads.nodes import INTEGER_OF, WIDTHS, Expr, apply, opaque, select

_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025")
_FRACTION_BITS = {"f32": 23, "f64": 52}
_BIAS = {"f32": 127, "f64": 1023}
_MOST_SQUARINGS = 64


def _bits(x: Expr) -> Expr:
    return x.bitcast(INTEGER_OF[x.type])


def _magnitude(x: Expr) -> Expr:
    return _bits(x) & 2 ** (WIDTHS[x.type] - 1) - 1


@subroutine
def is_nan(x: Expr) -> Expr:
    return (_bits(x.like(math.inf)) << 1).below(_bits(x) << 1)


def _is_finite(x: Expr) -> Expr:
    """The sign is shifted out. NVIDIA's driver can lose a mask that follows an `abs`."""
    return (_bits(x) << 1).below(_bits(x.like(math.inf)) << 1)


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    return ((_bits(x) ^ _magnitude(x)) | _magnitude(size)).bitcast(x.type)


def _series(x: Expr, term: Callable[[int], float], counts: tuple[int, int]) -> Expr:
    """The sum of `term(n) * x**n`, with as many terms as f32 and f64 need."""
    *rest, last = map(term, range(counts[x.type == "f64"]))
    total = x.like(last)
    for coefficient in reversed(rest):
        total = apply("fma", total, x, x.like(coefficient))
    return total


def _less(x: Expr, count: Expr, piece: Expr | float) -> Expr:
    """`x - count * piece`, hidden so that a driver can't merge it with the next such step."""
    return opaque(apply("fma", count, -x.like(piece), x))


def _less_multiples(x: Expr, count: Expr, unit: Fraction) -> Expr:
    """`x - count * unit`. The unit is cut into short pieces, whose products are exact."""
    digits = 10 if x.type == "f32" else 27
    for place in range(1, 4):
        piece = Fraction(round(unit * 2 ** (digits * place - 1)), 2 ** (digits * place - 1))
        x, unit = _less(x, count, float(piece)), unit - piece
    return _less(x, count, float(unit))


def _clamped(x: Expr, limit: float) -> Expr:
    return select(x > limit, limit, select(x < -limit, -limit, x))


@subroutine
def flushed(x: Expr) -> Expr:
    subnormal = _magnitude(x) < 2 ** _FRACTION_BITS[x.type]
    return select(subnormal, _with_sign_of(x, x.like(0)), x)


@subroutine
def larger(a: Expr, b: Expr) -> Expr:
    return select((a < b) | is_nan(a), b, a)


@subroutine
def smaller(a: Expr, b: Expr) -> Expr:
    return select((b < a) | is_nan(a), b, a)


@subroutine
def divide(x: Expr, y: Expr) -> Expr:
    """A GPU multiplies by a reciprocal. One step of Newton's makes 21 / 7 exactly 3 again."""
    rough = opaque(x / y)
    better = opaque(apply("fma", _less(x, rough, y), 1 / y, rough))
    return select(_is_finite(better) & (better * y).eq(x) & ~(rough * y).eq(x), better, rough)


@subroutine
def root(x: Expr) -> Expr:
    """The square root. One step of Newton's makes that of a square exact."""
    rough = opaque(apply("sqrt", x))
    better = opaque(apply("fma", _less(x, rough, rough), 0.5 / rough, rough))
    exact = _is_finite(better) & (better * better).eq(x) & ~(rough * rough).eq(x)
    return select(exact, better, rough)


@subroutine
def _short_remainder(x: Expr, y: Expr) -> Expr:
    """Of numbers that aren't negative. It is exact while the quotient has half a float's digits."""
    count = apply("floor", divide(x, y))  # llvmpipe's `trunc` is wrong for an f64 past 2**24
    head = (_bits(y) & -(2 ** (_FRACTION_BITS[y.type] // 2 + 1))).bitcast(y.type)
    rest = _less(_less(x, count, head), count, y - head)
    rest = select(rest < 0, rest + y, select(rest >= y, rest - y, rest))
    return select(x < y, x, rest)


@subroutine
def remainder(x: Expr, y: Expr) -> Expr:
    """A long division of three steps. Past their reach it is NaN, or 0 by a power of two."""
    fraction = _FRACTION_BITS[y.type]
    base, rest = 2.0 ** ((fraction + 1) // 2), abs(x)
    for place in (2, 1, 0):
        rest = _short_remainder(rest, abs(y) * base**place)
    divides = (_bits(y) & 2**fraction - 1).eq(0) & (abs(y) > 0) & _is_finite(x)
    rest = select(abs(x) >= abs(y) * base**3, select(divides, x.like(0), math.nan), rest)
    return _with_sign_of(x, rest)


def _scaled(reduced: Expr, power: Expr) -> Expr:
    """`e**reduced * 2**power`, in two steps so that the result may be subnormal or infinite."""
    result, whole = _series(reduced, lambda n: 1 / math.factorial(n), (8, 14)), power.to("i32")
    for each in (whole >> 1, whole - (whole >> 1)):
        result *= ((each + 1023).to("i64") << 52).bitcast("f64")
    return result


@subroutine
def _exp(x: Expr) -> Expr:
    power = apply("round", (within := _clamped(x, 800)) * float(1 / _LN2))
    return select(is_nan(x), x, _scaled(_less_multiples(within, power, _LN2), power))


@subroutine
def _exp2(x: Expr) -> Expr:
    power = apply("round", within := _clamped(x, 1200))
    return select(is_nan(x), x, _scaled((within - power) * float(_LN2), power))


def exp(x: Expr) -> Expr:
    return apply("exp", x) if x.type == "f32" else _exp(x)


def exp2(x: Expr) -> Expr:
    return apply("exp2", x) if x.type == "f32" else _exp2(x)


def _logarithm(x: Expr, of_two: float, of_e: float) -> Expr:
    """In the base in which the logarithms of 2 and of e are `of_two` and `of_e`."""
    fraction, tiny = _FRACTION_BITS[x.type], x < 2.0 ** (1 - _BIAS[x.type])
    bits = _bits(select(tiny, x * 2.0**fraction, x))
    power = (bits - _bits(x.like(math.sqrt(0.5)))) >> fraction
    near_one = (bits - (power << fraction)).bitcast(x.type)
    ratio = (near_one - 1) / (near_one + 1)
    rest = ratio * _series(ratio * ratio, lambda n: 2 * of_e / (2 * n + 1), (5, 11))
    whole = (power.to("i32") - select(tiny, fraction, 0)).to(x.type)
    result = select(x < 0, math.nan, apply("fma", whole, x.like(of_two), rest))
    return select(x.eq(0), -math.inf, select(_is_finite(x) | (x < 0), result, x))


@subroutine
def log(x: Expr) -> Expr:
    return _logarithm(x, float(_LN2), 1)


@subroutine
def log2(x: Expr) -> Expr:
    return _logarithm(x, 1, float(1 / _LN2))


def _turned(x: Expr, quarters: int) -> Expr:
    """The sine of `x + quarters * pi / 2`."""
    count = apply("round", x * float(1 / _HALF_PI))
    angle = _clamped(select(count.eq(0), x, _less_multiples(x, count, _HALF_PI)), 1)
    square, quarter = angle * angle, (count - 4 * apply("floor", count * 0.25)).to("i32") + quarters
    sine = angle * _series(square, lambda n: (-1) ** n / math.factorial(2 * n + 1), (5, 9))
    cosine = _series(square, lambda n: (-1) ** n / math.factorial(2 * n), (6, 10))
    result = select((quarter & 1).eq(0), sine, cosine)
    return select(_is_finite(x), select((quarter & 2).eq(0), result, -result), math.nan)


@subroutine
def sin(x: Expr) -> Expr:
    return _turned(x, 0)


@subroutine
def cos(x: Expr) -> Expr:
    return _turned(x, 1)


def _small_sinh(x: Expr) -> Expr:
    return x * _series(x * x, lambda n: 1 / math.factorial(2 * n + 1), (6, 10))


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Half of `e**|x|` and of `e**-|x|`. The first is finite for as long as it can be."""
    half = exp(abs(x) * 0.5)
    return 0.5 * half * half, 0.5 * exp(-abs(x))


@subroutine
def sinh(x: Expr) -> Expr:
    large, small = _halves(x)
    return select(abs(x) < 1, _small_sinh(x), _with_sign_of(x, large - small))


@subroutine
def cosh(x: Expr) -> Expr:
    large, small = _halves(x)
    return large + small


@subroutine
def tanh(x: Expr) -> Expr:
    sine, decay = _small_sinh(x), exp(-2 * abs(x))
    near_zero = sine / apply("sqrt", apply("fma", sine, sine, x.like(1)))
    return select(abs(x) < 0.5, near_zero, _with_sign_of(x, (1 - decay) / (1 + decay)))


@subroutine
def atan2(y: Expr, x: Expr) -> Expr:
    steep = abs(x) < abs(y)
    slope = select(steep, abs(x), abs(y)) / select(steep, abs(y), abs(x))
    slope = select(y.eq(0), 0, select(abs(x).eq(abs(y)), 1, slope))
    for _ in range(2):  # each halves the angle
        slope /= 1 + apply("sqrt", 1 + slope * slope)
    angle = slope * _series(slope * slope, lambda n: 4 * (-1) ** n / (2 * n + 1), (6, 12))
    angle = select(steep, math.pi / 2 - angle, angle)
    angle = _with_sign_of(y, select(_bits(x) < 0, math.pi - angle, angle))
    return select(is_nan(x) | is_nan(y), math.nan, angle)


@subroutine
def _power(x: Expr, y: Expr) -> Expr:
    size = select(abs(x).eq(1), 1, exp2(y * log2(abs(x))))
    whole, odd = apply("floor", y).eq(y), apply("floor", y * 0.5) < y * 0.5
    result = select(whole & odd, _with_sign_of(x, size), size)
    result = select(((x < 0) & _is_finite(x) & ~whole) | is_nan(x) | is_nan(y), math.nan, result)
    return select(y.eq(0) | x.eq(1), 1, select(y.eq(1), x, result))


def power(x: Expr, y: Expr) -> Expr:
    count = y.known
    if count is None or not abs(count) <= _MOST_SQUARINGS or count % 1:
        return _power(x, y)
    result = x.like(1)
    for digit in f"{abs(int(count)):b}":
        result = result * result * x if digit == "1" else result * result
    return divide(x.like(1), result) if count < 0 else result
