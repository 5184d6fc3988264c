"""Turns `data` or `columns`, of any library, into one dense table of rows on their device."""

import warnings
from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime import devices, masks
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import describe, device_of, is_array, library_of
from gpulab.runtime.transfer import to_numpy

_LONGEST_ROW = 8  # a few arrays that are longer than this were probably meant as columns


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


def device_among(arrays: dict[str, Any]) -> Device:
    """Where the arrays among them are, or else the default."""
    found = {_device(name, value): name for name, value in arrays.items() if is_array(value)}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise LaunchError(f"`{first}` and `{second}` are on different devices. Use gl.asarray.")
    return next(iter(found)) if found else devices.default_device()


def _device(name: str, value: Any) -> Device:
    if isinstance(value, np.ndarray) or library_of(value) == "cupy":
        return device_of(value)
    device = describe(name, masks.resolved(value)).device
    device.require_xp("A fit")
    return device


def rows_of(arrays: dict[str, Any], device: Device, *, copy: bool = False) -> Any:
    """The data as one contiguous array of the device's `xp`, with a row for each event.

    Integers are widened, and no value is rounded. Without `copy`, the rows may share the memory of
    `data`.
    """
    arrays = {name: masks.resolved(value) for name, value in arrays.items()}
    with device.working_on([*filter(is_array, arrays.values())], ours=True):
        return _table(arrays, device, copy)


def _table(arrays: dict[str, Any], device: Device, copy: bool) -> Any:
    xp, found = device.xp, [_real(name, value, device) for name, value in arrays.items()]
    if "data" in arrays:
        dtype = np.dtype(np.int64) if found[0].dtype.kind in "iu" else found[0].dtype
        rows = _exactly("data", found[0], dtype)
        return rows.copy(order="C") if copy else xp.ascontiguousarray(rows)
    for name, column in zip(arrays, found, strict=True):
        if column.shape != found[0].shape[:1]:
            raise LaunchError(
                f"`{name}` has shape {column.shape}, not ({len(found[0])},). "
                "The columns must be 1-D, and of one length."
            )
    dtype = _common_dtype([column.dtype for column in found])
    columns = [_exactly(name, each, dtype) for name, each in zip(arrays, found, strict=True)]
    return xp.ascontiguousarray(xp.stack(columns, axis=1))


def _common_dtype(dtypes: list[np.dtype]) -> np.dtype:
    """Integers and bools alone become int64, in which 3 - 5 is -2 as it is in Python."""
    if any(dtype.kind == "f" for dtype in dtypes):
        return np.result_type(*(np.int64 if d.kind in "iu" else d for d in dtypes))
    return np.dtype(np.int64)


def _exactly(name: str, column: Any, dtype: np.dtype) -> Any:
    converted = column.astype(dtype, copy=False)
    if column.dtype.kind not in "iu" or column.dtype.itemsize < 8 or column.dtype == dtype:
        return converted
    if dtype.kind == "i":
        lost = converted < 0
    else:
        # A GPU's cast saturates, so the highest integer would seem to survive the round trip.
        past_the_end = converted >= float(np.iinfo(column.dtype).max)
        lost = past_the_end | (converted.astype(column.dtype) != column)
    if lost.any():
        raise _inexact(name, int(column.ravel()[int(lost.argmax())]), dtype)
    return converted


def _inexact(name: str, value: int, dtype: np.dtype) -> LaunchError:
    return LaunchError(
        f"`{name}` holds {value}, which {dtype}, the rows' dtype, can't hold exactly. "
        "Subtract an origin from it, or convert it to floats yourself."
    )


def _real(name: str, data: Any, device: Device) -> Any:
    shared = is_array(data) and not isinstance(data, np.ndarray)
    data = device.borrow(data) if shared else _on_host(name, data)
    if data.dtype.name in ("float16", "bfloat16"):
        data = data.astype(np.float32)
    if data.dtype.kind not in "biuf" or data.dtype.itemsize > 8:
        raise LaunchError(f"`{name}` has dtype {data.dtype}. It must hold real numbers.")
    if not data.ndim or not data.size:
        raise LaunchError(f"`{name}` has shape {data.shape}. It needs one row or more.")
    return device.xp.asarray(data, data.dtype.newbyteorder("="))


def _on_host(name: str, data: Any) -> np.ndarray:
    try:
        masks.refuse_mask(name, data)
    except LaunchError:
        raise LaunchError(
            f"`{name}` has masked values, which would enter the fit. Leave their rows out, "
            "as .compressed() and np.ma.compress_rows do."
        ) from None
    try:
        array = to_numpy(data)
    except ValueError:
        raise LaunchError(f"The rows of `{name}` must have one length.") from None
    except TypeError:
        raise LaunchError(
            f"`{name}` is a {type(data).__name__} of GPU arrays. If each has a value for each event, "
            "pass them as `columns`. If they are rows, stack them in one array."
        ) from None
    if isinstance(data, tuple | list) and array.dtype == np.float64:
        large = abs(array) >= 2.0**53  # where NumPy may have rounded an integer beside a float
        for value in np.array(data, object)[large] if large.any() else ():
            if isinstance(value, int | np.integer) and int(value) != int(float(value)):
                raise _inexact(name, int(value), array.dtype)
    return array
