"""Rounds to each floating-point format as the GPU does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpulab.backends.cpu.dtypes import TF32_UNUSED_BITS, dtype_of, unsigned

DIRECTED = ("zero", "down", "up")


@dataclass(frozen=True)
class Format:
    fraction_bits: int
    min_exponent: int
    largest: float
    saturates: bool = False  # a cast gives `largest` for anything beyond it, infinity too


FORMATS = {
    "f32": Format(23, -126, (2 - 2**-23) * 2.0**127),
    "tf32": Format(10, -126, (2 - 2**-10) * 2.0**127),
    "bf16": Format(7, -126, (2 - 2**-7) * 2.0**127),
    "f16": Format(10, -14, 65504),
    "f8e4m3fn": Format(3, -6, 448, saturates=True),
    "f8e5m2": Format(2, -14, 57344, saturates=True),
    "f8e5m3fnu": Format(3, -14, 114688, saturates=True),
    "f8e8m0fnu": Format(0, -127, 2.0**127, saturates=True),
    "f4e2m1fn": Format(1, 0, 6, saturates=True),
}

_TO_INTEGER: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "even": np.rint,
    "zero": np.trunc,
    "down": np.floor,
    "up": np.ceil,
    "away": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def widen(x: np.ndarray) -> np.ndarray:
    """The same numbers in a type that NumPy computes with."""
    return x if x.itemsize >= 4 else x.astype(np.float32)


def round_to(x: np.ndarray, element: str, mode: str = "even") -> np.ndarray:
    """Rounds float32 or float64 numbers once."""
    dtype = dtype_of(element)
    if element == "f64" or (element == "f32" and (mode == "even" or x.itemsize == 4)):
        return x.astype(dtype, copy=False)
    format = FORMATS[element]
    if element.endswith("fnu"):  # no sign; e8m0 has no zero either
        x = np.maximum(abs(x), 2.0**format.min_exponent if format.fraction_bits == 0 else 0)
    if format.saturates:
        x = np.clip(x, -format.largest, format.largest)
    if element == "f4e2m1fn":  # no NaN
        x = np.where(np.isnan(x), x.dtype.type(format.largest), x)
    # From float64, ml-dtypes would round twice.
    if mode == "even" and (x.itemsize == 4 or element == "f16"):
        return _float32_to_tf32(x) if element == "tf32" else x.astype(dtype)
    return _quantize(x.astype(np.float64), format, mode).astype(dtype)


def _float32_to_tf32(x: np.ndarray) -> np.ndarray:
    bits, unit = unsigned(x), 1 << TF32_UNUSED_BITS
    rounded = (bits + (unit // 2 - 1) + (bits >> TF32_UNUSED_BITS & 1)) & (2**32 - unit)
    return np.where(np.isnan(x), x, rounded.view(np.float32))


def _quantize(x: np.ndarray, format: Format, mode: str) -> np.ndarray:
    scale = np.maximum(np.frexp(x)[1] - 1, format.min_exponent) - format.fraction_bits
    rounded = np.ldexp(_TO_INTEGER[mode](np.ldexp(x, -scale)), scale)
    stays_finite = {"zero": True, "down": x > 0, "up": x < 0}.get(mode, False) & np.isfinite(x)
    beyond = np.copysign(np.where(stays_finite, format.largest, np.inf), x)
    return np.where(abs(rounded) > format.largest, beyond, rounded)


def round_exact(nearest: np.ndarray, error: np.ndarray, element: str, mode: str) -> np.ndarray:
    """Rounds the number `nearest + error` once. `nearest` is the float64 that is closest to it."""
    error = np.nan_to_num(error, nan=0.0)
    neighbour = np.nextafter(nearest, np.copysign(np.inf, error))
    if element == "f64":
        moves = {"down": error < 0, "up": error > 0, "zero": np.sign(error) == -np.sign(nearest)}
        return np.where(moves.get(mode, False) & (error != 0), neighbour, nearest)
    # Of the two neighbours, the odd one is never a tie or an exact value of a narrower format.
    return round_to(np.where((error != 0) & (unsigned(nearest) & 1 == 0), neighbour, nearest),
                    element, mode)  # fmt: skip


def exact_sum(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded sum and what the rounding lost (Knuth)."""
    total = x + y
    part = total - x
    return total, _or_overflow(total, (x - (total - part)) + (y - part), x, y)


def exact_product(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded product and what the rounding lost (Dekker), unless that underflows."""
    (a, a_exponent), (b, b_exponent) = np.frexp(x), np.frexp(y)
    a_high, b_high = (np.ldexp(np.rint(np.ldexp(v, 26)), -26) for v in (a, b))
    a_low, b_low = a - a_high, b - b_high
    lost = a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low
    product = x * y
    return product, _or_overflow(product, np.ldexp(lost, a_exponent + b_exponent), x, y)


def _or_overflow(result: np.ndarray, lost: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(result) & np.isfinite(x) & np.isfinite(y), -result, lost)


def flush_subnormals(x: np.ndarray) -> np.ndarray:
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)
