"""`cholesky` and `cholesky_solve` for arrays of any library, on their own device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpulab.errors import GraphError, LaunchError
from gpulab.frontend.pytorch import uncompiled
from gpulab.graphs.launches.recording import is_recording
from gpulab.linalg.calls import Factoring, Solving, batch_stride
from gpulab.runtime import masks, tensors
from gpulab.runtime.arrays import Array, OwnArray
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import describe, device_of, is_array, library_of
from gpulab.runtime.transfer import asarray, to_numpy

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


@uncompiled
def cholesky(a: Any, *, check: bool = True) -> Any:
    """The lower factors of a batch of matrices, from their lower triangles, on their own device.

    Args:
        a: A float32 or float64 array of shape (..., n, n).
        check: Whether a matrix that isn't positive definite, or holds NaN or infinity, raises
            `numpy.linalg.LinAlgError`. Without it, nothing waits for the GPU, and a matrix that
            fails holds NaN from its pivot on.

    Returns:
        A new array of `a`'s shape and dtype, whose upper triangles are zero.

    Example:
        >>> from gpulab import linalg
        >>> linalg.cholesky(gl.asarray([[4.0, 2.0], [2.0, 10.0]])).round(6).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    shape, dtype, array = _layout("a", a := _operand("a", a))
    device = array.device if array else device_of(a)
    require_matrices("a", shape, dtype)
    if check:
        if is_recording.get():
            raise GraphError("A recorded launch has no result to check yet. Pass check=False.")
        device.refuse_capture("linalg.cholesky's check", "Pass check=False.")
    with _working_on(device, [a]):
        l = device.empty(a, shape, dtype)
        if 0 not in shape:
            call = Factoring(_as_batch("a", a, array, shape[:-2], dtype), l, check=check)
            call.submit()
            if check and call.failed is not False:
                with device.working_on(call.owners):
                    _require_factored(call)
    return l


@uncompiled
def cholesky_solve(l: Any, b: Any) -> Any:
    """Solves l @ l.T @ x = b for a batch of factors, on their own device.

    Args:
        l: Lower factors of shape (..., n, n), as from `cholesky`.
        b: The right-hand sides: (..., n) if it has one axis fewer than `l`, and else (..., n, k).
            Batch axes of length 1 broadcast.

    Returns:
        x, as a new array of `b`'s shape with the batch axes broadcast. It is float64 if either is.

    Example:
        >>> from gpulab import linalg
        >>> l = linalg.cholesky(gl.asarray([[4.0, 2.0], [2.0, 10.0]]))
        >>> linalg.cholesky_solve(l, gl.asarray([8.0, 22.0])).round(6).tolist()
        [1.0, 2.0]
    """
    factors = _operand("l", l)
    sides = _operand("b", b, factors)
    (left, dtype, first), (right, other_dtype, second) = _layout("l", factors), _layout("b", sides)
    device = device_of(factors)
    require_matrices("l", left, dtype)
    if device is not (other := device_of(sides)):
        raise LaunchError(
            f"`l` is on {device.place} but `b` is on {other.place}. Move one with gl.asarray."
        )
    n, axes = left[-1], len(left) - 2
    try:
        batch = left[:axes]
        batch = batch if batch == right[:axes] else np.broadcast_shapes(batch, right[:axes])
        fits = len(right) - axes in (1, 2) and right[axes] == n
    except ValueError:
        fits = False
    if not fits:
        wanted = ", ".join(map(str, left[:-1]))
        raise LaunchError(
            f"`l` has shape {left}, so `b` must be ({wanted}) or ({wanted}, k), not {right}."
        )
    shape, dtype = (*batch, *right[axes:]), np.promote_types(dtype, other_dtype)
    with _working_on(device, [factors, sides]):
        x = device.empty(factors, shape, dtype)
        if 0 not in shape:
            factors = _as_batch("l", factors, first, batch, dtype)
            Solving(factors, _as_batch("b", sides, second, batch, dtype), x).submit()
    return x


def refuse_gradient(name: str, value: Any) -> None:
    if tensors.needs_gradient(value):
        raise LaunchError(
            f"`{name}` requires a gradient, which gpulab.linalg doesn't compute. "
            f"Use torch.linalg, or pass {name}.detach()."
        )


