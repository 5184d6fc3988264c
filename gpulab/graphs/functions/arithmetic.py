"""Operations in which a CPU or a GPU differs from Python, or that one of Numba's targets lacks."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_LIMIT = 2.0**63
_EXACT = 2.0**53  # floats hold every int up to here
_EXACT_POWERS = 22  # and every power of ten up to this one


# Adding 0 turns a bool into an int.
def whole(n: Any) -> Any:
    return n + 0


def truncate(x: Any) -> Any:
    if x >= _LIMIT:
        return _HIGHEST
    if x < -_LIMIT:
        return _LOWEST
    return np.int64(x) if x == x else 0


def floor(x: Any) -> Any:
    cut = truncate(x)
    return cut - 1 if cut > x and cut != _LOWEST else cut


def ceil(x: Any) -> Any:
    cut = truncate(x)
    return cut + 1 if cut < x and cut != _HIGHEST else cut


def nearest(x: Any) -> Any:
    below = floor(x)
    up = x - below > 0.5 or (x - below == 0.5 and below & 1 == 1)
    return below + 1 if up and below != _HIGHEST else below


def _halves(x: Any) -> Any:
    spread = 134217729.0 * x  # 2**27 + 1 splits a float into two whose products are exact
    high = spread - (spread - x)
    return high, x - high


def _lost_in_product(a: Any, b: Any) -> Any:
    """The exact a * b less the rounded one, by Dekker's method."""
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return a1 * b1 - a * b + a1 * b2 + a2 * b1 + a2 * b2


def _power_of_ten(exponent: Any) -> Any:
    if exponent > _EXACT_POWERS:
        return math.pow(10.0, float(exponent))
    power = 1.0
    for _ in range(exponent):
        power *= 10.0
    return power


def rounded_float(x: Any, digits: Any) -> Any:
    """Python rounds the exact value, so a scaled value that looks like a tie may be none."""
    size, digits = abs(np.float64(x)), np.int64(digits)
    if digits > 323 or not size < math.inf:
        return np.float64(x)
    if digits < -308:
        return 0.0 * x
    extra = _power_of_ten(digits - 300 if digits > 300 else 0)
    power = _power_of_ten(300 if digits > 300 else abs(digits))
    scaled = size * power * extra if digits >= 0 else size / power
    if scaled >= _EXACT:
        return np.float64(x)
    count = nearest(scaled)
    if abs(scaled - count) == 0.5 and abs(digits) <= _EXACT_POWERS:
        if digits >= 0:
            excess = _lost_in_product(size, power)
        else:
            excess = size - scaled * power - _lost_in_product(scaled, power)
        if excess != 0:
            count = truncate(scaled) + (excess > 0)
    return math.copysign(count / power / extra if digits >= 0 else count * power, np.float64(x))


def rounded_int(n: Any, digits: Any) -> Any:
    n, digits = np.int64(n), np.int64(digits)
    if digits < -18:  # 10**19 is past 64 bits, and wraps
        far = digits == -19 and not -5 * 10**18 <= n <= 5 * 10**18
        return (10**18 if n > 0 else -(10**18)) * 10 if far else 0
    unit = 1
    for _ in range(-digits):
        unit *= 10
    count, rest = n // unit, n % unit
    return (count + (2 * rest > unit or (2 * rest == unit and count & 1 == 1))) * unit


def shift_left(a: Any, count: Any) -> Any:
    shifted = a << (np.int64(count) & 63)
    return shifted if 0 <= count < 64 else shifted ^ shifted


def shift_right(a: Any, count: Any) -> Any:
    return a >> (np.int64(count) if 0 <= count < 64 else 63)


def inverted(n: Any) -> Any:
    return ~whole(n)


def real(x: Any) -> Any:
    return np.float64(x)


def truth(x: Any) -> Any:
    return x != 0


def magnitude(x: Any) -> Any:
    return abs(x * 1)


def quotient(a: Any, b: Any) -> Any:
    return real(a) / real(b)


def floor_quotient(a: Any, b: Any) -> Any:
    """Numba gives 0 for the lowest int over -1."""
    return 0 - a if b == -1 else a // b


def quotient_and_rest(a: Any, b: Any) -> Any:
    return floor_quotient(a, b), a % b


def float_power(x: Any, n: Any) -> Any:
    return math.pow(real(x), real(n))


def int_power(base: Any, exponent: Any) -> Any:
    base, left, product = np.int64(base), np.int64(exponent), 1
    if left < 0:
        return (base if left & 1 else 1) if abs(base) == 1 else 0
    while left:
        product *= base if left & 1 else 1
        base, left = base * base, left >> 1
    return product


def _difference(a: Any, b: Any) -> Any:
    """Has the sign of a - b, for an int and a float in either order. The int isn't rounded."""
    rough = float(a) - float(b)
    if rough != 0:
        return rough
    if float(a) == _LIMIT:  # the float is then the greater, and only it is unchanged by - 1
        return 1.0 if a - 1 == a else -1.0
    return float(np.int64(a) - np.int64(b))


def equal(a: Any, b: Any) -> Any:
    return _difference(a, b) == 0


