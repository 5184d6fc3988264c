"""The cpu engine's compiled loops. They know ops only by address, so they are compiled once.

A batch is a row of `batches`: the address of its op's loop, its first task, and a count of tasks.
`values` has a row for each slot, and a column for each element that is computed at once.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpulab import cpython
from gpulab.callbacks import numba_cache, numba_internals

# Entries of `control`.
STOP, CALLS, FAILED_TASK, FAILED_LANE = range(4)

CLOCK_ADDRESS = cpython.clock_address()  # it either returns the time or stores it


def compiled(function: Any, **options: Any) -> Any:
    return numba_cache.njit(**options)(function)


# With Numba's runtime, counting references to the arrays would cost more than a task does.
_loop = numba_cache.njit(nogil=True, error_model="numpy", **numba_internals.UNCOUNTED)


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls a C function that takes 64-bit words, addresses included, and returns one."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        word = ir.IntType(64)
        words = [builder.extract_value(given[1], n) for n in range(len(arguments))]
        pointer = ir.FunctionType(word, [word] * len(words)).as_pointer()
        return builder.call(builder.inttoptr(given[0], pointer), words)

    return types.int64(address, arguments), generate


@numba.njit(inline="always")
def _batch(loop, first, count, values, reads, writes, control):  # type: ignore[no-untyped-def]
    """Whether the run may go on."""
    if control[STOP]:
        return False
    control[CALLS] += 1
    memory, lanes, stride = np.int64(values.ctypes.data), values.shape[1], reads.shape[1]
    table = np.int64(reads.ctypes.data) + 4 * stride * first
    failed = _call(loop, (memory, memory, table, stride, np.int64(writes[first]), count, lanes))
    if control[STOP]:  # the task may have caught the watchdog's error, and returned anything
        failed = max(failed, 0)
    if failed >= 0:
        control[FAILED_TASK], control[FAILED_LANE] = first + failed // lanes, failed % lanes
    return failed < 0


@_loop
def iterate(batches, reads, writes, values, control, outputs, feeds, carried, history):  # type: ignore[no-untyped-def]
    first_input = writes[0] - len(feeds)
    for step in range(len(history)):
        for row in range(len(batches)):
            loop, first, count = batches[row, 0], batches[row, 1], batches[row, 2]
            if not _batch(loop, first, count, values, reads, writes, control):
                return
        for n in range(len(outputs)):
            history[step, n] = values[outputs[n], 0]
        for n in range(len(feeds)):
            carried[n] = values[feeds[n], 0]
        for n in range(len(feeds)):
            values[first_input + n, 0] = carried[n]


@_loop
def trace(batches, reads, writes, values, control, clock, stamps):  # type: ignore[no-untyped-def]
    for row in range(len(batches)):
        for task in range(batches[row, 1], batches[row, 1] + batches[row, 2]):
            if control[STOP]:
                return
            start, end = stamps[0, task:], stamps[1, task:]
            now = _call(clock, (np.int64(start.ctypes.data),))
            start[0] = start[0] or now
            if not _batch(batches[row, 0], task, 1, values, reads, writes, control):
                return
            now = _call(clock, (np.int64(end.ctypes.data),))
            end[0] = end[0] or now


@_loop
def sweep(batches, reads, writes, values, control, outputs, varying, columns, results):  # type: ignore[no-untyped-def]
    """`columns` has a row of elements for each slot in `varying`, and `results` for each output."""
    lanes, size = values.shape[1], results.shape[1]
    for at in range(0, size, lanes):
        at = min(at, size - lanes)  # the last lanes go back over some elements, to stay full
        for n in range(len(varying)):
            for lane in range(lanes):
                values[varying[n], lane] = columns[n, at + lane]
        for row in range(len(batches)):
            loop, first, count = batches[row, 0], batches[row, 1], batches[row, 2]
            if not _batch(loop, first, count, values, reads, writes, control):
                return
        for n in range(len(outputs)):
            for lane in range(lanes):
                results[n, at + lane] = values[outputs[n], lane]
