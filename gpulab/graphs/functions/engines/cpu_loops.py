"""The cpu engine's compiled loops. They know ops only by address, so they are compiled once.

A batch is a row of `batches`: the address of its op's loop, its first task, and a count of tasks.
`values` has a row for each slot, and a column for each element that is computed at once.
Each thread has its own `control`. `history` holds the outputs of the last of `steps` steps.
"""

import ctypes
from typing import Any

import numba
import numpy as np

from gpulab import cpython
from gpulab.callbacks import numba_cache, numba_internals
from gpulab.graphs.functions.engines import words

# Entries of `control`. A thread's row fills two cache lines.
STOP, CALLS, FAILED_TASK, FAILED_LANE, FAILED_STEP, FIRST_ELEMENT, THREAD, BUSY_NS = range(8)
CONTROL_WORDS = 16
# Entries of the `state` that threads share, each on a cache line of its own: the two ends of the
# queue of ready batches, the number of batches that this step has left, and the step.
HEAD, TAIL, LEFT, STEP = range(0, 32, 8)
STATE_WORDS = 32

CLOCK_ADDRESS = cpython.clock_address()  # it either returns the time or stores it
_libc = ctypes.CDLL(None)
SERVICES = np.array(
    [
        CLOCK_ADDRESS,
        *(ctypes.cast(f, ctypes.c_void_p).value for f in (_libc.sched_yield, _libc.usleep)),
    ]
)
_CLOCK, _YIELD, _SLEEP = range(3)
_YIELDS = 200  # a thread with nothing to do sleeps after this many looks, longer and longer
_MAX_SLEEP_US = 500
_BATCH_BITS = 23  # the low bits of a queue's entry hold a batch, and the rest its own number


def compiled(function: Any, **options: Any) -> Any:
    return numba_cache.njit(**options)(function)


# With Numba's runtime, counting references to the arrays would cost more than a task does.
_loop = numba_cache.njit(nogil=True, error_model="numpy", **numba_internals.UNCOUNTED)
_helper = numba.njit(
    forceinline=True,
    error_model="numpy",
    **numba_internals.UNCOUNTED,
    **numba_internals.NOT_FOR_PYTHON,
)


@_helper
def _is_stopped(control):  # type: ignore[no-untyped-def]
    return words.acquire(np.int64(control.ctypes.data), STOP, ()) != 0


@_helper
def _batch(loop, first, count, values, reads, writes, control):  # type: ignore[no-untyped-def]
    """Whether the run may go on."""
    if control[STOP]:
        return False
    control[CALLS] += 1
    memory, lanes, stride = np.int64(values.ctypes.data), values.shape[1], reads.shape[1]
    table = np.int64(reads.ctypes.data) + 4 * stride * first
    failed = words.call(loop, (memory, table, stride, np.int64(writes[first]), count, lanes))
    if control[STOP] and failed < 0:  # the task may have caught the watchdog's error
        failed = 0
    if failed >= 0:
        control[FAILED_TASK], control[FAILED_LANE] = first + failed // lanes, failed % lanes
    return failed < 0


@_helper
def _stamp(clock, row, at):  # type: ignore[no-untyped-def]
    row[at] = 0
    now = words.call(clock, (np.int64(row.ctypes.data) + 8 * at,))
    row[at] = row[at] or now
    return row[at]


@_helper
def _stamped_batch(loop, first, count, values, reads, writes, control, clock, stamps):  # type: ignore[no-untyped-def]
    for task in range(first, first + count):
        if control[STOP]:
            return False
        stamps[2, task] = control[THREAD]
        _stamp(clock, stamps[0], task)
        if not _batch(loop, task, np.int64(1), values, reads, writes, control):
            return False
        _stamp(clock, stamps[1], task)
    return True


# Keeps the step's outputs, and gives each input its next value. An input may feed another, so all
# go through `carried`.
@_helper
def _end_step(step, values, first_result, outputs, sources, carried, streams, history, steps):  # type: ignore[no-untyped-def]
    row = step - steps + len(history)
    if row >= 0:
        for n in range(len(outputs)):
            history[row, n] = values[outputs[n], 0]
    if step + 1 < steps:
        for n in range(len(sources)):
            source = sources[n]
            carried[n] = streams[~source, step + 1] if source < 0 else values[source, 0]
        for n in range(len(sources)):
            values[first_result - len(sources) + n, 0] = carried[n]


@_loop
def iterate(  # type: ignore[no-untyped-def]
    control, batches, reads, writes, values, outputs, sources, carried, streams, history, steps, begin
):  # fmt: skip
    for step in range(begin, steps):
        if _is_stopped(control):
            return
        for row in range(len(batches)):
            loop, first, count = batches[row, 0], batches[row, 1], batches[row, 2]
            if not _batch(loop, first, count, values, reads, writes, control):
                control[FAILED_STEP] = step
                return
        _end_step(step, values, writes[0], outputs, sources, carried, streams, history, steps)


@_loop
def trace(control, batches, reads, writes, values, clock, stamps):  # type: ignore[no-untyped-def]
    for row in range(len(batches)):
        loop, first, count = batches[row, 0], batches[row, 1], batches[row, 2]
        if not _stamped_batch(loop, first, count, values, reads, writes, control, clock, stamps):
            return


