"""`plan.map` and simulations on a GPU: one kernel in which each thread runs the whole graph."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from gpulab.backends.cuda import images, lifetimes, linking, loading, streams
from gpulab.backends.cuda.functions import Function, resident_blocks
from gpulab.backends.cuda.gpus import Gpu
from gpulab.backends.cuda.sharing import setting_up, uploaded
from gpulab.errors import GraphError
from gpulab.graphs.functions.engines import tables
from gpulab.graphs.functions.engines.jobs import JOB_FORMAT, GpuJob
from gpulab.graphs.functions.program import TaskProgram, Wiring

_THREADS = 256
_MAX_FUSED_TASKS = 512  # up to here the graph is written out as code, with its values in registers
_MAX_SCRATCH_WORDS = 2**27
_MAX_INLINE_INPUTS = 200  # a kernel's arguments may take 4 KiB


def is_fused(program: TaskProgram, wiring: Wiring) -> bool:
    """Whether the graph is written out as code. A larger one is read from a table of records."""
    return max(len(program.dag), len(wiring.outputs), len(wiring.feeds)) <= _MAX_FUSED_TASKS


def _is_inline(program: TaskProgram) -> bool:
    return len(program.defaults) <= _MAX_INLINE_INPUTS


def build(
    program: TaskProgram,
    wiring: Wiring,
    arch: str,
    *,
    stepped: bool = False,
    locating: bool = False,
) -> images.Image:
    fused, memory = is_fused(program, wiring), program.memory
    macros = {"LANES": 1, "THREADS": _THREADS, "NARROW": 0, "TRACED": 0, "STEPPED": stepped}
    macros |= {"LIST_WORDS": memory.list_words, "LIST_SLOT": memory.list_slot, "LOCATING": locating}
    macros["STOPPABLE"] = program.may_fail or stepped or not fused
    macros["INLINE_WORDS"] = 2 * len(program.defaults) * _is_inline(program)
    code = []
    if fused:
        code.append(" \\\n".join(["#define FUSED_START", *_start(program, wiring)]))
        code.append(" \\\n".join(["#define FUSED_STEP", *_step(program, wiring)]))
    return tables.build(program, arch, linking.packaged(__package__, "elements.cu"), macros, code)


def _start(program: TaskProgram, wiring: Wiring) -> Iterator[str]:
    for n, source in enumerate(wiring.sources().tolist()):
        if source >= 0:
            yield f"word v{program.first_input + n} = element.input({n});"


def _step(program: TaskProgram, wiring: Wiring) -> Iterator[str]:
    memory, first = program.memory, program.first_input
    addresses = {slot: f"word(job.pool) + {program.constants[slot]}" for slot in memory.pool_slots}
    if memory.list_slot:
        addresses[memory.list_slot] = "element.lists()"

    def value(slot: int) -> str:
        if slot < first:
            return addresses.get(slot) or f"word({int(program.constants[slot]) % 2**64:#x}ull)"
        return f"v{slot}"

    for n in wiring.streamed.tolist():
        yield f"const word v{first + n} = element.stream({n}, step);"
    for task, slots in enumerate(program.reads.tolist()):
        yield f"word in{task}[ARGUMENTS] = {{{', '.join(map(value, slots))}}}, out{task}[RESULTS];"
        op = program.op_numbers[task] + 1
        yield f"if (!perform(job, {op}, {task}, in{task}, out{task}, step, element.index)) return false;"
        for n, slot in enumerate(range(*program.writes[task : task + 2])):
            yield f"const word v{slot} = out{task}[{n}];"
    for n, slot in enumerate(wiring.outputs.tolist()):
        yield f"if (step >= element.first_kept()) element.output({n}, step, {value(slot)});"
    # An input may feed another, so all are read before any is written.
    moves = wiring.moves(first).tolist()
    yield from (f"const word next{target} = {value(source)};" for target, source in moves)
    yield from (f"v{target} = next{target};" for target, _ in moves)


class ElementsEngine:
    """A `stepped` one runs simulations, and any other runs `plan.map`."""

    def __init__(self, program: TaskProgram, wiring: Wiring, gpu: Gpu, *, stepped: bool) -> None:
        self.program, self.wiring, self.gpu = program, wiring, gpu
        fused = is_fused(program, wiring)
        self._waits = program.may_fail or stepped or not fused
        self._given = np.zeros((len(program.defaults), 2), "i8")
        image = loading.loaded(build(program, wiring, gpu.arch, stepped=stepped).cubin, gpu.index)
        with setting_up(gpu.index):
            kept = None if fused else np.concatenate([wiring.outputs, wiring.feeds])
            table = tables.arrange(program, 1, kept)
            self._job = GpuJob(table, wiring, gpu, narrow=False)
            self._kernel = self._function(image)
            self._blocks = 4 * resident_blocks(self._kernel.handle, _THREADS) * gpu.sms
        # The words that each thread needs, by the field that points at them.
        self._scratch = {
            "values": 0 if fused else table.home_count - program.first_input,
            "carried": len(program.defaults) * (stepped and not fused),
            "lists": program.memory.list_words,
        }
        if words := sum(self._scratch.values()):
            room = _MAX_SCRATCH_WORDS // (words * _THREADS)
            self._blocks = max(min(self._blocks // 4, room), 1)

    def _function(self, image: images.Image) -> Function:
        formats = JOB_FORMAT, f"{self._given.nbytes * _is_inline(self.program)}s"
        return Function(image.function("run", self.gpu.index), formats, (_THREADS,), owner=image)

    @cached_property
    def _locating_kernel(self) -> Function:
        built = build(self.program, self.wiring, self.gpu.arch, stepped=True, locating=True)
        image = loading.loaded(built.cubin, self.gpu.index)
        with setting_up(self.gpu.index):
            return self._function(image)

    def sweep(
        self,
        inputs: np.ndarray,
        columns: Mapping[int, Any],
        results: Any,
        steps: int,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        """On CuPy's current stream. `columns` holds the words of the inputs that vary, and
        `results` is by output, then by kept step, then by element. With the `shape` of simulations,
        an error names one and its step.
        """
        cupy, job, (_, kept, size) = self.gpu.xp, self._job, results.shape
        stream = cupy.cuda.get_current_stream().ptr
        self._given[:, 0], self._given[:, 1] = 0, inputs
        for place, column in columns.items():
            self._given[place] = column.data.ptr, column.shape[-1] > 1
        given = 0 if _is_inline(self.program) else uploaded(self._given, stream)
        blocks = min(-(-size // _THREADS), self._blocks)
        scratch = {
            name: words and cupy.empty(words * blocks * _THREADS, "i8")
            for name, words in self._scratch.items()
        }
        job.set(given=given, history=results, elements=size, **scratch)
        job.set(steps=steps, first_kept=steps - kept)

        def run(kernel: Function) -> None:
            if self.program.recursive:
                job.make_stack(kernel)
            job.launch(kernel, blocks, self._given.tobytes())
            lifetimes.keep(stream, self)
            if self._waits and not streams.is_capturing(stream):
                job.complete(stream, long=True)

        try:
            run(self._kernel)
        except GraphError as error:
            if shape is None:
                raise
            raise job.located(error, lambda: run(self._locating_kernel), shape) from None
        finally:
            job.set(given=0, history=0, **dict.fromkeys(scratch, 0))
            if job.report[0]:  # now, since a captured graph may be the next to run the kernel
                job.clear()
                streams.finish(stream)
