"""The launches of `cholesky` and `cholesky_solve`, as calls."""

import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from gpulab.backends.cuda.gpus import Gpu
from gpulab.backends.cuda.native_call import MachineCode, NativeCall
from gpulab.errors import LaunchError
from gpulab.linalg import on_cuda
from gpulab.runtime.backend import Executable
from gpulab.runtime.call import Code, Effects
from gpulab.runtime.describing import describe
from gpulab.runtime.devices import common_device

_on_cpu = cache(lambda: import_module("gpulab.linalg.on_cpu"))  # it loads Numba
_layout = attrgetter("shape", "strides")


@lru_cache
def batch_stride(shape: tuple, strides: tuple, batch: tuple[int, ...]) -> int | None:
    """The stride between matrices once they are broadcast to `batch`, or None if it varies."""
    step, count = 0, 1
    for axis in reversed(range(len(batch))):
        if batch[axis] > 1:
            stride = strides[axis] if shape[axis] > 1 else 0
            step = stride if count == 1 else step
            if stride != step * count:
                return None
            count *= batch[axis]
    return step


@lru_cache
def _sized(dtype: np.dtype, *layouts: tuple) -> tuple:
    """What follows from the shapes and strides of a call's arrays."""
    *inputs, (result, _) = layouts
    *_, n = first = inputs[0][0]
    batch = result[: (axes := len(first) - 2)]
    count, sides = math.prod(batch), math.prod(result[axes + 1 :])
    steps = [(batch_stride(*each, batch), *each[1][axes:], 0)[:3] for each in inputs]
    if len(inputs) == 1:
        return batch, count, n, sides, steps, on_cuda.for_factors(count, n, dtype)
    return batch, count, n, sides, steps, on_cuda.for_solves(count, n, sides, dtype)


class BatchCall(NativeCall):
    """The last array is the result, and is contiguous. Each of the others has a `batch_stride`.

    `steps` has each input's strides between matrices, rows and columns. The arrays share a device.
    With `check`, a launch waits, and sets `failed` if it is made in this process.
    """

    shared_bytes = 0
    failed: bool | None = None

    def __init__(self, *values: Any, check: bool = False) -> None:
        arrays = self._arrays = list(map(describe, self.kernel.parameters, values))
        self.owners = self.values = tuple([a if a.owner is None else a.owner for a in arrays])
        self.device, self.check = arrays[0].device, check
        sized = _sized(arrays[0].dtype, *map(_layout, arrays))
        self.batch, self.count, self.n, self.sides, self.steps, self.choice = sized
        self.grid, self.block = self.choice.grid, (self.choice.threads,)

    def on(self, arrays: Mapping[str, Any]) -> Self:
        call = type(self)(*(arrays.get(name, value) for name, value in self.args.items()))
        common_device(call.arrays)
        call.keep()
        return call

    def replace(self, **changes: Any) -> Self:
        """Takes arrays that are laid out as those that they replace."""
        layouts = {a.name: (a.shape, a.strides, a.dtype) for a in self._arrays}
        for array in (describe(*pair) for pair in changes.items()):
            locked = array.read_only and array.name == self._arrays[-1].name
            if locked or layouts.get(array.name) != (array.shape, array.strides, array.dtype):
                raise LaunchError(
                    f"`{array.name}` can't replace an array of {self!r}: its shape, strides and "
                    "dtype must stay, and the result must be writable."
                )
        return self.on(changes)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return type(self), self.values

    def effects(self) -> Effects:
        return Effects(set(self._arrays[:-1]), {self._arrays[-1]})

    def code(self) -> Code:
        source = self.choice.source
        return Code(source.origin(), source, lambda: source, {})

    def machine_code(self, arch: str) -> MachineCode:
        return self.choice.source.machine_code(arch)

    def load(self, gpu: Gpu) -> Executable:
        return on_cuda.loaded(self)

    def load_on_host(self) -> Executable:
        return _on_cpu().Loops(self)


class Factoring(BatchCall):
    kernel = SimpleNamespace(__name__="cholesky", parameters=("a", "l"))


class Solving(BatchCall):
    kernel = SimpleNamespace(__name__="cholesky_solve", parameters=("l", "b", "x"))
