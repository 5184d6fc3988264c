"""bfloat16 and fp8 on the GPU: casts with the bits that the CPU backend gives, and fp8 arrays."""

from functools import cache
from typing import Any

import numpy as np

from gpulab import dlpack
from gpulab.backends.cpu.dtypes import dtype_of
from gpulab.backends.cpu.rounding import FORMATS
from gpulab.backends.cuda import driver

# CuPy compiles with -ftz, under which a plain conversion would turn a subnormal float into 0.
_WIDEN = """
    template <class T> __device__ double widened(T x) { return x; }
    __device__ double widened(float x) {
        double wide;
        asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
        return wide;
    }
"""
# The hidden bit of `steps` carries into the exponent, which also makes subnormals and infinity.
_CAST = """
    double wide = widened(x), size = fmin(fabs(wide), limit);
    int exponent = max(ilogb(size), min_exponent);
    int steps = (int)rint(scalbn(size, fraction_bits - exponent));
    int sign = __double2hiint(wide) < 0 ? 1 << (8 * sizeof(B) - 1) : 0;
    bits = sign | (wide != wide ? not_a_number : ((exponent - min_exponent) << fraction_bits) + steps);
"""


@cache
def _kernel() -> Any:
    inputs = "T x, float64 limit, int32 min_exponent, int32 fraction_bits, int32 not_a_number"
    return driver.cupy().ElementwiseKernel(
        inputs, "B bits", _CAST, "gpulab_narrow", preamble=_WIDEN
    )


def narrowed_bits(x: Any, element: str) -> Any:
    """A CuPy array's numbers, each rounded once, as unsigned integers. Its GPU must be current."""
    format, dtype, cupy = FORMATS[element], dtype_of(element), driver.cupy()
    limit = format.largest if format.saturates else 2.0**128
    not_a_number = int(np.array(np.nan, np.float32).astype(dtype).view(f"u{dtype.itemsize}"))
    bits = cupy.empty_like(x, f"u{dtype.itemsize}")
    return _kernel()(x, limit, format.min_exponent, format.fraction_bits, not_a_number, bits)


class NarrowArray:
    """A GPU array of 8-bit floats, which CuPy lacks. `bits` is the CuPy array that holds them."""

    laid_out_as = "cupy"  # a launch reads `data` and `strides`

    def __init__(self, bits: Any, dtype: np.dtype) -> None:
        self.bits, self.dtype = bits, dtype
        self.shape, self.ndim, self.size = bits.shape, bits.ndim, bits.size
        self.data, self.strides = bits.data, bits.strides

    @property
    def T(self) -> "NarrowArray":
        return NarrowArray(self.bits.T, self.dtype)

    def __getitem__(self, key: Any) -> "NarrowArray":
        return NarrowArray(self.bits[key], self.dtype)

    def __len__(self) -> int:
        return len(self.bits)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.bits.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.bits.__dlpack__(**options)
        dlpack.contents(capsule)[0].code = dlpack.NARROW_CODES[self.dtype.name]
        return capsule

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on the GPU>"


def typed(bits: Any, dtype: np.dtype) -> Any:
    """A CuPy array of integers, seen as another type of the same size."""
    return NarrowArray(bits, dtype) if dtype.name in dlpack.NARROW_CODES else bits.view(dtype)
