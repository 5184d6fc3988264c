"""The NumPy type that holds each of Tile IR's element types, and their bits."""

import numpy as np

from gpulab.runtime.arrays import named_dtype
from gpulab.tileir.ir import BITS, TileType

_NUMPY_NAMES = {
    "i1": "bool", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64", "ptr": "int64",
    "f16": "float16", "f32": "float32", "tf32": "float32", "f64": "float64", "bf16": "bfloat16",
    "f8e4m3fn": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "f8e8m0fnu": "float8_e8m0fnu",
    "f8e5m3fnu": "float8_e5m3fnu", "f4e2m1fn": "float4_e2m1fn", "i4": "int8",
}  # fmt: skip
TF32_UNUSED_BITS = 13


def dtype_of(element: str) -> np.dtype:
    return named_dtype(_NUMPY_NAMES[element])


def signed(x: np.ndarray) -> np.ndarray:
    """The bits of `x`, as signed integers."""
    return x.view(f"i{x.itemsize}")


def unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def from_bits(bits: list[int], element: str) -> np.ndarray:
    """Numbers as the bytecode spells them."""
    dtype = dtype_of(element)
    shift = TF32_UNUSED_BITS if element == "tf32" else 0
    return np.array([number << shift for number in bits], f"u{dtype.itemsize}").view(dtype)


def decode_constant(data: bytes, type: TileType) -> np.ndarray:
    """A constant tile. One element stands for a tile that is full of it."""
    if type.element == "i1":
        flags = np.unpackbits(np.frombuffer(data, "u1"), bitorder="little").view(bool)
        flat = flags[:1] if data in (b"\x00", b"\xff") else flags[: type.size]
    else:
        width = -(-BITS[type.element] // 8)
        chunks = (data[start : start + width] for start in range(0, len(data), width))
        flat = from_bits([int.from_bytes(chunk, "little") for chunk in chunks], type.element)
    return flat.reshape((1, 1, 1) + (type.shape if flat.size > 1 else (1,) * len(type.shape)))