@_helper
def _push(row, state, queue):  # type: ignore[no-untyped-def]
    """An entry holds its own number, so that one from an earlier turn of the ring is not taken."""
    at = words.add(state, TAIL, (1,))
    entry = (at + 1) << _BATCH_BITS | row
    words.exchange(np.int64(queue.ctypes.data), at % len(queue), (entry,))


@_helper
def _pop(state, queue):  # type: ignore[no-untyped-def]
    """A batch that is ready, or -1."""
    while True:
        at = words.acquire(state, HEAD, ())
        entry = words.acquire(np.int64(queue.ctypes.data), at % len(queue), ())
        row = entry & (1 << _BATCH_BITS) - 1
        if entry - row != (at + 1) << _BATCH_BITS:
            return -1
        if words.exchange_if(state, HEAD, (at, at + 1)) == at:
            return row


@_helper
def _begin_step(needs, pending, state, queue):  # type: ignore[no-untyped-def]
    for row in range(len(needs)):
        pending[row] = needs[row]
    words.exchange(state, LEFT, (len(needs),))
    for row in range(len(needs)):
        if needs[row] == 0:
            _push(row, state, queue)


@_loop
def share(  # type: ignore[no-untyped-def]
    control, batches, reads, writes, values, outputs, sources, carried, streams, history, steps,
    end, needs, starts, followers, pending, queue, shared, services, stamps,
):  # fmt: skip
    """Any number of threads run this at once, from the step in `shared` until `end`.

    Batch `b` waits for `needs[b]` others, and `followers[starts[b] : starts[b + 1]]` wait for it.
    A thread goes on with one batch that it has made ready, and queues the rest. The one that ends
    a step begins the next. No thread waits for another that has yet to start.
    """
    state, clock, row, idle = np.int64(shared.ctypes.data), services[_CLOCK], -1, 0
    if control[THREAD] == 0:
        _begin_step(needs, pending, state, queue)
    while not _is_stopped(control):
        if row < 0:
            row = _pop(state, queue)
        if row < 0:
            if words.acquire(state, STEP, ()) >= end:
                return
            idle += 1
            pause = idle - _YIELDS if idle < _YIELDS + _MAX_SLEEP_US else _MAX_SLEEP_US
            words.call(services[_SLEEP if pause > 0 else _YIELD], (pause,))
            continue
        loop, first, count, idle = batches[row, 0], batches[row, 1], batches[row, 2], 0
        began = _stamp(clock, control, BUSY_NS + 1)
        if stamps.shape[1]:
            whole = _stamped_batch(
                loop, first, count, values, reads, writes, control, clock, stamps
            )
        else:
            whole = _batch(loop, first, count, values, reads, writes, control)
        if not whole:
            control[FAILED_STEP] = words.acquire(state, STEP, ())
            return
        control[BUSY_NS] += _stamp(clock, control, BUSY_NS + 1) - began
        done, row = row, -1
        for at in range(starts[done], starts[done + 1]):
            if words.add(np.int64(pending.ctypes.data), followers[at], (-1,)) == 1:
                if row < 0:
                    row = followers[at]
                else:
                    _push(followers[at], state, queue)
        if words.add(state, LEFT, (-1,)) == 1:
            step = words.acquire(state, STEP, ())
            _end_step(step, values, writes[0], outputs, sources, carried, streams, history, steps)
            if words.add(state, STEP, (1,)) + 1 < end:
                _begin_step(needs, pending, state, queue)


@_loop
def sweep(  # type: ignore[no-untyped-def]
    control, batches, reads, writes, values, outputs, moves, carried, columns, results, steps,
    shared, portion,
):  # fmt: skip
    """Any number of threads run this at once, and each takes `portion` elements at a time.

    A row of `columns` is a slot, the address of its words, the words from one step to the next or
    0, and 1 if each element has its own. A row of `moves` is an input's slot, and that of its feed.
    `results` is by output, then by kept step, then by element.
    """
    lanes, size, first_kept = values.shape[1], results.shape[2], steps - results.shape[1]
    at = end = 0
    while True:
        if at >= end:
            at = words.add(np.int64(shared.ctypes.data), HEAD, (portion,))
            end = at + portion
        if at >= size:
            return
        # The last lanes go back over some elements, to stay full.
        begin, at = at if at + lanes <= size else size - lanes, at + lanes
        for step in range(steps):
            if _is_stopped(control):
                return
            for n in range(len(columns)):
                slot, stride, own = columns[n, 0], columns[n, 2], columns[n, 3]
                address = columns[n, 1] + 8 * (step * stride + begin * own)
                if step == 0 or stride:
                    for lane in range(lanes):
                        values[slot, lane] = words.load(address, lane * own, ())
            for row in range(len(batches)):
                loop, first, count = batches[row, 0], batches[row, 1], batches[row, 2]
                if not _batch(loop, first, count, values, reads, writes, control):
                    control[FAILED_STEP], control[FIRST_ELEMENT] = step, begin
                    return
            if step >= first_kept:
                for n in range(len(outputs)):
                    target, source = results[n, step - first_kept, begin:], values[outputs[n]]
                    for lane in range(lanes):
                        target[lane] = source[lane]
            for n in range(len(moves)):
                target, source = carried[n], values[moves[n, 1]]
                for lane in range(lanes):
                    target[lane] = source[lane]
            for n in range(len(moves)):
                target, source = values[moves[n, 0]], carried[n]
                for lane in range(lanes):
                    target[lane] = source[lane]
