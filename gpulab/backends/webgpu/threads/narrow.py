"""Tile IR's types in a thread's registers, and their bits in memory.

A narrow float is an f32 that has been rounded to it, and a narrow integer an i32 with its sign.
"""

from collections.abc import Callable, Sequence
from functools import cache

from gpulab.backends.cpu.rounding import FORMATS
from gpulab.backends.webgpu.threads.code import subroutine
from gpulab.backends.webgpu.threads.nodes import (
    WIDTHS,
    Expr,
    apply,
    constant,
    high,
    join,
    low,
    select,
)
from gpulab.tileir.ir import BITS

NARROW_FLOATS = ("tf32", "bf16", "f16", "f8e4m3fn", "f8e5m2")
TYPES = {
    "i1": "bool", "i8": "i32", "i16": "i32", "i32": "i32", "ptr": "i32", "i64": "i64",
    "f32": "f32", "f64": "f64", **dict.fromkeys(NARROW_FLOATS, "f32"),
}  # fmt: skip
_MAGNITUDE, _SIGN, _INFINITY, _NAN = 0x7FFFFFFF, 0x80000000, 0x7F800000, 0x7FC00000


def bytes_of(element: str) -> int:
    return {"i1": 1, "tf32": 4, "ptr": 8}.get(element) or BITS[element] // 8


def words_of(x: Expr) -> list[Expr]:
    if WIDTHS[x.type] == 64:
        return [low(x.bitcast("i64")), high(x.bitcast("i64"))]
    return [select(x, 1, 0) if x.type == "bool" else x.bitcast("i32")]


def from_words(words: Sequence[Expr], type: str) -> Expr:
    if type == "bool":
        return ~words[0].eq(0)
    return (join(*words) if len(words) == 2 else words[0]).bitcast(type)


def wrapped(x: Expr, element: str) -> Expr:
    """An integer's low bits, as that type."""
    if element == "i1":
        return ~(low(x) & 1).eq(0)
    spare = max(32 - BITS[element], 0)
    return x.to(TYPES[element]) << spare >> spare


def integer(x: Expr, element: str, signed: bool) -> Expr:
    """An integer in its register, extended with its sign or with zeros."""
    if element == "i1":
        return select(x, -1 if signed else 1, 0)
    return x if signed or BITS[element] >= 32 else x & 2 ** BITS[element] - 1


def rounded(x: Expr, element: str) -> Expr:
    """Any float, rounded once to the nearest of that type."""
    if element not in NARROW_FLOATS:
        return x.to(element)
    return _rounding(element)(x if x.type == "f32" else _rounded_to_odd(x))


def encoded(x: Expr, element: str) -> Expr:
    """Its bits in memory, as an integer with no others set."""
    if element in NARROW_FLOATS and element != "tf32":
        return _encoding(element)(x)
    if element in FORMATS or element == "f64":
        return x.bitcast(f"i{WIDTHS[x.type]}")
    return integer(x, element, signed=False)


def decoded(bits: Expr, element: str) -> Expr:
    """From an integer's low bits."""
    if element == "f16":
        return apply("from_half", bits, type="f32")
    if element in NARROW_FLOATS and element != "tf32":
        return _decoding(element)(bits)
    if element in FORMATS or element == "f64":
        return bits.bitcast(TYPES[element])
    return ~(bits & 255).eq(0) if element == "i1" else wrapped(bits, element)


def _bits(number: float) -> Expr:
    return constant(number, "f32").bitcast("i32")


@subroutine
def _rounded_to_odd(x: Expr) -> Expr:
    """An f64 as an f32 whose last bit is set if any was lost, so that it can be rounded again."""
    nearest = x.to("f32")
    bits, back = nearest.bitcast("i32"), abs(nearest.to("f64"))
    inexact = select(abs(x) < back, bits - 1, bits) | 1
    return select((abs(x) < back) | (back < abs(x)), inexact, bits).bitcast("f32")


@cache
def _rounding(element: str) -> Callable[[Expr], Expr]:
    format = FORMATS[element]
    lost = 23 - format.fraction_bits

    def round(x: Expr) -> Expr:
        size = x.bitcast("i32") & _MAGNITUDE
        result = (size + ((size >> lost) & 1) + (2 ** (lost - 1) - 1)) & -(2**lost)
        if format.min_exponent > -126:
            step = 2.0 ** (format.min_exponent - format.fraction_bits)
            subnormal = (apply("round", abs(x) * (1 / step)) * step).bitcast("i32")
            result = select(size < _bits(2.0**format.min_exponent), subnormal, result)
            beyond = _bits(format.largest) if format.saturates else _INFINITY
            result = select(result > _bits(format.largest), beyond, result)
        return select(size > _INFINITY, _NAN, result | (x.bitcast("i32") & _SIGN)).bitcast("f32")

    return subroutine(round, f"round_to_{element}")


def _fields(element: str) -> tuple[int, int, int, float]:
    """The bits of its fraction and of its magnitude, its exponent's offset, and its least number."""
    format = FORMATS[element]
    offset = (126 + format.min_exponent) << format.fraction_bits
    least = 2.0 ** (format.min_exponent - format.fraction_bits)
    return format.fraction_bits, BITS[element] - 1, offset, least


@cache
def _encoding(element: str) -> Callable[[Expr], Expr]:
    fraction, width, offset, least = _fields(element)
    ones = 2**width - 1

    def encode(x: Expr) -> Expr:
        if not offset:
            return (x.bitcast("i32") >> 16) & 0xFFFF
        size = x.bitcast("i32") & _MAGNITUDE
        code = (size >> 23 - fraction) - offset
        code = select(code < 2**fraction, (abs(x) * (1 / least)).to("i32"), code)
        code = select(size < _INFINITY, code, select(size > _INFINITY, ones, ones & -(2**fraction)))
        return code | ((x.bitcast("i32") >> 31) & 2**width)

    return subroutine(encode, f"encode_{element}")


@cache
def _decoding(element: str) -> Callable[[Expr], Expr]:
    fraction, width, offset, least = _fields(element)
    ones = 2**width - 1

    def decode(bits: Expr) -> Expr:
        if not offset:
            return (bits << 16).bitcast("f32")
        code = bits & ones
        size = (code + offset) << 23 - fraction
        size = select(code < 2**fraction, (code.to("f32") * least).bitcast("i32"), size)
        special = ones if element.endswith("fn") else ones & -(2**fraction)  # fn has no infinity
        size = select(code < special, size, size | _INFINITY)
        return (size | ((bits << 31 - width) & _SIGN)).bitcast("f32")

    return subroutine(decode, f"decode_{element}")
