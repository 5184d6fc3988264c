"""The cpu engine for graphs of functions: one thread, in code compiled by Numba."""

import ctypes
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from llvmlite import binding

from gpulab.errors import Error
from gpulab.graphs import runs
from gpulab.graphs.functions import costs, guards
from gpulab.graphs.functions.engines import cpu_loops
from gpulab.graphs.functions.engines.cpu_loops import CALLS, FAILED_LANE, FAILED_TASK, STOP
from gpulab.graphs.functions.program import INTERRUPTED, RAISED, STALLED, TaskProgram, Wiring
from gpulab.graphs.trace import Trace, from_clock

_MAX_LANES = 256
_CACHED_WORDS = 2**15
_LONG_NS = 50e6  # a run that may take longer gets a thread, so that an interrupt can stop it

_this_thread = threading.local()


@ctypes.CFUNCTYPE(ctypes.c_int)
def _stopped() -> bool:
    run = getattr(_this_thread, "run", None)
    return run is not None and run.overdue()


binding.add_symbol(guards.WATCHDOG, ctypes.cast(_stopped, ctypes.c_void_p).value)


class CpuEngine:
    name = "cpu"

    def __init__(self, program: TaskProgram, wiring: Wiring) -> None:
        self.program, self.wiring = program, wiring
        numbers = program.op_numbers
        # The watchdog times batches, so a task with a loop is a batch of its own.
        loops = np.array([op.loops for op in program.ops], bool)[numbers]
        firsts = np.flatnonzero((np.diff(numbers, prepend=-1) != 0) | loops)
        addresses = np.array([op.cpu_loop.address for op in program.ops], "i8")
        counts = np.diff(firsts, append=len(numbers))
        batches = np.column_stack([addresses[numbers[firsts]], firsts, counts])
        self._tables = batches, program.reads, program.writes
        self._step_ns = costs.cpu_ns(program)
        self._values = self._room(1)

    def _room(self, lanes: int) -> np.ndarray:
        values = np.zeros((self.program.slot_count, lanes), "i8")
        values[: self.program.first_input] = self.program.constants[:, None]
        return values

    def _run(self, values: np.ndarray, inputs: np.ndarray) -> "_ProgramRun":
        values[self.program.first_input : self.program.first_result] = inputs[:, None]
        return _ProgramRun(self.program, values)

    def _is_long(self, steps: int) -> bool:
        return self.program.loops or steps * self._step_ns > _LONG_NS

    def iterate(self, inputs: np.ndarray, steps: int) -> np.ndarray:
        """A row of the outputs' words for each step."""
        run, wiring = self._run(self._values, inputs), self.wiring
        history = np.empty((steps, len(wiring.outputs)), "i8")
        given = *self._tables, run.values, run.control, wiring.outputs, wiring.feeds
        run.complete(
            cpu_loops.iterate, (*given, np.empty_like(inputs), history), self._is_long(steps)
        )
        return history

    def run(self, inputs: np.ndarray) -> np.ndarray:
        return self.iterate(inputs, 1)[0]

    def start_traced(self, inputs: np.ndarray) -> runs.Run:
        run = self._traced = self._run(self._room(1), inputs)
        run.stamps = np.zeros((3, len(self.program.dag)), "i8")
        given = *self._tables, run.values, run.control, cpu_loops.CLOCK_ADDRESS, run.stamps
        run.start(cpu_loops.trace, given)
        return run

    def traced_outputs(self) -> np.ndarray:
        return self._traced.values[self.wiring.outputs, 0]

    def map(self, inputs: np.ndarray, columns: Mapping[int, Any], results: np.ndarray) -> None:
        """`columns` holds the words of the inputs that vary. `results` gets a row for each output."""
        program, outputs, size = self.program, self.wiring.outputs, results.shape[1]
        lanes = min(_CACHED_WORDS // program.slot_count, _MAX_LANES, size)
        run = self._run(self._room(1 if program.loops else max(lanes, 1)), inputs)
        varying = program.first_input + np.array(list(columns), "i4")
        rows = list(columns.values())
        table = rows[0][None] if len(rows) == 1 else np.stack(rows)
        given = *self._tables, run.values, run.control, outputs, varying, table, results
        run.complete(cpu_loops.sweep, given, self._is_long(size))


class _ProgramRun(runs.CpuRun):
    _stack: guards.CpuStack | None = None

    def __init__(self, program: TaskProgram, values: np.ndarray) -> None:
        self.program, self.values = program, values
        self.control = np.array([0, 0, -1, 0], "i8")
        self._watched = -1, 0.0  # the batch that the watchdog last saw, and since when

    def start(self, loop: Callable[..., None], arguments: tuple) -> None:
        def work() -> None:
            _this_thread.run, self._stack = self, guards.CpuStack()
            loop(*arguments)

        self.begin(work)

    def complete(self, loop: Callable[..., None], arguments: tuple, long: bool) -> None:
        if long:
            self.start(loop, arguments)
            runs.finish(self)
            return
        loop(*arguments)
        if failure := self.failure():
            raise failure[1]

    def overdue(self) -> bool:
        now = time.monotonic()
        if self._watched[0] != self.control[CALLS]:
            self._watched = int(self.control[CALLS]), now
        elif now - self._watched[1] > self.program.timeout_s:
            self.control[STOP] = STALLED
        return bool(self.control[STOP])

    def stop(self) -> None:
        self.control[STOP] = INTERRUPTED

    def failure(self) -> tuple[int, Error] | None:
        if (task := int(self.control[FAILED_TASK])) < 0:
            return None
        if self._stack and self._stack.overflowed and not self.control[STOP]:
            cure = "write it as a loop"
            return task, runs.overflowed(self.program.dag, task, guards.CPU_STACK_BYTES, cure)
        arguments = self.values[self.program.reads[task], self.control[FAILED_LANE]]
        return task, self.program.failure(self.control[STOP] or RAISED, task, arguments)

    def trace(self) -> Trace:
        program, words = self.program, self.values[:, 0]

        def value_of(task: int) -> Any:
            return program.result(task, words[program.writes[task] :])

        return Trace(program.dag, "cpu", "cpu", "thread", 1, *from_clock(self.stamps), value_of)
