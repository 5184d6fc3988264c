"""Runs Tile IR on NumPy arrays, with the GPU's numerics.

Many blocks run at once, as a `Batch`. A value is one array with three batch axes (z, y, x) before
the tile's own. Any axis may have length 1, which means that the value is the same along it.
"""

from gpulab.backends.cpu.machine import Hang
from gpulab.backends.cpu.ops.printing import quietly
from gpulab.backends.cpu.plain import run

__all__ = ["Hang", "quietly", "run"]
