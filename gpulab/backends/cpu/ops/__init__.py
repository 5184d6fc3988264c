"""The ops that compute tiles from tiles, by name."""

from gpulab.backends.cpu.ops import floats, integers, products, shapes  # noqa: F401  (they register ops)
from gpulab.backends.cpu.ops.table import PURE

__all__ = ["PURE"]
