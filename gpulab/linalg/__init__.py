"""Cholesky's factorisation: on tiles, in batches, and blocked as a graph of launches.

Example:
    >>> from gpulab import linalg
    >>> @gl.kernel
    ... def solve(a, b, out):
    ...     l = linalg.tile_cholesky(ct.load(a, (0, 0), (4, 4)), n=3)
    ...     ct.store(out, (0,), linalg.tile_cholesky_solve(l, ct.load(b, (0,), (4,)), n=3))
    >>> out = gl.xp.empty(3)
    >>> solve[1](4 * gl.xp.eye(3), gl.xp.ones(3), out)
    >>> out.tolist()
    [0.25, 0.25, 0.25]
"""

import cuda.tile as ct

from gpulab.linalg.batched import cholesky, cholesky_solve
from gpulab.linalg.blocked import cholesky_graph
from gpulab.linalg.tiles import tile_cholesky, tile_cholesky_solve, tile_solve_triangular

__all__ = [
    "cholesky",
    "cholesky_graph",
    "cholesky_solve",
    "tile_cholesky",
    "tile_cholesky_solve",
    "tile_solve_triangular",
]

# Inside a kernel cuTile then refuses these by name, and doesn't try to compile their bodies.
for _function in (cholesky, cholesky_solve, cholesky_graph):
    ct.function(_function, host=True, tile=False)
