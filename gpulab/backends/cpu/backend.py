"""The host as a device."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpulab.backends.cpu.buffers import host_bytes, zeros_for
from gpulab.backends.cpu.plain import run
from gpulab.backends.cpu.rounding import round_to
from gpulab.frontend.grids import padded
from gpulab.runtime import devices, masks
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Backend, Device, Executable, Job
from gpulab.runtime.call import Call
from gpulab.runtime.describing import describe, library_of
from gpulab.runtime.tensors import is_tensor
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import NARROW, to_numpy
from gpulab.tileir import Program

_MIN_SAMPLES, _MAX_SAMPLES = 3, 100


class Cpu(Backend):
    name = "cpu"

    def device(self, index: int | None = None) -> Device:
        return HOST


BACKEND = Cpu()


class Interpreted(Executable):
    def __init__(self, program: Program) -> None:
        self.program = program

    def launch(self, call: TileCall, stream: Any, options: Any) -> None:
        run(self.program, padded(call.grid), call.binding.arguments)


class Host(Device):
    backend, index, name, place, arch, queues = BACKEND, 0, "cpu", "the host", None, False

    def compile(self, call: TileCall) -> Executable:
        return Interpreted(call.program())

    def queue(self, call: Call) -> None:
        call.start()

    def sample(self, job: Job, reset: Job, budget_s: float) -> list[float]:
        reset()
        first = seconds(job)
        if first > 5 * budget_s:  # too slow to repeat, and warming up would be a small part of it
            return [first * 1e6]
        samples: list[float] = []
        end = time.perf_counter() + budget_s
        while len(samples) < (_MAX_SAMPLES if time.perf_counter() < end else _MIN_SAMPLES):
            reset()
            samples.append(seconds(job) * 1e6)
        return samples

    def caveat(self, arch: str) -> str:
        reason = devices.why_cpu()
        cause = f"No GPU: {reason}" if reason else "The arrays are on the host"
        return f"{cause}. Times are CPU times; the rest is the compiler's, for {arch}."

    @property
    def xp(self) -> Any:
        return np

    def bytes_at(self, address: int, count: int, owner: Any) -> np.ndarray:
        return host_bytes(address, count, owner)

    def view(self, memory: np.ndarray, array: Array, dtype: Any) -> np.ndarray:
        if not memory.size:
            return np.empty(array.shape, dtype)
        strides = tuple(stride * array.dtype.itemsize for stride in array.strides)
        return np.ndarray(array.shape, dtype, memory, 0, strides)

    def room_for(self, arrays: Sequence[Array], count: int) -> np.ndarray:
        return zeros_for(arrays, count, "u1")

    def empty(self, like: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        if not is_tensor(like):
            return np.empty(shape, dtype)
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device="cpu")

    def asarray(self, x: Any, dtype: np.dtype | None = None) -> np.ndarray:
        array = to_numpy(x)
        return array if dtype is None or dtype == array.dtype else cast(array, dtype)

    def to_numpy(self, x: Any) -> np.ndarray:
        if library_of(x) == "jax":
            return np.asarray(x)
        if is_tensor(x):
            x = masks.resolved(x.detach().cpu())
            if x.is_complex():
                return x.numpy()
        array = describe("x", x)
        view = array.bits().view(array.dtype)
        view.flags.writeable = not array.read_only
        return view

    def filled(
        self, work: Callable[..., Any], inputs: Sequence[Any], shape: Any, dtype: Any
    ) -> Any:
        out = np.zeros(shape, dtype)
        if out.size:
            work(*inputs, out)
        return out


HOST = Host()


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def sample_counts(budget_s: float, each_s: float) -> tuple[int, int]:
    """How many runs on a GPU are for warming up, and how many after them are samples."""
    count = min(max(int(budget_s / each_s), _MIN_SAMPLES), _MAX_SAMPLES)
    return count // 4, count


def cast(host: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.name not in NARROW:
        return host.astype(dtype)
    with np.errstate(all="ignore"):
        wide = host if host.dtype == np.float32 else host.astype(np.float64)
        return np.asarray(round_to(wide, NARROW[dtype.name]))
