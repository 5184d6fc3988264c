"""The argument of the kernels that run a graph of functions, and a launch with it."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gpulab.backends.cuda import functions, streams
from gpulab.backends.cuda.functions import Function, Node
from gpulab.backends.cuda.gpus import Gpu
from gpulab.backends.cuda.sharing import peek, pinned_words, side_stream
from gpulab.errors import Error, GraphError
from gpulab.graphs import runs
from gpulab.graphs.functions.engines.tables import Table
from gpulab.graphs.functions.program import INTERRUPTED, OVERFLOWED, STARVED, Wiring, in_step
from gpulab.graphs.trace import Trace, from_clock

# As `Job` in tasks.cu. Each is 64 bits.
JOB_FIELDS = (
    "records", "rounds", "constants", "constant_count", "given", "input_count", "feeds", "carried",
    "outputs", "output_count", "history", "steps", "first_kept", "streams", "elements", "lists",
    "pool", "values", "epoch", "stamps", "control", "report", "timeout_ns", "patience_ns", "stack_bytes",
)  # fmt: skip
_PLACES = {name: place for place, name in enumerate(JOB_FIELDS)}
JOB_FORMAT = f"{8 * len(JOB_FIELDS)}s"
_SECONDS_OF_SPINNING = 0.002
_MAX_NS = 2**62
_RECURSION_BYTES = 4096  # CUDA sets this much aside for every thread that the GPU can hold
_CALLEES_BYTES = 1024  # for the helpers and the maths that the deepest call still makes


class GpuJob:
    """Holds the arrays that its fields point at. The device must be current while it is used."""

    def __init__(self, table: Table, wiring: Wiring, gpu: Gpu, *, narrow: bool) -> None:
        self.table, self.gpu = table, gpu
        self._words, self.fields = np.zeros(len(JOB_FIELDS), "i8"), dict[str, Any]()
        cupy, program = gpu.xp, table.program
        self._stream = streams.current_stream("cupy", gpu.index)
        timeout_ns = program.timeout_s * 1e9
        # A task may rightly wait for all the tasks before it.
        patience_ns = 10e9 + table.rounds * (timeout_ns if program.loops else 1e4)
        pool, lists = cupy.asarray(program.memory.pool), cupy.zeros(program.memory.list_words, "i8")
        self.constants = program.constants_at(pool.data.ptr, lists.data.ptr)
        self.set(
            pool=pool,
            lists=lists,
            records=cupy.asarray(table.records(narrow=narrow)),
            rounds=table.rounds,
            constants=cupy.asarray(self.constants),
            constant_count=program.first_input,
            input_count=len(program.defaults),
            feeds=cupy.asarray(wiring.sources(table.homes)),
            carried=cupy.empty(len(program.defaults), "i8"),
            outputs=cupy.asarray(table.homes[wiring.outputs]),
            output_count=len(wiring.outputs),
            control=cupy.zeros(2, "u4"),
            report=pinned_words(4 + program.reads.shape[1]),
            timeout_ns=int(min(timeout_ns, _MAX_NS)),
            patience_ns=int(min(patience_ns, _MAX_NS)),
        )
        self.report = self.fields["report"]

    def set(self, **fields: Any) -> None:
        """Each is an int, a CuPy array, or a NumPy array in pinned memory."""
        for name, value in fields.items():
            if self.fields.get(name) is not value:
                self.fields[name] = value
                if isinstance(value, np.ndarray):
                    value = value.ctypes.data
                self._words[_PLACES[name]] = value if isinstance(value, int) else value.data.ptr

    def make_stack(self, kernel: Function) -> None:
        """Before a launch of recursive tasks: says how much of the stack their calls may take."""
        margin = functions.attribute_of(kernel.handle, "LOCAL_SIZE_BYTES") + _CALLEES_BYTES
        self.set(stack_bytes=max(functions.stack_bytes(_RECURSION_BYTES + margin) - margin, 0))

    def fetch(self, address: int, size: int) -> bytes:
        """From a constant array or a long list."""
        pool = self.fields["pool"]
        words = pool if 0 <= address - pool.data.ptr < pool.nbytes else self.fields["lists"]
        first = (address - words.data.ptr) // 8
        return peek(words[first : first - (-size // 8)], self.gpu.index).tobytes()[:size]

    def clear(self) -> None:
        """Forgets why the last run ended."""
        self.report[0] = 0
        streams.set_words(self.fields["control"].data.ptr, 0, 2, self._stream())

    def launch(self, kernel: Function, blocks: int, *more: bytes) -> int:
        """On CuPy's current stream, which it returns. `more` are further structs that it takes."""
        Node(kernel, (blocks,), (self._words.tobytes(), *more)).launch(stream := self._stream())
        return stream

    def complete(self, stream: int, *, long: bool) -> None:
        """Waits for the launch, and raises if a task failed. A long wait can be interrupted."""
        if not long:
            streams.finish(stream)
        if long or self.report[0]:
            runs.finish(JobRun(self, stream))

    def located(
        self, error: GraphError, repeat: Callable[[], None], shape: tuple[int, ...]
    ) -> GraphError:
        """The error of simulations of that shape, with its step. `repeat` runs them once more, in a
        kernel that reports it. Another of them may then be the first to fail, and is the one named.
        """
        if self.report[0] == STARVED:
            return error
        self.clear()
        try:
            repeat()
        except GraphError as again:
            if self.report[0] not in (0, STARVED):
                return in_step(again, int(self.report[-2]), int(self.report[-1]), shape)
        return error


class JobRun(runs.Run):
    """The work that is in `stream` now."""

    def __init__(self, job: GpuJob, stream: int, capacity: int = 0) -> None:
        self._job, self._stream, self._capacity = job, stream, capacity

    def wait(self, seconds: float) -> bool:
        began = time.perf_counter()
        with self._job.gpu.current():
            while streams.is_busy(self._stream):
                waited = time.perf_counter() - began
                if waited > seconds:
                    return False
                if waited > _SECONDS_OF_SPINNING:
                    time.sleep(min(waited / 50, 0.001))
        return True

    def stop(self) -> None:
        job, side = self._job, side_stream(self._job.gpu.index).ptr
        job.report[0] = INTERRUPTED
        with job.gpu.current():
            streams.set_words(job.fields["control"].data.ptr, INTERRUPTED, 1, side)
            streams.finish(side)

    def failure(self) -> tuple[int, Error] | None:
        cause, position = self._job.report[:2]
        if not cause:
            return None
        task = self._job.table.task_at(position)
        if cause == OVERFLOWED:
            size = self._job.fields["stack_bytes"]
            cure = "use the cpu engine, or raise the stack with CuPy's deviceSetLimit"
            return task, runs.overflowed(self._job.table.program.dag, task, size, cure)
        return task, self._job.table.program.failure(
            cause, task, self._job.report[2:], self._job.fetch
        )

    def trace(self) -> Trace:
        table, gpu = self._job.table, self._job.gpu
        stamps = peek(self._job.fields["stamps"], gpu.index).take(table.positions, axis=1)
        value_of: Callable[[int], Any] = lambda task: table.program.result(task, stamps[3:, task])
        where = "persistent", gpu.name, "SM", self._capacity
        return Trace(table.program.dag, *where, *from_clock(stamps), value_of)
