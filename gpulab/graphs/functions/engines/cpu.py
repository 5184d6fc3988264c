"""The cpu engine for graphs of functions: compiled code, on all cores if its tasks are long."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpulab import cores
from gpulab.graphs import runs
from gpulab.graphs.functions import costs
from gpulab.graphs.functions.engines import batching, cpu_loops, cpu_runs
from gpulab.graphs.functions.engines.cpu_runs import LaneValues, ProgramRun, ThreadPart
from gpulab.graphs.functions.program import TaskProgram, Wiring
from gpulab.runtime.transfer import to_numpy

_MAX_LANES = 256
_CACHED_WORDS = 2**15  # a sweep takes as many lanes as keep its values within this, for the cache
_LONG_NS = 50e6  # a run that may take longer gets a thread, so that an interrupt can stop it
_SHARED_BATCH_NS = 1500  # batches that are shorter on average gain nothing from other threads
_SHARED_RUN_NS = 500e3  # and nor does a run that is shorter than this
_SHARED_SWEEP_NS = 5e6  # by the estimate, which is high for many lanes
_PORTIONS = 16  # for each thread of a sweep, so that they end together
_NO_STREAMS, _NO_STAMPS = np.zeros((0, 0), "i8"), np.zeros((3, 0), "i8")


class CpuEngine:
    name = "cpu"

    def __init__(self, program: TaskProgram, wiring: Wiring) -> None:
        self.program, self.wiring = program, wiring
        # The watchdog times batches, so a task with a loop is a batch of its own.
        self._loops = np.array([op.loops for op in program.ops], bool)[program.op_numbers]
        self._tables = batching.table(program, self._loops), program.reads, program.writes
        self._wires = wiring.outputs, wiring.sources(), np.empty_like(program.defaults)
        self._moves = wiring.moves(program.first_input)
        self._estimate_ns = float(costs.cpu_ns(program))
        self._room = LaneValues(program, 1)
        self._long = np.array([op.may_be_long for op in program.ops], bool)[program.op_numbers]
        self._width = min(int(np.count_nonzero(self._long)), program.dag.width)
        self._measured_ns = math.inf  # all tasks' time in a step of the last run

    @cached_property
    def _graph(self) -> batching.BatchGraph:
        return batching.BatchGraph.of(self.program, self._long)

    @cached_property
    def _tables_of_lanes(self) -> tuple[np.ndarray, ...]:
        return batching.table(self.program, self._loops, lanes=True), *self._tables[1:]

    def _is_long(self, steps: int) -> bool:
        return self.program.loops or steps * self._estimate_ns > _LONG_NS

    def _threads(self, steps: int) -> int:
        """Only a run can tell how long a loop is, so the first is shared, and each is timed."""
        if self._width < 2 or self._measured_ns * steps < _SHARED_RUN_NS:
            return 1
        if self._measured_ns < _SHARED_BATCH_NS * len(self._graph.batches):
            return 1
        return min(cores.count(), self._width)

    def iterate(
        self, inputs: np.ndarray, steps: int, kept: int, waves: Sequence[Any] = ()
    ) -> np.ndarray:
        """A row of the outputs' words for each of the last `kept` steps. `waves` are the streams'."""
        return self._steps(inputs, steps, kept, waves, ())

    def _steps(
        self,
        inputs: np.ndarray,
        steps: int,
        kept: int,
        waves: Sequence[Any],
        shape: tuple[()] | None,
    ) -> np.ndarray:
        """Runs one simulation: on several threads while that gains, and then on one.

        `shape` is `()` if an error should name its step, and None for a plain run.
        """
        history, streams = np.empty((kept, len(self.wiring.outputs)), "i8"), _NO_STREAMS
        if waves:
            streams, inputs = np.stack([to_numpy(wave) for wave in waves]), inputs.copy()
            inputs[self.wiring.streamed] = streams[:, 0]
        room, begin = self._room.given(inputs), 0
        given = *self._wires, streams, history, steps
        while begin < steps and (threads := self._threads(steps - begin)) > 1:
            end = steps if begin else 1  # the first step shows whether the others gain too
            run = ProgramRun(self.program, room, self._sharing(given, begin, end), threads, shape)
            runs.finish(run.started())
            self._measured_ns, begin = run.busy_ns / (end - begin), end

        def alone(part: ThreadPart) -> None:
            began = time.perf_counter_ns()
            cpu_loops.iterate(part.control, *self._tables, room.values, *given, begin)
            self._measured_ns = (time.perf_counter_ns() - began) / (steps - begin)

        if begin < steps:
            cpu_runs.complete(self.program, room, alone, int(self._is_long(steps)), shape)
        return history

    def _sharing(
        self, given: tuple, begin: int, end: int, stamps: np.ndarray = _NO_STAMPS
    ) -> Callable[[ThreadPart], None]:
        """Each thread's work in those steps."""
        graph, state = self._graph, np.zeros(cpu_loops.STATE_WORDS, "i8")
        state[cpu_loops.STEP] = begin
        pending, queue = np.zeros((2, len(graph.batches)), "i8")
        tables = graph.batches, *self._tables[1:]
        rest = graph.needs, graph.starts, graph.followers, pending, queue, state, cpu_loops.SERVICES
        return lambda part: cpu_loops.share(
            part.control, *tables, part.room.values, *given, end, *rest, stamps
        )

    def run(self, inputs: np.ndarray) -> np.ndarray:
        return self._steps(inputs, 1, 1, (), None)[0]

    def start_traced(self, inputs: np.ndarray) -> runs.Run:
        room = LaneValues(self.program, 1).given(inputs)
        stamps, threads = np.zeros((3, len(self.program.dag)), "i8"), self._threads(1)

        def alone(part: ThreadPart) -> None:
            clock = cpu_loops.CLOCK_ADDRESS
            cpu_loops.trace(part.control, *self._tables, room.values, clock, stamps)

        given = *self._wires, _NO_STREAMS, np.empty((0, 0), "i8"), 1
        work = self._sharing(given, 0, 1, stamps) if threads > 1 else alone
        run = ProgramRun(self.program, room, work, threads)
        run.stamps, self._traced = stamps, (room, stamps)
        return run.started()

    def traced_outputs(self) -> np.ndarray:
        room, stamps = self._traced
        self._measured_ns = float((stamps[1] - stamps[0]).sum())
        return room.values[self.wiring.outputs, 0]

    def sweep(
        self,
        inputs: np.ndarray,
        columns: Mapping[int, Any],
        results: np.ndarray,
        steps: int,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        """Runs the graph for each element, for `plan.map` or many simulations.

        `columns` holds the words of the inputs that vary, and `results` is by output, then by kept
        step, then by element. With the `shape` of simulations, an error names one and its step.
        """
        program, size, first = self.program, results.shape[2], self.program.first_input
        shared = self._width or size * steps * self._estimate_ns > _SHARED_SWEEP_NS
        threads = min(cores.count(), size) if shared else 1
        lanes = _CACHED_WORDS // (program.slot_count + program.memory.list_words)
        lanes = 1 if program.loops else max(min(lanes, _MAX_LANES, size // threads), 1)
        portion = lanes * max(size // (lanes * threads * _PORTIONS), 1)
        tables, moves = self._tables_of_lanes if lanes > 1 else self._tables, self._moves
        # An input that is fed must start over for each element, also if it has no array.
        fed = {slot - first: inputs[slot - first :][:1] for slot, _ in moves.tolist()}
        rows = [
            (first + place, each.ctypes.data, each.shape[-1] * (each.ndim - 1), each.shape[-1] > 1)
            for place, each in {**fed, **columns}.items()
        ]
        rest = np.array(rows, "i8"), results, steps, np.zeros(cpu_loops.STATE_WORDS, "i8"), portion

        def work(part: ThreadPart) -> None:
            if part.control[cpu_loops.THREAD]:
                part.room = LaneValues(program, lanes).given(inputs)
            wires = self.wiring.outputs, moves, np.empty((len(moves), lanes), "i8")
            cpu_loops.sweep(part.control, *tables, part.room.values, *wires, *rest)

        room = LaneValues(program, lanes).given(inputs)
        cpu_runs.complete(
            program, room, work, threads * (threads > 1 or self._is_long(size * steps)), shape
        )
