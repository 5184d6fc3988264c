"""Repeats a launch under the sampler and the counters, each time with a cold L2 cache.

This is for the worker process. Once it is used, CUPTI adds a microsecond to each of a process's
launches. Detaching CUPTI would wipe PyTorch's trace, and can hang if another thread launches.
"""

import copy
import fcntl
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache as memoize
from typing import Any

from gpulab import cache
from gpulab.backends.cpu.backend import seconds
from gpulab.backends.cuda import clocks, contexts, counters
from gpulab.backends.cuda.functions import Node
from gpulab.backends.cuda.gpus import Gpu, gpu_for
from gpulab.backends.cuda.images import Image
from gpulab.backends.cuda.pc_sampling import WarpState, pc_sampler
from gpulab.errors import DeviceError
from gpulab.runtime import devices
from gpulab.runtime.backend import Job
from gpulab.runtime.call import Call

_ENOUGH, _IN_A_LAUNCH = 200_000, 20_000  # samples
_AT_LEAST = 2_000
_BUDGET_S, _LONGEST_S = 0.25, 1.5  # the second is for a kernel that hasn't yet given `_AT_LEAST`
_PERIODS = 5, 31  # CUPTI's limits, as powers of two
_SAMPLES_A_CYCLE = 0.6  # of all SMs together; at twice that, the hardware drops some
_COPIES = 3


@dataclass(frozen=True)
class Watched:
    """`counters` has those of `counters.METRICS` that could be read.

    `elsewhere` counts the samples that CUPTI didn't place in the cubin, which `samples` leaves out.
    """

    samples: Counter[WarpState]
    launches: int
    counters: dict[str, float]
    elsewhere: int = 0


def require_gpu(call: Call) -> Gpu:
    if (gpu := gpu_for(call.device)) is call.device:
        return gpu
    call.device.require_xp("gl.profile")
    if reason := devices.why_cpu():
        raise DeviceError(f"A profile needs an NVIDIA GPU, but {reason}.")
    where = f"`{call.arrays[0].name}` is" if call.arrays else "the launch is"
    raise DeviceError(f"A profile needs the GPU, but {where} on the host. Use gl.asarray.")


@contextmanager
def taking_turns() -> Iterator[None]:
    """The counters serve one profile at a time. Processes that share a cache wait for each other."""
    with ExitStack() as stack:
        with suppress(OSError):
            cache.folder().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((cache.folder() / "profiling").open("a"))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def watch(gpu: Gpu, call: Call, cubin: bytes, symbol: str, reset: Job) -> Watched:
    """Profiles `symbol`, the last kernel that the call launches. `reset` restores its inputs."""
    code: Any = call.prepare()
    *helpers, main = code.nodes(call)
    settle, stream = clocks.settler(gpu), gpu.xp.cuda.get_current_stream().ptr

    def set_up() -> None:
        reset()
        for node in helpers:
            node.launch(stream)
        settle(0)
        gpu.wait()

    def launch(node: Node = main) -> None:
        node.launch(stream)
        gpu.wait()

    set_up()
    period = _log2_period(min(math.prod(main.grid), gpu.sms), seconds(launch) * gpu.clock_hz)
    with pc_sampler(contexts.primary(gpu.index), cubin, period) as sampler:

        def sample(node: Node) -> None:
            set_up()
            with sampler.running():
                launch(node)

        # CUPTI may still take a copy's addresses for those of code that has been unloaded.
        for number in range(_COPIES):
            sampler.clear()
            sample(twin := _on_copy(main, _code_copy(cubin, number), symbol, gpu))
            if sampler.elsewhere <= sampler.samples.total() / 100:
                break
        launches, start = 1, time.perf_counter()
        while (taken := sampler.samples.total()) < _ENOUGH:
            if time.perf_counter() - start > (_LONGEST_S if taken < _AT_LEAST else _BUDGET_S):
                break
            sample(twin)
            launches += 1
    found: dict[str, float] = {}
    with suppress(DeviceError):  # some GPUs can be sampled, and offer no counters
        found = counters.read(gpu.index, set_up, launch)
    return Watched(sampler.samples, launches, found, sampler.elsewhere)


def _log2_period(sms: int, cycles: float) -> int:
    period = sms * max(cycles / _IN_A_LAUNCH, 1 / _SAMPLES_A_CYCLE)
    return min(max(math.ceil(math.log2(period)), _PERIODS[0]), _PERIODS[1])


@memoize
def _code_copy(cubin: bytes, number: int) -> Image:
    """Another copy of the code, since CUPTI can place samples only in code that it saw loaded.

    CUPTI doesn't notice an unload, so each copy is kept for good.
    """
    return Image(cubin)


def _on_copy(node: Node, image: Image, symbol: str, gpu: Gpu) -> Node:
    function = copy.copy(node.function)
    function.handle = image.function(symbol, gpu.index, function.shape[-1])
    return node._replace(function=function)
