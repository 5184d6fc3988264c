"""`cholesky` and `cholesky_solve` for arrays of any library, on their own device."""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.cuda import contexts, results, streams
from gpulab.errors import GraphError, LaunchError
from gpulab.graphs.launches.recording import is_recording
from gpulab.runtime import masks, tensors
from gpulab.runtime.arrays import describe, is_array, library_of
from gpulab.runtime.transfer import asarray, to_gpu, to_numpy


class _Operand(NamedTuple):
    """`given` is an array of any library, and `view` NumPy's or CuPy's view of it."""

    given: Any
    view: Any
    device: int | None

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"


def cholesky(a: Any, *, check: bool = True) -> Any:
    """The lower factors of (..., n, n) matrices, from their lower triangles.

    Without `check`, nothing waits for the GPU, and a matrix that fails holds NaN from its pivot on.
    """
    operand = _operand("a", a)
    require_matrices("a", shape := operand.view.shape, dtype := operand.view.dtype)
    if check:
        streams.refuse_capture("linalg.cholesky's check", operand.device, "Pass check=False.")
    with _working_on(operand):
        result, factors = _empty(operand, shape, dtype)
        flat = math.prod(shape[:-2]), *shape[-2:]
        matrices, factors = operand.view.reshape(flat), factors.reshape(flat)
        if factors.size and _backend(operand).factor(matrices, factors, check) and check:
            raise _failure(matrices, factors, shape[:-2])
    return result


def cholesky_solve(l: Any, b: Any) -> Any:
    """x with l @ l.T @ x = b. `b` is (..., n) or (..., n, k); batch axes of length 1 broadcast."""
    left = _operand("l", l)
    right = _operand("b", b, left)
    factors, sides = left.view, right.view
    require_matrices("l", factors.shape, factors.dtype)
    _require_float("b", sides.dtype)
    if left.device != right.device:
        raise LaunchError(
            f"`l` is on {left.place} but `b` is on {right.place}. Move one with gl.asarray."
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
    with _working_on(left, right):
        result, x = _empty(left, shape, dtype)
        if x.size:
            factors = _flat(factors, batch, (n, n), dtype)
            sides = _flat(sides, batch, (n, math.prod(shape[axes + 1 :])), dtype)
            _backend(left).solve(factors, sides, x.reshape(sides.shape))
    return result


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
    if dtype != np.float32 and dtype != np.float64:
        raise LaunchError(f"`{name}` has dtype {dtype}. Convert it to float32 or float64.")


def _operand(name: str, value: Any, beside: _Operand | None = None) -> _Operand:
    """A list goes `beside` another array, or else to `gl.xp`."""
    if is_recording.get():
        raise GraphError(
            "This isn't a launch that a graph can record. Use linalg.cholesky_graph, or call "
            "linalg.tile_cholesky in a kernel."
        )
    if library_of(value) == "cupy":
        return _Operand(value, value, value.data.device_id)
    masks.refuse_mask(f"`{name}`", value)
    if isinstance(value, np.ndarray):
        return _Operand(value, np.asarray(value), None)
    if not is_array(value):
        return _operand(name, _from_numbers(name, value, beside))
    refuse_gradient(name, value)
    array = describe(name, value := masks.resolved(value))
    _require_float(name, array.dtype)
    with contexts.current(array.device):
        return _Operand(value, array.bits().view(array.dtype), array.device)


def _from_numbers(name: str, value: Any, beside: _Operand | None) -> Any:
    try:
        host = to_numpy(value)
        if beside is not None and host.dtype.kind in "biuf":
            host = host.astype(beside.view.dtype)
    except (TypeError, ValueError):
        raise LaunchError(f"`{name}` must be an array of numbers.") from None
    host = host.astype(np.float64) if host.dtype.kind in "iu" else host
    _require_float(name, host.dtype)
    if beside is None:
        return asarray(host)
    streams.refuse_capture(f"The copy of `{name}` to the GPU", beside.device, "Pass an array.")
    with contexts.current(beside.device):
        return host if beside.device is None else to_gpu(host)


def _working_on(*operands: _Operand) -> AbstractContextManager[Any]:
    if (device := operands[0].device) is None:
        return nullcontext()
    return results.working_on([operand.given for operand in operands], device)


def _empty(like: _Operand, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, Any]:
    """A result, and NumPy's or CuPy's view of it."""
    if like.device is not None:
        return results.empty(like.given, shape, dtype, like.device)
    host = np.empty(shape, dtype)
    return sys.modules["torch"].from_numpy(host) if tensors.is_tensor(like.given) else host, host


def _backend(operand: _Operand) -> Any:
    name = f"gpulab.linalg.{'on_cpu' if operand.device is None else 'on_gpu'}"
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
