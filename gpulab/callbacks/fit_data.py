"""Turns `data` or `columns`, of any library, into one dense table of rows on their device."""

import warnings
from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime import devices, masks, results
from gpulab.runtime.arrays import describe, is_array, library_of
from gpulab.runtime.transfer import to_numpy

_LONGEST_ROW = 8  # in a tuple of arrays, before they look like columns


def named_arrays(data: Any, columns: Any) -> dict[str, Any]:
    """What was given, by the name that an error calls it. It is empty if neither was."""
    if columns is None:
        if isinstance(data, tuple | list) and data:
            _warn_of_columns(data)
        return {} if data is None else {"data": data}
    if data is not None:
        raise LaunchError("Give `data` or `columns`, not both.")
    if not isinstance(columns, tuple | list) or not columns:
        raise LaunchError("`columns` is a tuple of arrays of one length, as columns=(x, w).")
    return {f"columns[{i}]": column for i, column in enumerate(columns)}


def _warn_of_columns(data: tuple | list) -> None:
    first = data[0]
    listed = isinstance(data, tuple) and isinstance(first, list)
    shape: tuple = (len(first),) if listed else getattr(first, "shape", ())
    if len(shape) == 1 and (length := shape[0]) > max(len(data), _LONGEST_ROW):
        warnings.warn(
            f"`data` is read as {len(data)} rows of {length:,} values. If each array has a value "
            "for each event, pass them as `columns`. If they are rows, stack them in one array.",
            RuntimeWarning,
            stacklevel=4,
        )


def device_of(arrays: dict[str, Any]) -> int | None:
    """Where the arrays among them are, or else the default."""
    found = {_device(name, value): name for name, value in arrays.items() if is_array(value)}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise LaunchError(f"`{first}` and `{second}` are on different devices. Use gl.asarray.")
    return next(iter(found)) if found else devices.default_device()


def _device(name: str, value: Any) -> int | None:
    if isinstance(value, np.ndarray):
        return None
    if library_of(value) == "cupy":
        return value.device.id
    return describe(name, masks.resolved(value)).device


def rows_of(arrays: dict[str, Any], device: int | None) -> Any:
    """Columns get the dtype that holds them all. On a GPU, CuPy's stream may then use the rows."""
    arrays = {name: masks.resolved(value) for name, value in arrays.items()}
    if device is None:
        return _table(arrays, np)
    with results.working_on([*filter(is_array, arrays.values())], device, "cupy"):
        return _table(arrays, devices.cupy())


def _table(arrays: dict[str, Any], xp: Any) -> Any:
    found = [_real(name, value, xp) for name, value in arrays.items()]
    if "data" in arrays:
        return xp.ascontiguousarray(found[0])
    for name, column in zip(arrays, found, strict=True):
        if column.shape != found[0].shape[:1]:
            raise LaunchError(
                f"`{name}` has shape {column.shape}, not ({len(found[0])},). "
                "The columns must be 1-D, and of one length."
            )
    return xp.ascontiguousarray(xp.stack(found, axis=1))


def _real(name: str, data: Any, xp: Any) -> Any:
    on_gpu = xp is not np and is_array(data)
    data = results.as_cupy(name, data) if on_gpu else _on_host(name, data)
    if data.dtype.name in ("float16", "bfloat16"):
        data = data.astype(np.float32)
    if data.dtype.kind not in "biuf" or data.dtype.itemsize > 8:
        raise LaunchError(f"`{name}` has dtype {data.dtype}. It must hold real numbers.")
    if not data.ndim or not data.size:
        raise LaunchError(f"`{name}` has shape {data.shape}. It needs one row or more.")
    return xp.asarray(data, data.dtype.newbyteorder("="))


def _on_host(name: str, data: Any) -> np.ndarray:
    try:
        masks.refuse_mask(name, data)
    except LaunchError:
        raise LaunchError(
            f"`{name}` has masked values, which would enter the fit. Leave their rows out, "
            "as .compressed() and np.ma.compress_rows do."
        ) from None
    try:
        return to_numpy(data)
    except ValueError:
        raise LaunchError(f"The rows of `{name}` must have one length.") from None
