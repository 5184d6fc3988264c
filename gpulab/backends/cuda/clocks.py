"""Takes samples of a job's time, in microseconds, on a GPU."""

import statistics
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from gpulab.backends.cpu.backend import sample_counts, seconds
from gpulab.backends.cuda import driver, linking, results
from gpulab.backends.cuda.images import Image
from gpulab.errors import DeviceError
from gpulab.runtime.backend import Job

if TYPE_CHECKING:
    from gpulab.backends.cuda.gpus import Gpu

_MAX_WAIT_S = 0.01
_EVENT_RESOLUTION_US = 0.5


def sample(gpu: "Gpu", job: Job, reset: Job, budget_s: float) -> list[float]:
    gpu.refuse_capture("Timing")
    try:
        with gpu.current(), _stream(gpu.index):
            return _sample(gpu, job, reset, budget_s)
    except RuntimeError as error:
        raise driver.lost_context() or error from None


def _stream(device: int) -> Any:
    """CuPy's current stream, unless only PyTorch has left the default one."""
    cuda, torch = driver.cupy().cuda, sys.modules.get("torch")
    current = cuda.get_current_stream(device)
    if not current.ptr and torch and torch.cuda.is_initialized():
        theirs = torch.cuda.current_stream(device).cuda_stream
        return results.cupy_stream(theirs) if theirs else current
    return current


@cache
def _image(arch: str) -> Image:
    return linking.build(linking.packaged(__package__, "settle.cu"), arch=arch, file="settle.cu")


def settler(gpu: "Gpu") -> Callable[[float], None]:
    """A function of `wait_s` that empties the L2 cache, and keeps the GPU busy for that long.

    It works on CuPy's current stream. settle.cu says why a sample needs both.
    """
    cupy, run = driver.cupy(), _image(gpu.arch).run
    try:
        zeros = cupy.zeros((3 * gpu.l2_bytes // 16, 4), "u4")
    except MemoryError:
        raise DeviceError(
            f"The GPU is too full for timing, which takes {3 * gpu.l2_bytes >> 20} MiB to empty "
            "the L2 cache."
        ) from None
    return lambda wait_s: run("settle", (4 * gpu.sms,), 512, zeros, len(zeros), int(wait_s * 1e9))


def _sample(gpu: "Gpu", job: Job, reset: Job, budget_s: float) -> list[float]:
    cupy, run, settle = driver.cupy(), _image(gpu.arch).run, settler(gpu)

    def timed(work: Job, count: int, wait_s: float) -> list[float]:
        events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(count)]
        for start, end in events:
            if work is job:
                reset()
            settle(wait_s)
            start.record()
            work()
            end.record()
        gpu.wait()
        return [cupy.cuda.get_elapsed_time(start, end) * 1e3 for start, end in events]

    def once() -> tuple[float, float]:
        reset()
        gpu.wait()
        host = seconds(job)
        return host, host + seconds(gpu.wait)

    once()
    host, whole = once()
    wait = min(2 * host + 60e-6, _MAX_WAIT_S)
    warm_up, count = sample_counts(budget_s, whole + wait)
    samples = timed(job, warm_up + count, wait)[warm_up:]
    # The events and the start of a kernel take time of their own, which an empty kernel shows.
    overhead = statistics.median(timed(partial(run, "empty", (1,), 1), 7, 100e-6))
    return [max(sample - overhead, _EVENT_RESOLUTION_US) for sample in samples]
