"""Moves data to `gl.xp`'s device and back."""

from functools import cache
from operator import attrgetter
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab.backends.cpu.dtypes import named_dtype
from gpulab.backends.cpu.rounding import round_to
from gpulab.backends.cuda import contexts, devices, results, streams
from gpulab.backends.cuda.narrowing import narrowed_bits
from gpulab.errors import LaunchError
from gpulab.runtime import dlpack, masks
from gpulab.runtime.arrays import DTYPES, NarrowArray, describe, gpu_at, is_array, library_of

# Casts to these follow the GPU, which rounds once and saturates fp8.
_NARROW = {"bfloat16": "bf16", "float8_e4m3fn": "f8e4m3fn", "float8_e5m2": "f8e5m2"}


def to_numpy(x: Any) -> np.ndarray:
    """Any array as a NumPy array, with ml-dtypes' types. Host memory is not copied.

    It waits for the array's stream. Masked values are refused.
    """
    if isinstance(getattr(x, "_meta", None), np.ma.MaskedArray):
        x = x.compute()  # Dask's own conversion would drop the mask
    masks.refuse_mask("The array", x)
    if isinstance(x, np.ndarray) or not is_array(x):
        return np.asarray(x)
    streams.refuse_capture("gl.to_numpy", device := _gpu_of(x))
    try:
        with contexts.current(device):
            return _fetched(x)
    except RuntimeError as error:
        raise devices.lost_context() or error from None


def _fetched(x: Any) -> np.ndarray:
    library = library_of(x)
    if library == "cupy":
        return x.get()
    if isinstance(x, NarrowArray):
        return x.bits.get().view(x.dtype)
    if library == "numba":
        return x.copy_to_host()
    if library == "jax":
        return np.asarray(x)
    if library == "torch":
        x = masks.resolved(x.detach().cpu())
        if x.is_complex():
            return x.numpy()
    array = describe("x", x)
    if array.device is not None:
        with results.working_on([x], array.device):
            return array.bits().get().view(array.dtype)
    view = array.bits().view(array.dtype)
    view.flags.writeable = not array.read_only
    return view


def _gpu_of(x: Any) -> int | None:
    """The GPU that holds `x`, whatever its dtype and strides. The first, if there are several."""
    library = library_of(x)
    if library == "cupy":
        return x.data.device_id
    if library == "torch":
        return x.get_device() if x.is_cuda else None
    if library == "jax":
        place = min(x.devices(), key=attrgetter("id"))
        return place.local_hardware_id if place.platform == "gpu" else None
    if isinstance(x, np.ndarray) or not is_array(x):
        return None
    if hasattr(x, "__dlpack_device__"):
        kind, index = x.__dlpack_device__()
        return index if kind in dlpack.CUDA_DEVICE_TYPES else None
    return gpu_at(x.__cuda_array_interface__["data"][0])


def asarray(x: Any, dtype: Any = None) -> Any:
    """`x` on `gl.xp`'s device. `dtype` may also name bfloat16, float8_e4m3fn or float8_e5m2.

    Another library's GPU array is copied, and cast, on the GPU. Masked values are refused.
    """
    device, wanted = devices.default_device(), None if dtype is None else dtype_from(dtype)
    if device is None:
        return _on_host(x, wanted)
    ours, narrows = library_of(x) == "cupy", wanted is not None and wanted.name in _NARROW
    here = _gpu_of(x) == device
    if here and (ours or isinstance(x, NarrowArray)) and (wanted is None or wanted == x.dtype):
        return x
    if ours and not narrows:
        with results.working_on([x], device):
            return devices.cupy().asarray(x, wanted)
    if here and (found := _converted(masks.resolved(x), wanted, device)) is not None:
        return found
    streams.refuse_capture("A copy through the host", device, "Call gl.asarray before the capture.")
    with contexts.current(device):
        if wanted is None or not narrows:
            return to_gpu(_on_host(x, wanted))
        host = to_numpy(x)
        if host.dtype.name not in DTYPES or not host.dtype.isnative:
            return to_gpu(cast(host, wanted))
        bits = devices.cupy().asarray(host.view(f"i{host.itemsize}"))
        return _cast_on_gpu(bits, host.dtype, wanted)


def _on_host(x: Any, wanted: np.dtype | None) -> np.ndarray:
    host = to_numpy(x)
    return host if wanted is None or wanted == host.dtype else cast(host, wanted)


def _converted(x: Any, wanted: np.dtype | None, device: int) -> Any:
    """A new array, made on the GPU from one that is there. None if only the host can make it."""
    if wanted is not None and wanted.name not in _NARROW and wanted.kind not in "biufc":
        return None
    with results.working_on([x], device, "cupy"):
        if library_of(x) == "cupy":  # it may have negative strides
            if x.dtype.name not in DTYPES:
                return None
            return _cast_on_gpu(x.view(f"i{x.itemsize}"), x.dtype, wanted)
        try:
            array = describe("x", x)
        except LaunchError:
            return None
        return _cast_on_gpu(array.bits(), array.dtype, wanted)


def _cast_on_gpu(bits: Any, dtype: np.dtype, wanted: np.dtype | None) -> Any:
    if wanted is None or wanted == dtype:
        return typed(bits.copy("K").view(f"u{dtype.itemsize}"), dtype)
    if wanted.name in _NARROW:
        return typed(narrowed_bits(numbers(bits, dtype), _NARROW[wanted.name]), wanted)
    return numbers(bits, dtype).astype(wanted)


@cache
def _values_by_bits(dtype: np.dtype, device: int | None) -> Any:
    if device is not None:
        # On a stream of its own: any stream may use the table, and a capture must not take this.
        with devices.cupy().cuda.Stream(non_blocking=True):
            return devices.cupy().array(_values_by_bits(dtype, None), blocking=True)
    with np.errstate(invalid="ignore"):
        every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
        return every.view(dtype).astype(np.float32)


def numbers(bits: Any, dtype: np.dtype) -> Any:
    """An array of `dtype`, given as integers of its size, in a type that NumPy and CuPy both have."""
    if dtype.kind in "iu" or dtype.itemsize > 2:
        return bits.view(dtype)
    bits = bits.view(f"u{dtype.itemsize}")
    if dtype.kind == "b":
        return bits
    if isinstance(bits, np.ndarray):
        return np.asarray(_values_by_bits(dtype, None)[bits])
    with contexts.current(device := bits.data.device_id):
        return _values_by_bits(dtype, device).take(bits)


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
