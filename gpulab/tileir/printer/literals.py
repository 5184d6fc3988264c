"""cuTile's dtypes, and the text of constants."""

import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from gpulab.tileir.ir import BITS, INTEGER_BITS, TileType

_DTYPES = {
    "i1": "bool_", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64",
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "tf32": "tfloat32", "f64": "float64",
    "f8e4m3fn": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "f8e8m0fnu": "float8_e8m0fnu",
    "f8e5m3fnu": "float8_e5m3fnu", "f4e2m1fn": "float4_e2m1fn",
}  # fmt: skip
_ELEMENTS = {dtype: element for element, dtype in _DTYPES.items()}
OF_LITERALS = ("bool_", "int32", "float32")  # what cuTile takes True, 1 and 1.0 for


def dtype_name(element: str, signed: bool = True) -> str:
    name = _DTYPES[element]
    return f"u{name}" if name.startswith("int") and not signed else name


def element_of(dtype: str) -> str:
    return _ELEMENTS[dtype.removeprefix("u")]


def elements(data: bytes, type: TileType) -> list[int]:
    """The bits of each element of a constant, or of just one if they are all the same."""
    if type.element == "i1":
        found = [int.from_bytes(data, "little") >> i & 1 for i in range(type.size)]
        return found[:1] if data in (b"\x00", b"\xff") or len(set(found)) == 1 else found
    width = -(-BITS[type.element] // 8)
    found = [int.from_bytes(data[i : i + width], "little") for i in range(0, len(data), width)]
    return found[:1] if len(set(found)) == 1 else found


def number(bits: int, dtype: str) -> float:
    element = element_of(dtype)
    width = BITS[element]
    if dtype == "bool_":
        return bool(bits)
    if element in INTEGER_BITS:
        return bits - 2**width if bits >> (width - 1) and dtype.startswith("int") else bits
    if element == "tf32":
        return number(bits << (32 - width), "float32")
    return float(np.array(bits, f"u{-(-width // 8)}").view(_numpy_type(dtype)))


def _numpy_type(dtype: str) -> np.dtype:
    return np.dtype("float32" if dtype == "tfloat32" else getattr(ml_dtypes, dtype, dtype))


def literal(bits: int, dtype: str) -> str | None:
    """The shortest literal for these bits. Any float literal is a float32 first, so some have none."""
    value = number(bits, dtype)
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        sign = "-" if math.copysign(1, value) < 0 else ""
        return f"{sign}math.{abs(value)}"
    with np.errstate(over="ignore"):
        for digits in range(9):
            short = float(f"{value:.{digits}e}")
            if float(np.float32(short).astype(_numpy_type(dtype))) == value:
                return repr(value if value.is_integer() and abs(value) <= 2**16 else short)
    return None


def constant(bits: list[int], dtype: str, shape: tuple[int, ...]) -> str:
    """A tile of exactly this dtype and shape."""
    texts = [literal(each, dtype) for each in bits]
    if None in texts:
        return f"ct.bitcast({constant(bits, 'int64', shape)}, ct.{dtype})"
    if not shape:
        return f"ct.{dtype}({texts[0]})"
    if len(bits) > 1:
        return f"ct.astile({_nested(list(map(str, texts)), shape)}, dtype=ct.{dtype})"
    if texts[0] in ("0", "0.0", "False"):
        return f"ct.zeros({shape}, ct.{dtype})"
    return f"ct.full({shape}, {texts[0]}, ct.{dtype})"


def _nested(texts: list[str], shape: tuple[int, ...]) -> str:
    if not shape:
        return texts[0]
    step = len(texts) // shape[0]
    return tuple_of(_nested(texts[i : i + step], shape[1:]) for i in range(0, len(texts), step))


def tuple_of(items: Iterable[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
