"""A run of the cpu engine: its threads, their watchdog, and why it failed."""

import ctypes
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding

from gpulab.errors import Error
from gpulab.graphs import runs
from gpulab.graphs.functions import guards
from gpulab.graphs.functions.engines.cpu_loops import (
    BUSY_NS,
    CALLS,
    CONTROL_WORDS,
    FAILED_LANE,
    FAILED_TASK,
    STOP,
    THREAD,
)
from gpulab.graphs.functions.program import INTERRUPTED, RAISED, STALLED, TaskProgram
from gpulab.graphs.trace import Trace, from_clock

_NEW_CONTROL = np.zeros(CONTROL_WORDS, "i8")
_NEW_CONTROL[FAILED_TASK] = -1

_this_thread = threading.local()


@ctypes.CFUNCTYPE(ctypes.c_int)
def _stopped() -> bool:
    seat = getattr(_this_thread, "seat", None)
    return seat is not None and seat.overdue()


binding.add_symbol(guards.WATCHDOG, ctypes.cast(_stopped, ctypes.c_void_p).value)


class LaneValues:
    """The values of `lanes` copies of the graph: a row for each slot, and a column for each copy."""

    def __init__(self, program: TaskProgram, lanes: int) -> None:
        self._inputs, memory = slice(program.first_input, program.first_result), program.memory
        self._lists = np.zeros((lanes, memory.list_words), "i8")
        self.values = np.zeros((program.slot_count, lanes), "i8")
        constants = program.constants_at(memory.pool.ctypes.data, self._lists.ctypes.data)
        self.values[: program.first_input] = constants[:, None]
        self.values[memory.list_slot] += 8 * memory.list_words * np.arange(lanes)

    def given(self, inputs: np.ndarray) -> "LaneValues":
        self.values[self._inputs] = inputs[:, None]
        return self


class ThreadSeat:
    """One thread's part in a run."""

    stack: guards.CpuStack | None = None
    _watched = -1, 0.0  # the batch that the watchdog last saw, and since when

    def __init__(self, room: LaneValues, timeout_s: float) -> None:
        self.room, self.control, self._timeout_s = room, _NEW_CONTROL.copy(), timeout_s

    def overdue(self) -> bool:
        now = time.monotonic()
        if self._watched[0] != self.control[CALLS]:
            self._watched = int(self.control[CALLS]), now
        elif now - self._watched[1] > self._timeout_s:
            self.control[STOP] = STALLED
        return bool(self.control[STOP])


class ProgramRun(runs.CpuRun):
    """Up to `threads` threads each call `work` with a seat. Each seat starts with `room`."""

    def __init__(
        self,
        program: TaskProgram,
        room: LaneValues,
        work: Callable[[ThreadSeat], None],
        threads: int = 1,
    ) -> None:
        self.program, self._room, self._work = program, room, work
        self._seats = [ThreadSeat(room, program.timeout_s) for _ in range(threads)]
        self._failed: list[ThreadSeat] = []  # the first one stopped the others

    @property
    def busy_ns(self) -> int:
        """The time that all threads have spent in tasks, if their loop counts it."""
        return sum(int(seat.control[BUSY_NS]) for seat in self._seats)

    def start(self) -> None:
        def work(number: int) -> None:
            seat = _this_thread.seat = self._seats[number]
            seat.control[THREAD], seat.stack = number, guards.CpuStack()
            self._sit(seat)

        first, *helpers = (partial(work, number) for number in range(len(self._seats)))
        self.begin(first, helpers)

    def _sit(self, seat: ThreadSeat) -> None:
        self._work(seat)
        if seat.control[FAILED_TASK] >= 0:
            self._failed.append(seat)
            for other in self._seats:
                other.control[STOP] = other.control[STOP] or INTERRUPTED * (other is not seat)

    def complete(self, *, long: bool) -> None:
        """A `long` run has threads of its own, so that an interrupt can stop it."""
        if long or len(self._seats) > 1:
            self.start()
            runs.finish(self)
            return
        self._sit(self._seats[0])
        if failure := self.failure():
            raise failure[1]

    def stop(self) -> None:
        for seat in self._seats:
            seat.control[STOP] = INTERRUPTED

    def failure(self) -> tuple[int, Error] | None:
        if not self._failed:
            return None
        program, seat = self.program, self._failed[0]
        task, stalled = int(seat.control[FAILED_TASK]), seat.control[STOP] == STALLED
        if seat.stack and seat.stack.overflowed and not stalled:
            cure = "write it as a loop"
            return task, runs.overflowed(program.dag, task, guards.CPU_STACK_BYTES, cure)
        arguments = seat.room.values[program.reads[task], seat.control[FAILED_LANE]]
        cause = STALLED if stalled else RAISED
        return task, program.failure(cause, task, arguments, ctypes.string_at)

    def trace(self) -> Trace:
        program, words = self.program, self._room.values[:, 0]

        def value_of(task: int) -> Any:
            return program.result(task, words[program.writes[task] :])

        where = "cpu", "cpu", "thread", len(self._seats)
        return Trace(program.dag, *where, *from_clock(self.stamps), value_of)