def require_matrices(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise LaunchError(f"`{name}` has shape {shape}. It must be (..., n, n).")
    _require_float(name, dtype)


def _require_float(name: str, dtype: np.dtype) -> None:
    if dtype not in _FLOATS:
        raise LaunchError(f"`{name}` has dtype {dtype}. Convert it to float32 or float64.")


def _operand(name: str, value: Any, beside: Any = None) -> Any:
    """The argument as an array. A list goes to the device of `beside`, or else to `gl.xp`'s."""
    if library_of(value) == "cupy":
        return value
    masks.refuse_mask(f"`{name}`", value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not is_array(value):
        return _from_numbers(name, value, beside)
    refuse_gradient(name, value)
    if isinstance(value, OwnArray):
        value.device.require_xp("gpulab.linalg")
    if (resolved := masks.resolved(value)) is not value:
        _refuse_recorded_copy(name)
    return resolved


def _layout(name: str, value: Any) -> tuple[tuple[int, ...], np.dtype, Array | None]:
    """The shape, the dtype and the description of an array of floats.

    NumPy's and CuPy's arrays may have no description, as for a negative stride, and are then
    copied.
    """
    try:
        array = described = describe(name, value)
    except LaunchError:
        if library_of(value) not in ("numpy", "cupy"):
            raise
        array, described = value, None
    _require_float(name, array.dtype)
    return array.shape, array.dtype, described


def _working_on(device: Device, arrays: list[Any]) -> AbstractContextManager[Any]:
    """Like `device.working_on`, which tensors don't need: PyTorch orders its own work."""
    return nullcontext() if all(map(tensors.is_tensor, arrays)) else device.working_on(arrays)


def _from_numbers(name: str, value: Any, beside: Any) -> Any:
    dtype = None if beside is None else _layout("l", beside)[1]
    try:
        host = to_numpy(value)
        if dtype is not None and host.dtype.kind in "biuf":
            host = host.astype(dtype)
    except (TypeError, ValueError):
        raise LaunchError(f"`{name}` must be an array of numbers.") from None
    host = host.astype(np.float64) if host.dtype.kind in "iu" else host
    _require_float(name, host.dtype)
    if beside is None:
        return asarray(host)
    device_of(beside).refuse_capture(f"The copy of `{name}` to the GPU", "Pass an array.")
    return device_of(beside).asarray(host)


def _as_batch(
    name: str, value: Any, array: Array | None, batch: tuple[int, ...], dtype: np.dtype
) -> Any:
    """`array` itself if it has the dtype and one stride between matrices, and otherwise a copy."""
    if (
        array
        and array.dtype == dtype
        and batch_stride(array.shape, array.strides, batch) is not None
    ):
        return array
    _refuse_recorded_copy(name)
    with (device := device_of(value)).working_on([value]):
        view = device.borrow(value)
        spread = device.xp.broadcast_to(view, batch + view.shape[len(batch) :])
        device.borrow(copy := device.empty(value, spread.shape, dtype))[...] = spread
    return copy


def _refuse_recorded_copy(name: str) -> None:
    if is_recording.get():
        raise GraphError(
            f"`{name}` would be copied first, and a graph can't record that. Pass a contiguous "
            "array, with the result's dtype and batch shape."
        )


def _require_factored(call: Factoring) -> None:
    """Raises `LinAlgError` for the first matrix whose factor has NaN on its diagonal."""
    batch, flat = call.batch, (call.count, call.n, call.n)
    matrices, factors = (call.device.borrow(each).reshape(flat) for each in call.owners)
    broken = np.isnan(to_numpy(factors.diagonal(0, 1, 2)))
    if not broken.any():
        return
    number, pivot = divmod(int(broken.argmax()), broken.shape[1])
    index = tuple(map(int, np.unravel_index(number, batch))) if batch else ()
    name = f"Matrix {index[0] if len(index) == 1 else index}" if index else "The matrix"
    row = to_numpy(matrices[number, pivot, : pivot + 1])
    if np.isfinite(row).all():
        with np.errstate(all="ignore"):
            value = row[-1] - np.square(to_numpy(factors[number, pivot, :pivot])).sum()
        cause = f"isn't positive definite: pivot {pivot} is {min(value, 0):.3g}"
    else:
        cause = f"holds NaN or infinity, which reaches pivot {pivot}"
    count = int(broken.any(axis=1).sum())
    others = f" It is the first of {count:,} that fail." if count > 1 else ""
    raise np.linalg.LinAlgError(f"{name} {cause}.{others}")
