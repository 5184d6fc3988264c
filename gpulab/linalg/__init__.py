"""Cholesky's factorisation: on tiles, in batches, and blocked as a graph of launches."""

from gpulab.linalg.batched import cholesky, cholesky_solve
from gpulab.linalg.blocked import cholesky_graph
from gpulab.linalg.tiles import tile_cholesky, tile_cholesky_solve

__all__ = ["cholesky", "cholesky_graph", "cholesky_solve", "tile_cholesky", "tile_cholesky_solve"]
