"""Casts to bfloat16 and fp8 on the GPU, with the bits that the CPU backend gives."""

from functools import cache
from typing import Any

import numpy as np

from gpulab.backends.cpu.dtypes import dtype_of
from gpulab.backends.cpu.rounding import FORMATS
from gpulab.backends.cuda import devices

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
    return devices.cupy().ElementwiseKernel(
        inputs, "B bits", _CAST, "gpulab_narrow", preamble=_WIDEN
    )


def narrowed_bits(x: Any, element: str) -> Any:
    """A CuPy array's numbers, each rounded once, as unsigned integers. Its GPU must be current."""
    format, dtype, cupy = FORMATS[element], dtype_of(element), devices.cupy()
    limit = format.largest if format.saturates else 2.0**128
    not_a_number = int(np.array(np.nan, np.float32).astype(dtype).view(f"u{dtype.itemsize}"))
    bits = cupy.empty_like(x, f"u{dtype.itemsize}")
    return _kernel()(x, limit, format.min_exponent, format.fraction_bits, not_a_number, bits)
