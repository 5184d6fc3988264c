"""Each pixel's median over time, with CUB's segmented sort. NaNs are left out, as in xarray.

    median(tas, "time")

On a GPU it needs cuda-cccl, from the `gpu-chunks` extra. With no GPU, NumPy sorts.
"""

import threading
from types import SimpleNamespace
from typing import Any

import numpy as np

import gpulab as gl
from gpulab.chunks.geometry import axis_number

# Threads share cuda.compute's build of the sort, in which a call may leave its segments' addresses.
_sorting = threading.Lock()


def sorted_rows(keys: Any) -> Any:
    """Of a C-contiguous matrix."""
    if isinstance(keys, np.ndarray):
        return np.sort(keys, axis=1)
    try:
        from cuda import compute
    except ImportError as error:
        raise gl.DeviceError(f"On a GPU the median needs the package cuda-cccl: {error}") from None
    xp, (count, length) = gl.xp, keys.shape
    result, offsets = xp.empty_like(keys), xp.arange(count + 1, dtype="int64") * length
    arrays = {
        "d_in_keys": keys.reshape(-1),
        "d_out_keys": result.reshape(-1),
        "d_in_values": None,
        "d_out_values": None,
        "start_offsets_in": offsets[:-1],
        "end_offsets_in": offsets[1:],
    }
    # The chunk's stream is CuPy's current one. Unless it is told, cuda.compute takes the default.
    handle = xp.cuda.get_current_stream().ptr
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    options = {"num_items": keys.size, "num_segments": count, "stream": stream}
    with _sorting:
        sort = compute.make_segmented_sort(**arrays, order=compute.SortOrder.ASCENDING)
        size = sort(temp_storage=None, **arrays, **options)
        # CuPy's pool gives this memory to no other stream, so it may go before the sort has ended.
        sort(temp_storage=xp.empty(max(size, 1), "uint8"), **arrays, **options)
    return result


def median(array: Any, axis: Any) -> Any:
    """Of a lazy array or a DataArray, along an axis or a named dimension. Integers give float64."""
    number = axis_number(axis, getattr(array, "dims", ()), array.ndim)
    dtype = "float64" if array.dtype.kind in "biu" else array.dtype
    return gl.map_chunks(fill, array, drop_axis=number, dtype=dtype, constants={"axis": number})


def fill(x: Any, out: Any, axis: int) -> None:
    """For one chunk. `out` lacks that axis of `x`."""
    if not x.shape[axis]:
        out[...] = np.nan
        return
    xp = np if isinstance(x, np.ndarray) else gl.xp
    dtype = np.dtype("float64" if 8 in (x.itemsize, out.itemsize) else "float32")
    keys = xp.ascontiguousarray(xp.moveaxis(x, axis, -1), dtype).reshape(out.size, -1)
    missing = xp.isnan(keys)
    keys = xp.where(missing, dtype.type(np.inf), keys)  # CUB gives a NaN no defined place
    counts = keys.shape[1] - missing.sum(axis=1)
    keys, pixels = sorted_rows(keys), xp.arange(out.size)
    low, high = keys[pixels, xp.maximum(counts - 1, 0) // 2], keys[pixels, counts // 2]
    middle = xp.where(low == high, low, low / 2 + high / 2)
    out[...] = xp.where(counts > 0, middle, np.nan).reshape(out.shape)
