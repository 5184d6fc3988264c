"""`gl.map_chunks`."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab.chunks import on_dask
from gpulab.chunks.broadcasting import common_shape, cut_to
from gpulab.chunks.capacity import require_room
from gpulab.chunks.geometry import Axis, Chunks, Geometry, axes_of
from gpulab.chunks.inputs import lazy_input, require_array
from gpulab.chunks.job import Constants, Job
from gpulab.chunks.placing import refuse_capture
from gpulab.errors import LaunchError
from gpulab.graphs import dask_internals
from gpulab.runtime import devices
from gpulab.runtime.call import Call
from gpulab.runtime.describing import library_of, require_dtype
from gpulab.runtime.kernel import Launcher
from gpulab.runtime.transfer import dtype_from


def library_for(array: Any) -> Any:
    """The module that knows this kind of lazy array."""
    return import_module("gpulab.chunks.on_cubed") if library_of(array) == "cubed" else on_dask


def map_chunks(
    f: Callable[..., Any],
    *arrays: Any,
    constants: Constants | None = None,
    dtype: Any = None,
    depth: Any = 0,
    boundary: Any = None,
    drop_axis: Any = None,
    coarsen: Any = None,
    output_sizes: Mapping[Any, int] | None = None,
) -> Any:
    """A lazy array whose chunks are what `f(*chunks, out, **constants)` leaves in `out`.

    An axis is a number or a dimension's name. Masked values are refused.

    Args:
        f: A kernel with its grid, or a function. `out` starts as zeros.
        arrays: Dask, Cubed, xarray, Zarr or NumPy arrays. They broadcast, by dimension name in xarray,
            and `f` sees each chunk at the full shape. Of a Dataset, CF's metadata variables, such as
            bounds, are not mapped.
        constants: Further arguments by name, or a function that gives them for a chunk's `place`: its
            slices, halo included, as in `lambda place: {"row0": place["lat"].start}`. Only a
            ct.Constant makes the kernel compile for each value.
        dtype: That of `out`; by default the first input's.
        depth: The halo, as in Dask: a number, a tuple or a dict by axis. A kernel that is seen to
            read further gets a RuntimeWarning.
        boundary: The halo at the array's edge: "none", "reflect", "nearest", "periodic" or a number.
        drop_axis: `f` sees these axes whole, and `out` lacks them.
        coarsen: {axis: factor} divides the lengths of `out`'s axes.
        output_sizes: {axis: length}. `f` sees these axes whole, and `out` has these lengths.

    Returns:
        A lazy array of the inputs' kind, or a Dask array for Zarr's and NumPy's. It is an xarray
        object only if the first input is.

    Example:
        >>> import dask.array as da
        >>> @gl.kernel
        ... def difference(x, out, T: ct.Constant[int]):
        ...     i = ct.bid(0) * T + ct.arange(T, dtype=ct.int32)
        ...     ct.scatter(out, i, ct.gather(x, i + 1) - ct.gather(x, i - 1))
        >>> grid = lambda args: ct.cdiv(args["out"].size, args["T"])
        >>> x = da.arange(6, chunks=3, dtype="float32")
        >>> y = gl.map_chunks(difference[grid], x, constants={"T": 8}, depth=1, boundary="nearest")
        >>> y.compute().tolist()
        [1.0, 2.0, 2.0, 2.0, 2.0, 1.0]
    """
    if isinstance(f, ct.kernel | Call) or not callable(f):
        raise LaunchError(
            "gl.map_chunks takes a kernel with its grid, as in kernel[grid], or a function."
        )
    if not arrays:
        raise LaunchError("gl.map_chunks needs at least one array.")
    if not callable(constants) and not isinstance(constants, Mapping | None):
        raise LaunchError(
            '`constants` maps names to values, as in constants={"T": 256}, or is a function that '
            "gives them for a chunk's place."
        )
    keywords = constants if callable(constants) else dict(constants or {})
    refuse_capture("gl.map_chunks")
    if isinstance(f, Launcher) and isinstance(keywords, dict):
        f.kernel.ordered((*arrays, None), keywords)  # a missing argument is an error now

    def mapper(
        given: Sequence[Any], names: Sequence[Hashable], variable: Hashable = None
    ) -> tuple[Any, tuple[Axis, ...]]:
        for number, array in enumerate(given):
            require_array(array, f"Input {number}", "Numbers go in `constants`.")
        kinds = [library_of(array) for array in given]
        if "cubed" in kinds and "dask" in kinds:
            raise LaunchError("With a Cubed array, no other input can be a Dask array.")
        like = given[kinds.index("cubed") if "cubed" in kinds else 0]
        library, shape = library_for(like), common_shape([array.shape for array in given])
        chunks = _common_chunks(given, shape)
        of = "" if variable is None else f" of variable {variable!r}"
        inputs = [
            library.with_rank(
                lazy_input(library, x, f"Input {i}{of}", like, cut_to(chunks, x.shape)), len(shape)
            )
            for i, x in enumerate(given)
        ]
        axes = axes_of(shape, names, depth, boundary, drop_axis, coarsen, output_sizes)
        _require_boundaries_fit(axes, inputs)
        out_dtype = (inputs[0].dtype if dtype is None else dtype_from(dtype)).newbyteorder("=")
        require_dtype("out", out_dtype.name)

        def job_for(geometry: Geometry) -> Job:
            # A cluster's GPUs may differ from this one: its workers check.
            if not dask_internals.client():
                require_room(
                    geometry, [x.dtype for x in inputs], out_dtype, devices.default_device()
                )
            return Job(f, keywords, geometry, out_dtype, variable)

        return library.mapped(inputs, chunks, axes, job_for), axes

    if library_of(arrays[0]) == "xarray":
        return import_module("gpulab.chunks.on_xarray").mapped(arrays, mapper)
    if "xarray" in map(library_of, arrays):
        arrays = import_module("gpulab.chunks.on_xarray").unlabelled(arrays)
    return mapper(arrays, ())[0]


def _common_chunks(arrays: Sequence[Any], shape: tuple[int, ...]) -> Chunks:
    """Each axis is chunked as in the largest input that has all of it."""
    by_size = sorted(arrays, key=lambda array: -math.prod(array.shape))
    chunks: list[Any] = []
    for axis in range(-len(shape), 0):
        array = next(x for x in by_size if len(x.shape) >= -axis and x.shape[axis] == shape[axis])
        own = on_dask.own_chunks(array)
        # A row and a column may each be one chunk, though their product is vast.
        free = not own or (by_size[0].shape != shape and own[axis] == (shape[axis],))
        chunks.append("auto" if free else own[axis])
    return on_dask.normalized(tuple(chunks), shape, by_size[0].dtype)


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
