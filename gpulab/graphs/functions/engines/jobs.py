"""The argument of the kernels that run a graph of functions, and a launch with it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, devices
from gpulab.backends.cuda.devices import checked
from gpulab.errors import Error
from gpulab.graphs import runs
from gpulab.graphs.functions.engines.tables import Table
from gpulab.graphs.functions.program import INTERRUPTED, OVERFLOWED, Wiring
from gpulab.graphs.gpu_runs import GpuRun, pinned_words, side_stream
from gpulab.graphs.trace import Trace, from_clock

# As `Job` in tasks.cu. Each is 64 bits.
JOB_FIELDS = (
    "records", "rounds", "constants", "constant_count", "given", "input_count", "feeds", "carried",
    "outputs", "output_count", "history", "steps", "values", "epoch", "stamps", "control", "report",
    "timeout_ns", "patience_ns", "stack_bytes",
)  # fmt: skip
_PLACES = {name: place for place, name in enumerate(JOB_FIELDS)}
_MAX_NS = 2**62
_RECURSION_BYTES = 4096  # CUDA sets this much aside for every thread that the GPU can hold
_CALLEES_BYTES = 1024  # for the helpers and the maths that the deepest call still makes


class GpuJob:
    """Holds the arrays that its fields point at. The device must be current while it is used."""

    def __init__(self, table: Table, wiring: Wiring, device: int, *, narrow: bool) -> None:
        self.table, self.device = table, device
        self._words, self.fields = np.zeros(len(JOB_FIELDS), "i8"), dict[str, Any]()
        self._pointers = np.array([self._words.ctypes.data], "u8")
        self._address = self._pointers.ctypes.data
        cupy, program = devices.cupy(), table.program
        self._cuda, self._stream = devices.driver(), cupy.cuda.get_current_stream
        timeout_ns = program.timeout_s * 1e9
        # A task may rightly wait for all the tasks before it.
        patience_ns = 10e9 + table.rounds * (timeout_ns if program.loops else 1e4)
        self.set(
            records=cupy.asarray(table.records(narrow=narrow)),
            rounds=table.rounds,
            constants=cupy.asarray(program.constants),
            constant_count=program.first_input,
            input_count=len(program.defaults),
            feeds=cupy.asarray(table.homes[wiring.feeds]),
            carried=cupy.empty(len(program.defaults), "i8"),
            outputs=cupy.asarray(table.homes[wiring.outputs]),
            output_count=len(wiring.outputs),
            control=cupy.zeros(2, "u4"),
            report=pinned_words(2 + program.reads.shape[1]),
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

    def add_argument(self, words: np.ndarray) -> None:
        """For a kernel that takes a second struct. Each launch copies what `words` then holds."""
        self._pointers = np.array([self._words.ctypes.data, words.ctypes.data], "u8")
        self._address = self._pointers.ctypes.data

    def make_stack(self, kernel: Any) -> None:
        """Before a launch of recursive tasks: says how much of the stack their calls may take."""
        cuda, limit = self._cuda, self._cuda.CUlimit.CU_LIMIT_STACK_SIZE
        own = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        margin = checked(cuda.cuFuncGetAttribute(own, kernel)) + _CALLEES_BYTES
        if checked(cuda.cuCtxGetLimit(limit)) < _RECURSION_BYTES + margin:
            cuda.cuCtxSetLimit(limit, _RECURSION_BYTES + margin)  # a full card may refuse
        self.set(stack_bytes=max(checked(cuda.cuCtxGetLimit(limit)) - margin, 0))

    def clear(self) -> None:
        """Forgets why the last run ended."""
        self.report[0] = 0
        control, stream = self.fields["control"].data.ptr, self._stream(self.device).ptr
        checked(self._cuda.cuMemsetD32Async(control, 0, 2, stream))

    def launch(self, kernel: Any, blocks: int, threads: int, shared: int, together: bool) -> int:
        """On CuPy's current stream, which it returns. With `together` all blocks are resident."""
        cuda, stream = self._cuda, self._stream(self.device).ptr
        given = kernel, blocks, 1, 1, threads, 1, 1, shared, stream, self._address
        checked(
            cuda.cuLaunchCooperativeKernel(*given) if together else cuda.cuLaunchKernel(*given, 0)
        )
        return stream

    def complete(self, stream: int, *, long: bool) -> None:
        """Waits for the launch, and raises if a task failed. A long wait can be interrupted."""
        if not long:
            checked(self._cuda.cuStreamSynchronize(stream))
        if long or self.report[0]:
            runs.finish(JobRun(self, stream))


class JobRun(GpuRun):
    def __init__(self, job: GpuJob, stream: int, capacity: int = 0) -> None:
        super().__init__(job.device, stream)
        self._job, self._capacity = job, capacity

    def stop(self) -> None:
        cuda, side = devices.driver(), side_stream(self.device).ptr
        self._job.report[0] = INTERRUPTED
        with contexts.current(self.device):
            cause = self._job.fields["control"].data.ptr
            checked(cuda.cuMemsetD32Async(cause, INTERRUPTED, 1, side))
            checked(cuda.cuStreamSynchronize(side))

    def failure(self) -> tuple[int, Error] | None:
        cause, position = self._job.report[:2]
        if not cause:
            return None
        task = self._job.table.task_at(position)
        if cause == OVERFLOWED:
            size = self._job.fields["stack_bytes"]
            cure = "use the cpu engine, or raise the stack with CuPy's deviceSetLimit"
            return task, runs.overflowed(self._job.table.program.dag, task, size, cure)
        return task, self._job.table.program.failure(cause, task, self._job.report[2:])

    def trace(self) -> Trace:
        table = self._job.table
        stamps = self.peek(self._job.fields["stamps"]).take(table.positions, axis=1)
        value_of: Callable[[int], Any] = lambda task: table.program.result(task, stamps[3:, task])
        where = "persistent", devices.gpu(self.device).name, "SM", self._capacity
        return Trace(table.program.dag, *where, *from_clock(stamps), value_of)


def resident_blocks(kernel: Any, threads: int, device: int) -> int:
    ask = devices.driver().cuOccupancyMaxActiveBlocksPerMultiprocessor
    return checked(ask(kernel, threads, 0)) * devices.gpu(device).sms
