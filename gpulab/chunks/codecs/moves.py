"""Launches the kernels of chunks.cu, on CuPy's current stream."""

import math
from functools import cache
from typing import Any

import numpy as np

from gpulab.backends.cuda import images, linking
from gpulab.chunks.codecs.chains import MAX_AXES, Chain
from gpulab.runtime.backend import Device

_THREADS, _PER_BLOCK = 256, 2048  # as in chunks.cu
_COPY_BYTES = 2**15  # for each block


@cache
def image(itemsize: int, arch: str) -> images.Image:
    source = linking.packaged(__package__, "chunks.cu")
    return linking.build(source, arch=arch, file="chunks.cu", options=[f"-DITEM={itemsize}"])


@cache
def load(itemsize: int, gpu: Device) -> None:
    """Loads the kernels before nvCOMP starts, since a load waits for all the kernels that run."""
    image(itemsize, gpu.arch).function("place", gpu.index)


def window(chain: Chain, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.void:
    """The kernels' `Window`, on a region with these strides in bytes."""
    dtype, order = chain.dtype, list(chain.order)
    axes = np.zeros((3, MAX_AXES), np.int64)
    axes[:, : len(order)] = np.array([chain.shape, shape, strides])[:, order]
    axes[2] //= dtype.itemsize
    swap = 0 if dtype.isnative else dtype.itemsize // (1 + (dtype.kind == "c")) - 1
    head = np.array([len(order), math.prod(chain.shape), swap], np.int64)
    fill = np.array(0 if chain.fill is None else chain.fill, chain.native)
    return np.void(head.tobytes() + axes.tobytes() + fill.tobytes().ljust(16, b"\0"))


def chunk_rows(
    chain: Chain, corners: np.ndarray, addresses: np.ndarray, shuffles: Any = 0
) -> np.ndarray:
    """The kernels' `Chunk`s."""
    rows = np.zeros((len(corners), 4 + MAX_AXES), np.int64)
    rows[:, 0], rows[:, 1:4] = addresses, shuffles
    rows[:, 4 : 4 + len(chain.order)] = corners[:, chain.order]
    return rows


def run(name: str, chain: Chain, rows: np.ndarray, region: Any, gpu: Device, *more: Any) -> None:
    """Launches `place`, which copies chunks into the region, or `cut`, which does the reverse."""
    blocks = len(rows) * -(-math.prod(chain.shape) // _PER_BLOCK)
    given = window(chain, region.shape, region.strides), gpu.xp.asarray(rows), region, *more
    image(chain.dtype.itemsize, gpu.arch).run(name, (blocks,), _THREADS, *given)


def copy(sources: np.ndarray, sizes: np.ndarray, targets: np.ndarray, gpu: Device) -> None:
    """Between addresses on the GPU."""
    if len(sizes):
        grid = len(sizes), min(int(sizes.max()) // _COPY_BYTES + 1, 2**10)
        pieces = gpu.xp.asarray(np.array([sources, sizes, targets], np.int64))
        image(1, gpu.arch).run("copy", grid, _THREADS, pieces)
