"""`plan.map` on a GPU: one kernel in which each thread runs the whole graph."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpulab.backends.cuda import images, lifetimes, linking, loading, streams
from gpulab.backends.cuda.functions import Function, resident_blocks
from gpulab.backends.cuda.gpus import Gpu
from gpulab.backends.cuda.sharing import setting_up, uploaded
from gpulab.graphs.functions.engines import tables
from gpulab.graphs.functions.engines.jobs import JOB_FORMAT, GpuJob
from gpulab.graphs.functions.program import TaskProgram, Wiring

_THREADS = 256
_MAX_FUSED_TASKS = 512  # up to here the graph is written out as code, with its values in registers
_MAX_SCRATCH_WORDS = 2**27
_MAX_INLINE_INPUTS = 200  # a kernel's arguments may take 4 KiB


def is_fused(program: TaskProgram, wiring: Wiring) -> bool:
    return max(len(program.dag), len(wiring.outputs), len(wiring.feeds)) <= _MAX_FUSED_TASKS


def _is_inline(program: TaskProgram) -> bool:
    return len(program.defaults) <= _MAX_INLINE_INPUTS


def build(program: TaskProgram, wiring: Wiring, arch: str) -> images.Image:
    fused = is_fused(program, wiring)
    macros = {"LANES": 1, "THREADS": _THREADS, "NARROW": 0, "TRACED": 0}
    macros["STOPPABLE"] = program.may_fail or not fused
    macros["INLINE_WORDS"] = 2 * len(program.defaults) * _is_inline(program)
    code = [" \\\n".join(["#define FUSED", *_statements(program, wiring)])] if fused else []
    return tables.build(program, arch, linking.packaged(__package__, "elements.cu"), macros, code)


def _statements(program: TaskProgram, wiring: Wiring) -> Iterator[str]:
    def value(slot: int) -> str:
        if slot < program.first_input:
            return f"word({int(program.constants[slot]) % 2**64:#x}ull)"
        return f"v{slot}"

    for n in range(len(program.defaults)):
        yield f"const word v{program.first_input + n} = input(job, inputs, {n}, element);"
    for task, slots in enumerate(program.reads.tolist()):
        yield f"word in{task}[ARGUMENTS] = {{{', '.join(map(value, slots))}}}, out{task}[RESULTS];"
        op = program.op_numbers[task] + 1
        yield f"if (!perform(job, {op}, {task}, in{task}, out{task})) return false;"
        for n, slot in enumerate(range(*program.writes[task : task + 2])):
            yield f"const word v{slot} = out{task}[{n}];"
    for n, slot in enumerate(wiring.outputs.tolist()):
        yield f"job.history[{n} * job.steps + element] = {value(slot)};"


class ElementsEngine:
    def __init__(self, program: TaskProgram, wiring: Wiring, gpu: Gpu) -> None:
        self.program, self.wiring, self.gpu = program, wiring, gpu
        self._fused = is_fused(program, wiring)
        self._given = np.zeros((len(program.defaults), 2), "i8")
        image = loading.loaded(build(program, wiring, gpu.arch).cubin, gpu.index)
        with setting_up(gpu.index):
            table = tables.arrange(program, 1, wiring.outputs)
            self._job = GpuJob(table, wiring, gpu, narrow=False)
            formats = JOB_FORMAT, f"{self._given.nbytes * _is_inline(program)}s"
            self._kernel = Function(
                image.function("run", gpu.index), formats, (_THREADS,), owner=image
            )
            self._blocks = 4 * resident_blocks(self._kernel.handle, _THREADS) * gpu.sms
        self._scratch_words = 0 if self._fused else table.home_count - program.first_input
        if self._scratch_words:
            room = _MAX_SCRATCH_WORDS // (self._scratch_words * _THREADS)
            self._blocks = max(min(self._blocks // 4, room), 1)

    def map(self, inputs: np.ndarray, columns: Mapping[int, Any], results: Any) -> None:
        """On CuPy's current stream. `columns` holds the words of the inputs that vary, and
        `results` gets a row for each output.
        """
        cupy, job, size = self.gpu.xp, self._job, results.shape[1]
        stream = cupy.cuda.get_current_stream().ptr
        self._given[:, 0], self._given[:, 1] = 0, inputs
        for place, column in columns.items():
            self._given[place, 0] = column.data.ptr
        given = 0 if _is_inline(self.program) else uploaded(self._given, stream)
        blocks = min(-(-size // _THREADS), self._blocks)
        scratch = self._scratch_words and cupy.empty(self._scratch_words * blocks * _THREADS, "i8")
        job.set(given=given, history=results, steps=size, values=scratch)
        try:
            if self.program.recursive:
                job.make_stack(self._kernel)
            job.launch(self._kernel, blocks, self._given.tobytes())
            lifetimes.keep(stream, self)
            if (self.program.may_fail or not self._fused) and not streams.is_capturing(stream):
                job.complete(stream, long=True)
        finally:
            job.set(given=0, history=0, values=0)
            if job.report[0]:  # now, since a captured graph may be the next to run the kernel
                job.clear()
                streams.finish(stream)
