"""The persistent engine: the graph is data in GPU memory, and one launch schedules all of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, images, linking, loading, streams
from gpulab.backends.cuda.architectures import Architecture
from gpulab.backends.cuda.functions import Function, resident_blocks
from gpulab.backends.cuda.gpus import Gpu
from gpulab.backends.cuda.sharing import pinned_words, setting_up
from gpulab.errors import GraphError
from gpulab.graphs import runs
from gpulab.graphs.functions import costs
from gpulab.graphs.functions.costs import Scheme
from gpulab.graphs.functions.engines import tables
from gpulab.graphs.functions.engines.jobs import JOB_FORMAT, GpuJob, JobRun
from gpulab.graphs.functions.program import TaskProgram, Wiring

_DATAFLOW_THREADS = 128
_LONG_NS = 5e6
_EPOCHS = 2**32


class Schedule:
    """A scheme with its table. It needs no GPU."""

    def __init__(self, program: TaskProgram, wiring: Wiring, scheme: Scheme) -> None:
        self.scheme, self.in_one_block = scheme, scheme.name == "levels"
        self._streams = len(wiring.streamed) > 0
        kept = np.concatenate([wiring.outputs, wiring.feeds]) if self.in_one_block else None
        self.table = tables.arrange(program, scheme.lanes, kept)
        self.threads = scheme.lanes if self.in_one_block else _DATAFLOW_THREADS
        self.ring = 8 if scheme.lanes <= 128 else 4 if scheme.lanes <= 512 else 2
        words = self.ring * scheme.lanes * tables.record_units(program, narrow=scheme.shared)
        words += self.table.home_count * scheme.shared
        self.shared_bytes = 8 * words * self.in_one_block

    def fits(self, arch: Architecture) -> bool:
        program = self.table.program
        watchdog_bytes = 8 * (program.loops + program.recursive) * (self.threads + 4)
        return self.shared_bytes + watchdog_bytes <= arch.shared_bytes - arch.reserved_shared_bytes

    def build(self, arch: str, *, traced: bool, locating: bool = False) -> images.Image:
        macros = {
            "LANES": self.scheme.lanes,
            "THREADS": self.threads,
            "NARROW": self.scheme.shared,
            "RING": self.ring,
            "TRACED": traced,
            "LOCATING": locating,
            "STREAMS": self._streams,
        }
        kernel = linking.packaged(__package__, f"{self.scheme.name}.cu")
        return tables.build(self.table.program, arch, kernel, macros)


def best_schedule(
    program: TaskProgram, wiring: Wiring, arch: Architecture, sms: int
) -> tuple[float, Schedule]:
    """The fastest that fits, with the estimate for one step. Dataflow always fits."""
    options = ((ns, Schedule(program, wiring, each)) for ns, each in costs.schemes(program, sms))
    return next(option for option in options if option[1].fits(arch))


class PersistentEngine:
    name = "persistent"

    def __init__(self, schedule: Schedule, wiring: Wiring, gpu: Gpu) -> None:
        self.schedule, self.device, self.gpu = schedule, gpu.index, gpu
        self.program = program = schedule.table.program
        self._step_ns = costs.gpu_ns(program, schedule.scheme, self.gpu.sms)
        self._kernels: dict[tuple[bool, bool], tuple[Function, int]] = {}
        with setting_up(self.device):
            self._kernel(traced=False)
            self._job = GpuJob(schedule.table, wiring, gpu, narrow=schedule.scheme.shared)
            self._given, self._outputs = map(pinned_words, map(len, (wiring.feeds, wiring.outputs)))
            self._job.set(given=self._given)
            self._reset_values()

    def _reset_values(self) -> None:
        """Makes the memory for values anew, with only the constants in it.

        Dataflow tags each value with its step's epoch, which has 32 bits: see dataflow.cu. So this
        is done again before the epochs run out.
        """
        schedule, constants = self.schedule, self._job.constants
        if schedule.in_one_block:
            values = self.gpu.xp.zeros(schedule.table.home_count, "i8")
        else:
            values = self.gpu.xp.zeros((self.program.slot_count, 2), "i8")
            constants = constants.view("u4").reshape(-1, 2).astype("i8")
        values[: len(constants)].set(constants)
        self._job.set(values=values)
        self._epoch = 1

    def _kernel(self, *, traced: bool, locating: bool = False) -> tuple[Function, int]:
        """The function, and the number of its blocks."""
        if (key := (traced, locating)) not in self._kernels:
            schedule, blocks = self.schedule, 1
            built = schedule.build(self.gpu.arch, traced=traced, locating=locating)
            image = loading.loaded(built.cubin, self.device)
            kernel = image.function("run", self.device, schedule.shared_bytes)
            if not schedule.in_one_block:
                # More threads than this would only wait, and crowd the memory with their polls.
                wanted = -(-2 * max(self.program.dag.width, 1) // schedule.threads)
                blocks = min(wanted, resident_blocks(kernel, schedule.threads) * self.gpu.sms)
            shape = [JOB_FORMAT], (schedule.threads,), schedule.shared_bytes
            self._kernels[key] = (
                Function(kernel, *shape, cooperative=blocks > 1, owner=image),
                blocks,
            )
        return self._kernels[key]

    def launch(
        self,
        inputs: np.ndarray,
        steps: int,
        history: Any = None,
        traced: bool = False,
        locating: bool = False,
    ) -> int:
        """Returns the stream. With no `history`, the one step's outputs go to host memory."""
        job = self._job
        if job.report[0] or steps > 1:
            job.clear()
        if self._epoch + steps >= _EPOCHS:
            with setting_up(self.device):
                self._reset_values()
        self._given[:] = inputs
        job.set(
            history=self._outputs if history is None else history, steps=steps, epoch=self._epoch
        )
        self._epoch += steps
        kernel, blocks = self._kernel(traced=traced, locating=locating)
        if self.program.recursive:
            job.make_stack(kernel)
        return job.launch(kernel, blocks)

    def _refuse_capture(self) -> None:
        streams.refuse_capture("plan.run", self.device, "Use plan.map, or call it outside.")

    def _complete(self, stream: int, steps: int) -> None:
        self._job.complete(stream, long=self.program.loops or steps * self._step_ns > _LONG_NS)

    def run(self, inputs: np.ndarray) -> np.ndarray:
        self._refuse_capture()
        with contexts.current(self.device):
            self._complete(self.launch(inputs, 1), 1)
        return self._outputs

    def iterate(self, inputs: np.ndarray, steps: int, kept: int, waves: Sequence[Any] = ()) -> Any:
        """A row of the outputs' words for each of the last `kept` steps. `waves` are the streams'."""
        cupy, job = self.gpu.xp, self._job
        with contexts.current(self.device):
            history = cupy.empty((kept, len(self._outputs)), "i8")
            if not steps:
                return history
            rows = [self.gpu.asarray(wave) for wave in waves]
            table = cupy.stack(rows) if len(rows) > 1 else rows[0] if rows else 0

            def repeat() -> None:
                with setting_up(self.device):
                    self._kernel(traced=False, locating=True)
                self._complete(self.launch(inputs, steps, history, locating=True), steps)

            try:
                job.set(first_kept=steps - kept, streams=table)
                self._complete(self.launch(inputs, steps, history), steps)
            except GraphError as error:
                raise job.located(error, repeat, ()) from None
            finally:
                job.set(history=0, first_kept=0, streams=0)
        return history

    def start_traced(self, inputs: np.ndarray) -> runs.Run:
        cupy, table = self.gpu.xp, self.schedule.table
        self._refuse_capture()
        with setting_up(self.device):
            blocks = self._kernel(traced=True)[1]
            rows = 3 + tables.max_results(self.program)
            self._job.set(stamps=cupy.zeros((rows, table.rounds * table.lanes), "i8"))
        with contexts.current(self.device):
            stream = self.launch(inputs, 1, traced=True)
        return JobRun(self._job, stream, blocks * self.schedule.threads)

    def traced_outputs(self) -> np.ndarray:
        return self._outputs
