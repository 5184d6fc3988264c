"""`cholesky` and `cholesky_solve` for arrays of any library, on their own device."""

import math
import sys
from importlib import import_module
from typing import Any

import numpy as np

from gpulab.errors import GraphError, LaunchError
from gpulab.graphs.recording import is_recording
from gpulab.runtime import devices
from gpulab.runtime.arrays import describe, is_array, library_of
from gpulab.runtime.transfer import asarray, to_numpy


def cholesky(a: Any, *, check: bool = True) -> Any:
    """The lower factors of (..., n, n) matrices, from their lower triangles.

    Without `check`, nothing waits for the GPU, and a matrix that fails holds NaN from its pivot on.
    """
    matrices = _native("a", a)
    require_matrices("a", shape := matrices.shape, matrices.dtype)
    matrices = matrices.reshape(math.prod(shape[:-2]), *shape[-2:])
    factors, failed = _backend(matrices).factor(matrices, check)
    if check and failed:
        raise _failure(matrices, factors, shape[:-2])
    return _like(a, factors.reshape(shape))


def cholesky_solve(l: Any, b: Any) -> Any:
    """x with l @ l.T @ x = b. `b` is (..., n) or (..., n, k); batch axes of length 1 broadcast."""
    factors = _native("l", l)
    sides = _native("b", b, factors)
    require_matrices("l", factors.shape, factors.dtype)
    _require_float("b", sides.dtype)
    if _place(factors) != _place(sides):
        raise LaunchError(
            f"`l` is on {_place(factors)} but `b` is on {_place(sides)}. Move one with gl.asarray."
        )
    n, axes = factors.shape[-1], factors.ndim - 2
    try:
        batch = factors.shape[:axes]
        batch = (
            batch if batch == sides.shape[:axes] else np.broadcast_shapes(batch, sides.shape[:axes])
        )
        fits = sides.ndim - axes in (1, 2) and sides.shape[axes] == n
    except ValueError:
        fits = False
    if not fits:
        wanted = ", ".join(map(str, factors.shape[:-1]))
        raise LaunchError(
            f"`l` has shape {factors.shape}, so `b` must be ({wanted}) or ({wanted}, k), "
            f"not {sides.shape}."
        )
    shape, dtype = (*batch, *sides.shape[axes:]), np.promote_types(factors.dtype, sides.dtype)
    factors = _flat(factors, batch, (n, n), dtype)
    sides = _flat(sides, batch, (n, math.prod(shape[axes + 1 :])), dtype)
    return _like(l, _backend(factors).solve(factors, sides).reshape(shape))


def require_matrices(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise LaunchError(f"`{name}` has shape {shape}. It must be (..., n, n).")
    _require_float(name, dtype)


def _require_float(name: str, dtype: np.dtype) -> None:
    if dtype != np.float32 and dtype != np.float64:
        raise LaunchError(f"`{name}` has dtype {dtype}. Convert it to float32 or float64.")


def _native(name: str, value: Any, beside: Any = None) -> Any:
    """As a NumPy or CuPy array. A list goes `beside` another array, or else to `gl.xp`."""
    if is_recording.get():
        raise GraphError(
            "This isn't a launch that a graph can record. Use linalg.cholesky_graph, or call "
            "linalg.tile_cholesky in a kernel."
        )
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if type(value).__module__ == "cupy" or library_of(value) == "cupy":
        return value
    if not is_array(value):
        try:
            host = np.asarray(value, None if beside is None else beside.dtype)
            host = host.astype(np.float64) if host.dtype.kind in "iu" else host
            _require_float(name, host.dtype)
        except (TypeError, ValueError):
            raise LaunchError(f"`{name}` must be an array of numbers.") from None
        if beside is None:
            return asarray(host)
        return host if isinstance(beside, np.ndarray) else devices.cupy().asarray(host)
    array = describe(name, value)
    _require_float(name, array.dtype)
    if array.device is None:
        return to_numpy(value)
    value = value.detach() if library_of(value) == "torch" else value
    cupy = devices.cupy()
    with cupy.cuda.Device(array.device):  # both ways make CuPy's stream wait for the array's
        return cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value)


def _like(given: Any, result: Any) -> Any:
    if type(given) is not type(result) and library_of(given) == "torch":
        return sys.modules["torch"].from_dlpack(result)
    return result


def _place(array: Any) -> str:
    return "the host" if isinstance(array, np.ndarray) else f"GPU {array.data.device_id}"


def _backend(array: Any) -> Any:
    name = f"gpulab.linalg.{'on_cpu' if isinstance(array, np.ndarray) else 'on_gpu'}"
    return sys.modules.get(name) or import_module(name)


def _flat(array: Any, batch: tuple[int, ...], matrix: tuple[int, int], dtype: np.dtype) -> Any:
    """With one batch axis. It is a view wherever the strides allow."""
    array = array.astype(dtype, copy=False)
    if array.shape[: len(batch)] != batch:
        array = np.broadcast_to(array, batch + array.shape[len(batch) :])
    return array.reshape(math.prod(batch), *matrix)


def _failure(matrices: Any, factors: Any, batch: tuple[int, ...]) -> np.linalg.LinAlgError:
    broken = np.isnan(to_numpy(factors.diagonal(0, 1, 2)))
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
    return np.linalg.LinAlgError(f"{name} {cause}.{others}")
