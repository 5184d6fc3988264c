"""A launch as the node of a CUDA graph: its function, its shape and its packed arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.backends.cpu import Buffer
from gpulab.backends.cpu.dtypes import dtype_of
from gpulab.backends.cuda import devices, images, loading
from gpulab.backends.cuda.native_call import NativeCall
from gpulab.runtime.call import Call
from gpulab.runtime.grids import padded
from gpulab.runtime.tile_call import TileCall


@dataclass(frozen=True)
class Node:
    """`owner` holds the code and the memory that the launch uses.

    An `early` one is made ready while the node before it still runs, and must wait by itself.
    """

    function: Any
    grid: Sequence[int]
    block: Sequence[int]
    arguments: images.Arguments
    shared_bytes: int = 0
    owner: Any = None
    early: bool = False

    def parameters(self) -> Any:
        given = devices.driver().CUDA_KERNEL_NODE_PARAMS()
        given.func, given.kernelParams = self.function, self.arguments.address
        given.gridDimX, given.gridDimY, given.gridDimZ = padded(tuple(self.grid))
        given.blockDimX, given.blockDimY, given.blockDimZ = padded(tuple(self.block))
        given.sharedMemBytes = self.shared_bytes
        return given


def nodes_of(call: Call, device: int) -> list[Node]:
    """One, or none for an empty grid. To be called under `gpu_runs.setting_up`."""
    if 0 in call.grid:
        return []
    if isinstance(call, NativeCall):
        function, arguments = call.loaded()
        return [Node(function, call.grid, call.block, arguments, call.shared_bytes, call)]
    assert isinstance(call, TileCall)
    build, tables = call.kernel.build(), []
    image = loading.loaded(build.binary(call.binding, devices.gpu(device).arch).cubin, device)
    numbers: list[int | float] = []
    # cuTile's calling convention. A list is a table in GPU memory, with a row for each array.
    for argument in call.binding.arguments:
        if isinstance(argument, Buffer):
            numbers += _words(argument)
        elif isinstance(argument, int | float):
            numbers.append(argument)
        else:
            tables.append(devices.cupy().asarray(list(map(_words, argument)), "i8"))
            numbers += [tables[-1].data.ptr, len(argument)]
    pairs = zip(numbers, call.program().body.parameters, strict=True)
    with np.errstate(over="ignore"):  # a float past float32's range becomes inf, as in a launch
        packed = images.Arguments([np.array(n, dtype_of(p.type.element)) for n, p in pairs])
    # The driver takes a tile kernel's threads from its code.
    function = image.function(build.symbol, device)
    return [Node(function, call.grid, (1,), packed, owner=(call, image, tables))]


def _words(array: Buffer) -> list[int]:
    return [array.address, *array.shape, *array.strides]
