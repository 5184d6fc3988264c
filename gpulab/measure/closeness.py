"""When an answer counts as right, on the host or on a GPU."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np

from gpulab.cpu.rounding import FORMATS
from gpulab.errors import LaunchError
from gpulab.runtime import devices
from gpulab.runtime.call import Call
from gpulab.runtime.transfer import to_numpy
from gpulab.tileir import Program
from gpulab.tileir.counts import MATRIX_PRODUCTS, flops
from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.effects import STORES

_CHUNK = 2**22
_APPROXIMATE = 2.0**-11  # the hardware's fast functions, and the sums of fp8 tensor cores


def _epsilon(element: str) -> float:
    return 2.0 ** -FORMATS[element].fraction_bits if element in FORMATS else 0.0


def _dtype_epsilon(dtype: np.dtype) -> float:
    return 0.0 if dtype.kind in "biu" else float(ml_dtypes.finfo(dtype).eps)


@dataclass(frozen=True)
class Precision:
    """`epsilon` is that of the narrowest type that the kernel computes on with."""

    epsilon: float
    accumulates: bool
    rtol: float | None
    atol: float | None

    @staticmethod
    def require_valid(rtol: float | None, atol: float | None) -> None:
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isinstance(value, Real) and value >= 0):
                raise LaunchError(f"`{name}` must be a number that is zero or more, not {value!r}.")

    @classmethod
    def of(cls, program: Program, rtol: float | None, atol: float | None) -> "Precision":
        cls.require_valid(rtol, atol)
        flow, epsilon = Dataflow(program), 0.0
        used_on = {value for op in flow.ops if op.name not in STORES for value in op.inputs}
        for op in flow.ops:
            if op.results and op.results[0] in used_on:
                narrows = op.name == "ftof" and _epsilon(op.type.element) > _epsilon(
                    op.inputs[0].type.element
                )
                if narrows or op.name == "itof" or flops(op):
                    epsilon = max(epsilon, _epsilon(op.type.element))
            fp8_product = op.name in MATRIX_PRODUCTS and op.inputs[0].type.element.startswith("f8")
            if fp8_product or op.attrs.get("rounding") == "approx":
                epsilon = max(epsilon, _APPROXIMATE)
        sums = ("reduce", "scan", "for", "loop", *MATRIX_PRODUCTS)
        accumulates = any(op.name in sums or op.attrs.get("mode") == "addf" for op in flow.ops)
        return cls(epsilon, accumulates, rtol, atol)

    def tolerance(
        self, dtype: np.dtype, expected: Any, expected_dtype: np.dtype
    ) -> tuple[float, float]:
        """(rtol, atol). Terms that cancel leave errors of their own size, so atol follows the data."""
        rtol = atol = 0.0
        if stored := _dtype_epsilon(dtype):
            stored = max(stored, _dtype_epsilon(expected_dtype))
            double = max(stored, self.epsilon) < 1e-10
            floor = 1e-7 if double else 1e-4 if self.accumulates else 1e-5
            rtol = max(2 * stored, 2 * self.epsilon, floor)
            share = (
                max(4 * self.epsilon, floor)
                if self.accumulates
                else max(2 * self.epsilon, floor / 20)
            )
            if self.atol is None:
                atol = share * _typical_size(expected) + float(
                    ml_dtypes.finfo(dtype).smallest_subnormal
                )
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def _module(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else devices.cupy()


def _slices(shape: tuple[int, ...]) -> Iterator[Any]:
    rows = max(_CHUNK // max(math.prod(shape[1:]), 1), 1)
    return (slice(i, i + rows) for i in range(0, shape[0], rows)) if shape else iter([...])


def _typical_size(x: Any) -> float:
    """The mean magnitude, without the largest tenth, which a few huge elements would decide."""
    flat = x.ravel()[:: max(x.size // 4099, 1) | 1]
    sizes = np.abs(to_numpy(flat).astype(np.float64))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    return 1.5 * float(sizes[: max(len(sizes) * 9 // 10, 1)].mean()) if sizes.size else 0.0


@cache
def _values_by_bits(dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (
            np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
            .view(dtype)
            .astype(np.float32)
        )


def numbers(bits: Any, dtype: np.dtype) -> Any:
    """An array of `dtype`, given as integers of its size, in a type that NumPy and CuPy both have."""
    if dtype.kind in "iu" or dtype.itemsize > 2:
        return bits.view(dtype)
    bits = bits.view(f"u{dtype.itemsize}")
    return bits if dtype.kind == "b" else _module(bits).asarray(_values_by_bits(dtype))[bits]


def wrong_elements(got: Any, expected: Any, rtol: float, atol: float) -> Any:
    """A mask. NaN equals NaN, and an infinity only itself."""
    xp = _module(got)
    wrong = xp.empty(got.shape, bool)
    with np.errstate(all="ignore"):
        for part in _slices(got.shape):
            x, y = got[part], expected[part]
            wrong[part] = differs = x != y
            if (xp is not np or differs.any()) and (rtol or atol or x.dtype.kind == "f"):
                x, y = (v if v.dtype.kind == "f" else v.astype("f8") for v in (x, y))
                close = (abs(x - y) <= atol + rtol * abs(y)) & xp.isfinite(y)
                wrong[part] = differs & ~close & ((x == x) | (y == y))
    return wrong


@dataclass(frozen=True)
class Expected:
    """A right answer, in a type that can be compared, and the dtype that it came in."""

    values: Any
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> "Expected":
        return cls(numbers(array.view(f"i{array.itemsize}"), array.dtype), array.dtype)


def expectations(call: Call, expect: Mapping[str, Any] | None) -> dict[str, Expected]:
    """`expect` on the host, checked against the call's arrays."""
    if expect is None:
        return {}
    if not isinstance(expect, Mapping):
        raise LaunchError('`expect` maps argument names to arrays, as in expect={"out": a + b}.')
    shapes = {array.name: array.shape for array in call.arrays}
    found: dict[str, Expected] = {}
    for name, value in expect.items():
        if f"{name}[0]" in shapes and isinstance(value, list | tuple):
            found |= expectations(call, {f"{name}[{i}]": item for i, item in enumerate(value)})
            continue
        if name not in shapes:
            raise LaunchError(f"`expect` names {name!r}, but the arrays are {', '.join(shapes)}.")
        array = to_numpy(value)
        if array.dtype.kind not in "biufV" or array.dtype.names or array.itemsize > 8:
            raise LaunchError(f"expect[{name!r}] holds {array.dtype}, not real numbers.")
        if array.shape != shapes[name] and array.shape:
            raise LaunchError(
                f"expect[{name!r}] has shape {array.shape}, but `{name}` has shape {shapes[name]}."
            )
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        found[name] = Expected.of(np.broadcast_to(native, shapes[name]))
    return found
