"""Takes samples of a job's time, in microseconds, on the host or on a GPU."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

from gpulab.backends.cuda import contexts, devices, results, streams
from gpulab.errors import DeviceError

Job = Callable[[], Any]

_MAX_SAMPLES = 100
_MAX_WAIT_S = 0.01
_EVENT_RESOLUTION_US = 0.5


def _nothing() -> None:
    pass


def _seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def sample(device: int | None, job: Job, reset: Job | None, budget_s: float) -> list[float]:
    """`reset` runs before each run of `job`, untimed. The budget is kept roughly."""
    if device is None:
        return _on_host(job, reset or _nothing, budget_s)
    streams.refuse_capture("Timing", device)
    try:
        with contexts.current(device), _stream(device):
            return _on_gpu(devices.gpu(device), job, reset or _nothing, budget_s)
    except RuntimeError as error:
        raise devices.lost_context() or error from None


def _on_host(job: Job, reset: Job, budget_s: float) -> list[float]:
    reset()
    first = _seconds(job)
    if first > 5 * budget_s:  # too slow to repeat, and warming up would be a small part of it
        return [first * 1e6]
    samples: list[float] = []
    end = time.perf_counter() + budget_s
    while len(samples) < 3 or (len(samples) < _MAX_SAMPLES and time.perf_counter() < end):
        reset()
        samples.append(_seconds(job) * 1e6)
    return samples


def _stream(device: int) -> Any:
    """CuPy's current stream, unless only PyTorch has left the default one."""
    cuda, torch = devices.cupy().cuda, sys.modules.get("torch")
    current = cuda.get_current_stream(device)
    if not current.ptr and torch and torch.cuda.is_initialized():
        theirs = torch.cuda.current_stream(device).cuda_stream
        return results.cupy_stream(theirs) if theirs else current
    return current


@cache
def _kernel(name: str) -> Any:
    return devices.cupy().RawKernel((files(__package__) / "settle.cu").read_text(), name)


def _on_gpu(gpu: devices.Gpu, job: Job, reset: Job, budget_s: float) -> list[float]:
    cupy = devices.cupy()
    try:
        zeros = cupy.zeros((3 * gpu.l2_bytes // 16, 4), "u4")
    except MemoryError:
        raise DeviceError(
            f"The GPU is too full for timing, which takes {3 * gpu.l2_bytes >> 20} MiB to empty "
            "the L2 cache."
        ) from None

    def timed(work: Job, count: int, wait_s: float) -> list[float]:
        events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(count)]
        arguments = (zeros, len(zeros), int(wait_s * 1e9))
        for start, end in events:
            if work is job:
                reset()
            _kernel("settle")((4 * gpu.sms,), (512,), arguments)
            start.record()
            work()
            end.record()
        devices.synchronize(gpu.index)
        return [cupy.cuda.get_elapsed_time(start, end) * 1e3 for start, end in events]

    def once() -> tuple[float, float]:
        reset()
        devices.synchronize(gpu.index)
        host = _seconds(job)
        return host, host + _seconds(lambda: devices.synchronize(gpu.index))

    once()
    host, whole = once()
    wait = min(2 * host + 60e-6, _MAX_WAIT_S)
    count = min(max(int(budget_s / (whole + wait)), 3), _MAX_SAMPLES)
    warm_up = count // 4
    samples = timed(job, warm_up + count, wait)[warm_up:]
    # The events and the start of a kernel take time of their own, which an empty kernel shows.
    overhead = statistics.median(timed(partial(_kernel("empty"), (1,), (1,), ()), 7, 100e-6))
    return [max(sample - overhead, _EVENT_RESOLUTION_US) for sample in samples]
