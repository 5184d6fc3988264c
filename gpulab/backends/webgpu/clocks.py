"""Takes samples of a job's time, in microseconds, by the adapter's timestamps."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cpu.backend import sample_counts, seconds
from gpulab.backends.webgpu import yardsticks
from gpulab.backends.webgpu.connection import TIMESTAMPS, Connection
from gpulab.backends.webgpu.warming import Warmer
from gpulab.backends.webgpu.wgpu_internals import timestamp_period_ns
from gpulab.runtime.backend import Job, nothing

_RESOLUTION_US = 0.5
_WARMING_GROUPS = 1024  # 9 GFLOP, in enough workgroups for the largest GPU
_QUERIES = 512  # in one set
# Not the connection's own lock, since a job may make its launches from other threads.
_timing = forking.Lock()


def sample(
    connection: Connection, job: Job, reset: Job, budget_s: float, cache_bytes: int
) -> list[float]:
    """The GPU's clock is raised first. Before each sample, `cache_bytes` of other memory are read,
    which empties its cache.

    With none, the adapter is a CPU, and it is timed as the CPU backend is: warm, and with no discount.
    """
    settle = yardsticks.reading(connection, cache_bytes) if cache_bytes else nothing

    def timed() -> float:
        reset()
        settle()
        return _alone(connection, job)

    with _timing:
        timed()  # a driver may compile at the first dispatch, so even a slow job is run twice
        if not cache_bytes:
            return [max(each, _RESOLUTION_US) for each in _samples(timed, budget_s)]
        warmer = _warmer(connection)
        for _ in range(2):  # the clock may have dropped during the samples
            warmer.warm_up()
            samples = _samples(timed, budget_s)
            if len(samples) == 1 or warmer.is_warm():
                break
        # The timestamps and the start of a shader take time, which an empty shader shows.
        empty = yardsticks.idling(connection)
        overhead = statistics.median(_alone(connection, empty) for _ in range(5))
    return [max(each - overhead, _RESOLUTION_US) for each in samples]


def _samples(timed: Callable[[], float], budget_s: float) -> list[float]:
    """A job that takes far more than the budget has only one."""
    start, first = time.perf_counter(), timed()
    if (whole := time.perf_counter() - start) > max(5 * budget_s, 1):
        return [first]
    warm_up, count = sample_counts(budget_s, whole)
    return [timed() for _ in range(warm_up + count)][warm_up:]


@cache
def _warmer(connection: Connection) -> Warmer:
    return Warmer(yardsticks.multiplying(connection, _WARMING_GROUPS), partial(_alone, connection))


def _alone(connection: Connection, job: Job) -> float:
    connection.wait()  # or the job could start beside earlier work
    clock = _by_timestamps if TIMESTAMPS in connection.device.features else _by_the_host
    return clock(connection, job)


def _by_the_host(connection: Connection, job: Job) -> float:
    return (seconds(job) + seconds(connection.wait)) * 1e6


def _by_timestamps(connection: Connection, job: Job) -> float:
    """The sum over the job's submissions. The adapter's wait for the host between them is left out."""
    device, sets = connection.device, []
    submissions: list[int] = []  # the number of the submission that each pass is in

    def stamps() -> Iterator[dict[str, Any]]:
        while True:
            sets.append(device.create_query_set(type="timestamp", count=_QUERIES))
            for index in range(0, _QUERIES, 2):
                submissions.append(connection.submissions)
                yield {
                    "query_set": sets[-1],
                    "beginning_of_pass_write_index": index,
                    "end_of_pass_write_index": index + 1,
                }

    with connection:
        outer, connection.stamps = connection.stamps, stamps()
    try:
        job()
    finally:
        with connection:
            connection.stamps = outer
    if not submissions:
        return 0.0
    ticks = np.empty(2 * len(submissions), np.int64)
    resolved = connection.buffer(ticks.nbytes, "QUERY_RESOLVE|COPY_SRC")
    connection.wait()
    with connection.commands() as encoder:
        for first, queries in zip(range(0, len(ticks), _QUERIES), sets, strict=True):
            count = min(len(ticks) - first, _QUERIES)
            encoder.resolve_query_set(queries, 0, count, resolved, 8 * first)
    connection.read(resolved, 0, ticks.view(np.uint8))
    starts = 2 * np.unique(submissions, return_index=True)[1]
    # A driver may leave the timestamps of a pass with no work at zero.
    written = (each[each != 0] for each in np.split(ticks, starts[1:]))
    total = sum(int(np.ptp(each)) for each in written if each.size)
    return total * timestamp_period_ns(device.queue) / 1e3