def unequal(a: Any, b: Any) -> Any:
    return _difference(a, b) != 0


def less(a: Any, b: Any) -> Any:
    return _difference(a, b) < 0


def at_most(a: Any, b: Any) -> Any:
    return _difference(a, b) <= 0


def greater(a: Any, b: Any) -> Any:
    return _difference(a, b) > 0


def at_least(a: Any, b: Any) -> Any:
    return _difference(a, b) >= 0


def smallest(items: Any) -> Any:
    """The items get one type first: the GPU's own takes a bool only beside one other bool."""
    best = items[0]
    for item in items:
        best = min(best, item)
    return best


def largest(items: Any) -> Any:
    best = items[0]
    for item in items:
        best = max(best, item)
    return best


def logarithm(x: Any, base: Any) -> Any:
    return math.log(real(x)) / math.log(real(base)) if base != 0 else math.nan


def times_power_of_two(x: Any, exponent: Any) -> Any:
    """C takes the exponent's low 32 bits."""
    wide: Any = np.int64(exponent)
    narrow: Any = np.int32(max(min(wide, 4096), -4096))
    return math.ldexp(real(x), narrow)


def hypotenuse(x: Any, y: Any) -> Any:
    """The GPU's is a last bit off, which beside the largest float is infinity."""
    a, b = abs(real(x)), abs(real(y))
    if b < a * 2.0**-27 or a < b * 2.0**-27:
        return max(a, b)
    return math.hypot(a, b)


def neighbour(x: Any, towards: Any) -> Any:
    return math.nextafter(real(x), real(towards))


def remainder(x: Any, y: Any) -> Any:
    return math.copysign(abs(real(x)) % abs(real(y)), real(x))


def divisor(a: Any, b: Any) -> Any:
    a, b = a | 0, b | 0  # `|` refuses a float, as Python's gcd does
    while b:
        a, b = b, a % b
    return abs(a)


def factorial(n: Any) -> Any:
    product = 1
    for factor in range(1, max(min(n | 0, 66), 0) + 1):  # from 66! on, the low 64 bits are zeros
        product *= factor
    return product


def integer_root(n: Any) -> Any:
    root = truncate(math.sqrt(real(n)))
    return root - 1 if root > 0 and root * root > n else root


_INT, _NUMBER, _MIXED = "[iub]", "[fiub]", "if|fi"
_TO_INT = {_INT: whole}
_POWERS = {"f" + _INT: float_power, "[ib][ib]": int_power}

# By the function that each stands in for and the number of its arguments, then by a pattern of their
# types: float, int, unsigned or bool; `t` for a tuple of those.
STAND_INS: dict[tuple[Any, int], dict[str, Callable[..., Any]]] = {
    (int, 1): {"f": truncate, **_TO_INT},
    (math.trunc, 1): {"f": truncate, **_TO_INT},
    (math.floor, 1): {"f": floor, **_TO_INT},
    (math.ceil, 1): {"f": ceil, **_TO_INT},
    (round, 1): {"f": nearest, **_TO_INT},
    (round, 2): {"f" + _INT: rounded_float, _INT * 2: rounded_int},
    (operator.lshift, 2): {_INT * 2: shift_left},
    (operator.ilshift, 2): {_INT * 2: shift_left},
    (operator.rshift, 2): {_INT * 2: shift_right},
    (operator.irshift, 2): {_INT * 2: shift_right},
    (operator.invert, 1): {"b": inverted},
    (operator.inv, 1): {_INT: inverted},
    (operator.index, 1): _TO_INT,
    (operator.truth, 1): {_NUMBER: truth},
    (operator.abs, 1): {_NUMBER: magnitude},
    (float, 1): {"b": real},
    (operator.itruediv, 2): {_INT * 2: quotient},
    (operator.floordiv, 2): {"ii": floor_quotient},
    (operator.ifloordiv, 2): {"ii": floor_quotient},
    (divmod, 2): {"ii": quotient_and_rest},
    (math.ldexp, 2): {_NUMBER + _INT: times_power_of_two},
    (pow, 2): _POWERS,
    (operator.pow, 2): _POWERS,
    (operator.ipow, 2): _POWERS,
    (math.pow, 2): {_NUMBER + _INT: float_power},
    (operator.eq, 2): {_MIXED: equal},
    (operator.ne, 2): {_MIXED: unequal},
    (operator.lt, 2): {_MIXED: less},
    (operator.le, 2): {_MIXED: at_most},
    (operator.gt, 2): {_MIXED: greater},
    (operator.ge, 2): {_MIXED: at_least},
    (min, 1): {"t": smallest},
    (max, 1): {"t": largest},
    (math.log, 2): {_NUMBER * 2: logarithm},
    (math.hypot, 2): {_NUMBER * 2: hypotenuse},
    (math.nextafter, 2): {"bb": neighbour},
    (math.fmod, 2): {_NUMBER * 2: remainder},
    (math.gcd, 2): {_NUMBER * 2: divisor},
    (math.factorial, 1): {_INT: factorial},
    (math.isqrt, 1): {_INT: integer_root},
}
