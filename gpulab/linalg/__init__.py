"""Cholesky's factorisation: on tiles, in batches, and blocked as a graph of launches."""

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
