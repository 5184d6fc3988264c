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
    FAILED_STEP,
    FAILED_TASK,
    FIRST_ELEMENT,
    STOP,
    THREAD,
)
from gpulab.graphs.functions.program import INTERRUPTED, RAISED, STALLED, TaskProgram, in_step
from gpulab.graphs.trace import Trace, from_clock

_NEW_CONTROL = np.zeros(CONTROL_WORDS, "i8")
_NEW_CONTROL[FAILED_TASK] = -1

_this_thread = threading.local()


@ctypes.CFUNCTYPE(ctypes.c_int)
def _stopped() -> bool:
    part = getattr(_this_thread, "part", None)
    return part is not None and part.overdue()


binding.add_symbol(guards.WATCHDOG, ctypes.cast(_stopped, ctypes.c_void_p).value)


class LaneValues:
    """The values of `lanes` copies of the graph: a row for each slot, and a column for each copy."""

    def __init__(self, program: TaskProgram, lanes: int) -> None:
        self.values, memory = np.zeros((program.slot_count, lanes), "i8"), program.memory
        self._inputs, constants = (
            self.values[program.first_input : program.first_result],
            program.constants,
        )
        if memory.list_words or len(memory.pool):
            self._lists = np.zeros((lanes, memory.list_words), "i8")
            constants = program.constants_at(memory.pool.ctypes.data, self._lists.ctypes.data)
        self.values[: program.first_input] = constants[:, None]
        if memory.list_words:
            self.values[memory.list_slot] += 8 * memory.list_words * np.arange(lanes)

    def given(self, inputs: np.ndarray) -> "LaneValues":
        self._inputs[:] = inputs[:, None]
        return self


class ThreadPart:
    """One thread's part in a run."""

    stack: guards.CpuStack | None = None
    _watched = -1, 0.0  # the batch that the watchdog last saw, and since when

    def __init__(self, program: TaskProgram, room: LaneValues) -> None:
        self.program, self.room, self.control = program, room, _NEW_CONTROL.copy()

    def overdue(self) -> bool:
        """Whether a looping task must leave: the run is stopping, or its batch has timed out."""
        now = time.monotonic()
        if self._watched[0] != self.control[CALLS]:
            self._watched = int(self.control[CALLS]), now
        elif now - self._watched[1] > self.program.timeout_s:
            self.control[STOP] = STALLED
        return bool(self.control[STOP])

    def failure(self, shape: tuple[int, ...] | None) -> tuple[int, Error]:
        """`shape` is that of the simulations, if the run is `iterate`'s."""
        control = self.control.tolist()
        error = self._error(task := control[FAILED_TASK])
        if shape is None:
            return task, error
        element = control[FIRST_ELEMENT] + control[FAILED_LANE]
        return task, in_step(error, control[FAILED_STEP], element, shape)

    def _error(self, task: int) -> Error:
        program = self.program
        cause = STALLED if self.control[STOP] == STALLED else RAISED
        if self.stack and self.stack.overflowed and cause == RAISED:
            cure = "write it as a loop"
            return runs.overflowed(program.dag, task, guards.CPU_STACK_BYTES, cure)
        arguments = self.room.values[program.reads[task], self.control[FAILED_LANE]]
        return program.failure(cause, task, arguments, ctypes.string_at)


def complete(
    program: TaskProgram,
    room: LaneValues,
    work: Callable[[ThreadPart], None],
    threads: int,
    shape: tuple[int, ...] | None,
) -> None:
    """Runs `work` to its end on that many new threads, and raises if a task failed.

    With 0 it runs on the caller's thread, which costs least, but then nothing can stop it.
    """
    if threads:
        runs.finish(ProgramRun(program, room, work, threads, shape).started())
        return
    work(part := ThreadPart(program, room))
    if part.control[FAILED_TASK] >= 0:
        raise part.failure(shape)[1]


class ProgramRun(runs.CpuRun):
    """Up to `threads` threads each call `work` with a part. Each part starts with `room`."""

    def __init__(
        self,
        program: TaskProgram,
        room: LaneValues,
        work: Callable[[ThreadPart], None],
        threads: int,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.program, self._room, self._work, self._shape = program, room, work, shape
        self._parts = [ThreadPart(program, room) for _ in range(threads)]
        self._failed: list[ThreadPart] = []  # the first one stopped the others

    @property
    def busy_ns(self) -> int:
        """The time that all threads have spent in tasks, if their loop counts it."""
        return sum(int(part.control[BUSY_NS]) for part in self._parts)

    def started(self) -> "ProgramRun":
        first, *helpers = (partial(self._take_part, number) for number in range(len(self._parts)))
        self.begin(first, helpers)
        return self

    def _take_part(self, number: int) -> None:
        part = _this_thread.part = self._parts[number]
        part.control[THREAD], part.stack = number, guards.CpuStack()
        self._work(part)
        if part.control[FAILED_TASK] >= 0:
            self._failed.append(part)
            self.stop()

    def stop(self) -> None:
        for part in self._parts:
            part.control[STOP] = part.control[STOP] or INTERRUPTED

    def failure(self) -> tuple[int, Error] | None:
        return self._failed[0].failure(self._shape) if self._failed else None

    def trace(self) -> Trace:
        program, words = self.program, self._room.values[:, 0]

        def value_of(task: int) -> Any:
            return program.result(task, words[program.writes[task] :])

        where = "cpu", "cpu", "thread", len(self._parts)
        return Trace(program.dag, *where, *from_clock(self.stamps), value_of)
