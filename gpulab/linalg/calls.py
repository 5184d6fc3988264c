"""The launches of `cholesky` and `cholesky_solve`, as calls."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from types import MappingProxyType, SimpleNamespace
from typing import Any, Self

from gpulab.backends.cuda.gpus import Gpu
from gpulab.backends.cuda.native_call import MachineCode, NativeCall
from gpulab.errors import LaunchError
from gpulab.linalg import on_cuda
from gpulab.linalg.on_cuda import Choice
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Executable
from gpulab.runtime.call import Code, Effects
from gpulab.runtime.describing import describe
from gpulab.runtime.devices import common_device

_on_cpu = cache(lambda: import_module("gpulab.linalg.on_cpu"))  # it loads Numba


def batch_stride(array: Array, batch: tuple[int, ...]) -> int | None:
    """From one matrix to the next, once its first axes are broadcast. None if that isn't one step."""
    step, count = 0, 1
    for axis in reversed(range(len(batch))):
        if batch[axis] > 1:
            stride = array.strides[axis] if array.shape[axis] > 1 else 0
            step = stride if count == 1 else step
            if stride != step * count:
                return None
            count *= batch[axis]
    return step


class BatchCall(NativeCall):
    """The last array is the result, and is contiguous. Each of the others has a `batch_stride`.

    With `check`, a launch waits, and sets `failed` if it is made in this process.
    """

    shared_bytes = 0
    failed: bool | None = None

    def __init__(self, *values: Any, check: bool = False) -> None:
        self._arrays = list(map(describe, self.kernel.parameters, values))
        self.owners = [array if array.owner is None else array.owner for array in self._arrays]
        self.device, self.check = common_device(self._arrays), check
        first, result = self._arrays[0], self._arrays[-1]
        self.batch, self.n = result.shape[: len(first.shape) - 2], first.shape[-1]
        self.count = math.prod(self.batch)
        self.sides = math.prod(result.shape[len(self.batch) + 1 :])
        self.choice = self.choose()
        self.grid, self.block = self.choice.grid, (self.choice.threads,)

    @abstractmethod
    def choose(self) -> Choice: ...

    def matrices(self) -> tuple[int, ...]:
        """For each input, its address, and its strides between matrices, rows and columns."""
        axes = len(self.batch)
        words: tuple = ()
        for array in self._arrays[:-1]:
            words += (array.address, batch_stride(array, self.batch), *array.strides[axes:], 0)[:4]
        return words

    @property
    def args(self) -> Mapping[str, Any]:
        return MappingProxyType(dict(zip(self.kernel.parameters, self.owners, strict=True)))

    @property
    def arrays(self) -> list[Array]:
        return self._arrays

    def on(self, arrays: Mapping[str, Any]) -> Self:
        return type(self)(*(arrays.get(name, value) for name, value in self.args.items()))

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
        return type(self), tuple(self.owners)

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

    def choose(self) -> Choice:
        return on_cuda.for_factors(self.count, self.n, self._arrays[0].dtype)


class Solving(BatchCall):
    kernel = SimpleNamespace(__name__="cholesky_solve", parameters=("l", "b", "x"))

    def choose(self) -> Choice:
        return on_cuda.for_solves(self.count, self.n, self.sides, self._arrays[0].dtype)
