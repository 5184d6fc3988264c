"""Moves arrays to a GPU and back, and casts them there."""

from typing import Any

import numpy as np

from gpulab import dlpack
from gpulab.backends.cpu.backend import HOST, cast
from gpulab.backends.cuda import driver, results
from gpulab.backends.cuda.narrowing import NarrowArray, narrowed_bits, typed
from gpulab.errors import LaunchError
from gpulab.runtime import masks
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import DTYPES, describe, device_of, library_of
from gpulab.runtime.transfer import NARROW, numbers


def fetched(x: Any, device: int) -> np.ndarray:
    library = library_of(x)
    if library == "cupy":
        return x.get()
    if isinstance(x, NarrowArray):
        return x.bits.get().view(x.dtype)
    if library == "numba":
        return x.copy_to_host()
    if library in ("jax", "torch"):  # they make the copy
        return HOST.to_numpy(x)
    array = describe("x", x)
    with results.working_on([x], device):
        return array.bits().get().view(array.dtype)


def on_gpu(x: Any, wanted: np.dtype | None, gpu: Device) -> Any:
    """`gl.asarray` for a GPU. Data that is already there stays off the host wherever it can."""
    ours, narrows = library_of(x) == "cupy", wanted is not None and wanted.name in NARROW
    here = device_of(x) is gpu
    if here and (ours or isinstance(x, NarrowArray)) and (wanted is None or wanted == x.dtype):
        return x
    if ours and not narrows:
        with results.working_on([x], gpu.index):
            return driver.cupy().asarray(x, wanted)
    if here and (found := _converted(masks.resolved(x), wanted, gpu.index)) is not None:
        return found
    gpu.refuse_capture("A copy through the host", "Call gl.asarray before the capture.")
    with gpu.current():
        if wanted is None or not narrows:
            return _uploaded(HOST.asarray(x, wanted))
        host = HOST.asarray(x)
        if host.dtype.name not in DTYPES or not host.dtype.isnative:
            return _uploaded(cast(host, wanted))
        bits = driver.cupy().asarray(host.view(f"i{host.itemsize}"))
        return _cast_on_gpu(bits, host.dtype, wanted)


def _converted(x: Any, wanted: np.dtype | None, device: int) -> Any:
    """A new array, made on the GPU from one that is there. None if only the host can make it."""
    if wanted is not None and wanted.name not in NARROW and wanted.kind not in "biufc":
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
    if wanted.name in NARROW:
        return typed(narrowed_bits(numbers(bits, dtype), NARROW[wanted.name]), wanted)
    return numbers(bits, dtype).astype(wanted)


def _uploaded(host: np.ndarray) -> Any:
    if host.dtype.name in ("bfloat16", *dlpack.NARROW_CODES):
        return typed(driver.cupy().asarray(host.view(f"u{host.itemsize}")), host.dtype)
    return driver.cupy().asarray(host)
