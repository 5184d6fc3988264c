"""Moves data to `gl.xp`'s device and back."""

from functools import cache
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab.cpu.dtypes import named_dtype
from gpulab.cpu.rounding import round_to
from gpulab.errors import LaunchError
from gpulab.runtime import devices, dlpack
from gpulab.runtime.arrays import DTYPES, NarrowArray, describe, is_array, library_of
from gpulab.runtime.narrowing import narrowed_bits

# Casts to these follow the GPU, which rounds once and saturates fp8.
_NARROW = {"bfloat16": "bf16", "float8_e4m3fn": "f8e4m3fn", "float8_e5m2": "f8e5m2"}


def to_numpy(x: Any) -> np.ndarray:
    """Any array as a NumPy array, with ml-dtypes' types. Host memory is not copied."""
    library = library_of(x)
    try:
        if isinstance(x, NarrowArray):
            return x.bits.get().view(x.dtype)
        if library == "cupy":
            return x.get()
        if library == "torch":
            x = x.detach().cpu()
    except RuntimeError as error:
        raise devices.lost_context() or error from None
    if isinstance(x, np.ndarray) or not is_array(x):
        return np.asarray(x)
    if library == "numba":
        return x.copy_to_host()
    array = describe("x", x)
    if array.device is None:
        view = array.bits().view(array.dtype)
        view.flags.writeable = not array.read_only
        return view
    devices.synchronize(array.device)
    return array.bits().get().view(array.dtype)


def asarray(x: Any, dtype: Any = None) -> Any:
    """`x` on `gl.xp`'s device. `dtype` may also name bfloat16, float8_e4m3fn or float8_e5m2."""
    xp, wanted = devices.array_module(), None if dtype is None else dtype_from(dtype)
    if xp is not np and library_of(x) == "cupy" and (wanted is None or wanted.name not in _NARROW):
        return xp.asarray(x, wanted)
    if xp is not np and isinstance(x, NarrowArray) and (wanted is None or wanted == x.dtype):
        return x
    if xp is not np and wanted is not None and wanted.name in _NARROW:
        if library_of(x) == "cupy" and x.dtype == wanted:
            return x
        if (source := _numbers_on_gpu(x)) is not None:
            return typed(narrowed_bits(source, _NARROW[wanted.name]), wanted)
    host = to_numpy(x)
    if wanted is not None and wanted != host.dtype:
        host = cast(host, wanted)
    return host if xp is np else to_gpu(host)


def _numbers_on_gpu(x: Any) -> Any:
    """A CuPy array with the same real numbers, or None if `x` holds other things."""
    if library_of(x) not in ("cupy", "numpy") and is_array(x):
        array = describe("x", x)
        if array.device is not None:
            devices.synchronize(array.device)  # its library may be using another stream
            return numbers(array.bits(), array.dtype)
    x = x if library_of(x) == "cupy" else to_numpy(x)
    if x.dtype.name not in DTYPES or not x.dtype.isnative:
        return None
    return numbers(devices.cupy().asarray(x.view(f"i{x.itemsize}")), x.dtype)


@cache
def _values_by_bits(dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
        return every.view(dtype).astype(np.float32)


def numbers(bits: Any, dtype: np.dtype) -> Any:
    """An array of `dtype`, given as integers of its size, in a type that NumPy and CuPy both have."""
    if dtype.kind in "iu" or dtype.itemsize > 2:
        return bits.view(dtype)
    bits = bits.view(f"u{dtype.itemsize}")
    xp = np if isinstance(bits, np.ndarray) else devices.cupy()
    return bits if dtype.kind == "b" else xp.asarray(xp.asarray(_values_by_bits(dtype))[bits])


def cast(host: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.name not in _NARROW:
        return host.astype(dtype)
    with np.errstate(all="ignore"):
        wide = host if host.dtype == np.float32 else host.astype(np.float64)
        return np.asarray(round_to(wide, _NARROW[dtype.name]))


def to_gpu(host: np.ndarray) -> Any:
    if host.dtype.name in ("bfloat16", *dlpack.NARROW_CODES):
        return typed(devices.cupy().asarray(host.view(f"u{host.itemsize}")), host.dtype)
    return devices.cupy().asarray(host)


def typed(bits: Any, dtype: np.dtype) -> Any:
    """A NumPy or CuPy array of integers, seen as another type of the same size."""
    narrow = dtype.name in dlpack.NARROW_CODES and not isinstance(bits, np.ndarray)
    return NarrowArray(bits, dtype) if narrow else bits.view(dtype)


def dtype_from(dtype: Any) -> np.dtype:
    if isinstance(dtype, ct.DType):
        dtype = dtype.name
    try:
        return named_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError:
        raise LaunchError(
            f"Unknown dtype {dtype!r}. Use one of NumPy's, or {', '.join(_NARROW)}."
        ) from None
