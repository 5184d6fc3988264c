"""Moves data to a device and back."""

from functools import cache
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime import masks
from gpulab.runtime.arrays import named_dtype
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import device_of, is_array, library_of
from gpulab.runtime.devices import device_called

# Casts to these follow the GPU, which rounds once and saturates fp8.
NARROW = {"bfloat16": "bf16", "float8_e4m3fn": "f8e4m3fn", "float8_e5m2": "f8e5m2"}


def to_numpy(x: Any) -> np.ndarray:
    """Any array `x` as a NumPy array, with ml-dtypes' types. Host memory is not copied.

    It waits for the array's stream. Masked values are refused.
    >>> on_host = gl.to_numpy(gl.xp.arange(3))
    """
    if hasattr(type(x), "__dask_graph__"):
        x = x.compute()  # Dask's own conversion would drop a mask
    if library_of(x) == "xarray" and library_of(getattr(x, "data", None)) == "cupy":
        x = x.data
    masks.refuse_mask("The array", x)
    if isinstance(x, np.ndarray) or not is_array(x):
        return np.asarray(x)
    return device_of(x).to_numpy(x)


def asarray(x: Any, dtype: Any = None, *, device: str | None = None) -> Any:
    """`x` on a device. `dtype` may also name bfloat16, float8_e4m3fn or float8_e5m2.

    `device` is "cpu", "gpu" for an NVIDIA GPU through CUDA, or "webgpu" for any GPU. By default it is that
    of `gl.xp`. Another library's CUDA array is copied, and cast, on the GPU. Masked values are refused.
    >>> x = gl.asarray([1, 2, 3], "bfloat16", device="cpu")
    """
    return device_called(device).asarray(x, None if dtype is None else dtype_from(dtype))


@cache
def _values_by_bits(dtype: np.dtype, device: Device) -> Any:
    with np.errstate(invalid="ignore"):
        every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
        return device.constant(every.view(dtype).astype(np.float32))


def numbers(bits: Any, dtype: np.dtype) -> Any:
    """The values of `dtype` that the integers `bits` encode, in a type of both NumPy and CuPy."""
    if dtype.kind in "iu" or dtype.itemsize > 2:
        return bits.view(dtype)
    bits = bits.view(f"u{dtype.itemsize}")
    if dtype.kind == "b":
        return bits
    with (device := device_of(bits)).current():
        return device.xp.asarray(_values_by_bits(dtype, device)[bits])


def dtype_from(dtype: Any) -> np.dtype:
    if isinstance(dtype, ct.DType):
        dtype = dtype.name
    try:
        return named_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise LaunchError(
            f"Unknown dtype {dtype!r}. Use one of NumPy's, or {', '.join(NARROW)}."
        ) from None
