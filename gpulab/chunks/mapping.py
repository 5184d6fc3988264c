"""`gl.map_chunks`."""

import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab.backends.cuda import streams
from gpulab.chunks import on_dask
from gpulab.chunks.capacity import require_room
from gpulab.chunks.geometry import Axis, Geometry, axes_of
from gpulab.chunks.job import Job
from gpulab.errors import LaunchError
from gpulab.graphs import dask_internals
from gpulab.runtime import devices
from gpulab.runtime.call import Call
from gpulab.runtime.describing import library_of, require_dtype
from gpulab.runtime.kernel import Launcher
from gpulab.runtime.masks import unmasked
from gpulab.runtime.transfer import dtype_from


def library_for(array: Any) -> Any:
    """The module that knows this kind of lazy array."""
    return import_module("gpulab.chunks.on_cubed") if library_of(array) == "cubed" else on_dask


def map_chunks(
    f: Callable[..., Any],
    *arrays: Any,
    constants: Mapping[str, Any] | None = None,
    dtype: Any = None,
    depth: Any = 0,
    boundary: Any = None,
    drop_axis: Any = None,
    coarsen: Any = None,
) -> Any:
    """A lazy array whose chunks are what `f(*chunks, out, **constants)` leaves in `out`.

    `depth` and `boundary` are Dask's. `f` sees each of `drop_axis` whole and `out` lacks it, and
    `coarsen` divides the lengths of `out`'s axes. An axis is a number or a dimension's name.
    Of a Dataset, CF's metadata variables, such as bounds, are not mapped. Masked values are refused.
    """
    if isinstance(f, ct.kernel | Call) or not callable(f):
        raise LaunchError(
            "gl.map_chunks takes a kernel with its grid, as in kernel[grid], or a function."
        )
    if not arrays:
        raise LaunchError("gl.map_chunks needs at least one array.")
    if not isinstance(constants or {}, Mapping):
        raise LaunchError('`constants` maps names to values, as in constants={"T": 256}.')
    keywords = dict(constants or {})
    if "cupy" in sys.modules or streams.uses_torch():
        devices.default_device().refuse_capture("gl.map_chunks")
    if isinstance(f, Launcher):
        f.kernel.ordered((*arrays, None), keywords)  # a missing argument is an error now

    def mapper(
        given: Sequence[Any], names: Sequence[Hashable], variable: Hashable = None
    ) -> tuple[Any, tuple[Axis, ...]]:
        _require_alike(given)
        library = library_for(given[0])
        of = "" if variable is None else f" of variable {variable!r}"
        first = _input(library, given[0], None, f"Input 0{of}")
        inputs = [first]
        inputs += [_input(library, x, first, f"Input {i}{of}") for i, x in enumerate(given[1:], 1)]
        axes = axes_of(first.shape, names, depth, boundary, drop_axis, coarsen)
        _require_boundaries_fit(axes, inputs)
        out_dtype = (first.dtype if dtype is None else dtype_from(dtype)).newbyteorder("=")
        require_dtype("out", out_dtype.name)

        def job_for(geometry: Geometry) -> Job:
            if (
                not dask_internals.client()
            ):  # a cluster's GPUs may differ from this one: its workers check
                require_room(
                    geometry, [x.dtype for x in inputs], out_dtype, devices.default_device()
                )
            return Job(f, keywords, geometry, out_dtype, variable)

        return library.mapped(inputs, axes, job_for), axes

    if library_of(arrays[0]) == "xarray":
        return import_module("gpulab.chunks.on_xarray").mapped(arrays, mapper)
    return mapper([x.data if library_of(x) == "xarray" else x for x in arrays], ())[0]


def _input(library: Any, array: Any, like: Any, label: str) -> Any:
    if library_of(array) == "zarr":
        array = import_module("gpulab.chunks.stores").anchored(array)
    return library.checked(library.lazy(unmasked(array, label), like), label)


def _require_boundaries_fit(axes: Sequence[Axis], inputs: Sequence[Any]) -> None:
    for value in (axis.boundary for axis in axes if not isinstance(axis.boundary, str)):
        for number, dtype in enumerate(array.dtype for array in inputs):
            with np.errstate(all="ignore"):
                held = np.array(value).astype(dtype).item()
            rounded = dtype.kind not in "biu" and math.isfinite(held) == math.isfinite(value)
            if held != value and not rounded:
                raise LaunchError(
                    f"`boundary` is {'NaN' if math.isnan(value) else value}, which input {number}, "
                    f"of dtype {dtype}, can't hold. Convert it with .astype, or give another value."
                )


def _require_alike(arrays: Sequence[Any]) -> None:
    for number, array in enumerate(arrays):
        if not hasattr(array, "shape") or not hasattr(array, "dtype"):
            raise LaunchError(
                f"Input {number} is a {type(array).__name__}, not an array. Numbers go in `constants`."
            )
        if library_of(array) == "torch":
            raise LaunchError(
                f"Input {number} is a PyTorch tensor. Convert it with gl.to_numpy or gl.asarray."
            )
        require_dtype(f"input {number}", np.dtype(array.dtype).name)
        if any(map(math.isnan, array.shape)):
            raise LaunchError(
                f"Input {number} has chunks of unknown size. Call .compute_chunk_sizes()."
            )
        if array.shape != arrays[0].shape:
            raise LaunchError(
                f"Input {number} has shape {array.shape}, but input 0 has {arrays[0].shape}."
            )
    kinds = [library_of(array) for array in arrays]
    if "cubed" in kinds and ("dask" in kinds or kinds[0] != "cubed"):
        raise LaunchError(
            "With a Cubed array, the first input must be one too, and none a Dask array."
        )
