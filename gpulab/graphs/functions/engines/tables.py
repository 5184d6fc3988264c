"""A program as the records that tasks.cu reads, and the code that joins its ops to the kernels."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpulab import cache
from gpulab.backends.cuda import images, linking
from gpulab.callbacks import identities
from gpulab.errors import CompileError, GraphError
from gpulab.graphs.functions import costs, spec
from gpulab.graphs.functions.engines import placement
from gpulab.graphs.functions.program import TaskProgram
from gpulab.graphs.functions.values import BOOL, FLOAT, INT

_C_TYPES = {FLOAT: "double", INT: "word", BOOL: "bool"}
_CASTS = {FLOAT: "__longlong_as_double(in[{}])", INT: "in[{}]", BOOL: "in[{}] != 0"}


@dataclass(frozen=True)
class Table:
    """`positions` has each task's place among `rounds` of `lanes`, and `homes` each slot's."""

    program: TaskProgram
    lanes: int
    rounds: int
    positions: np.ndarray
    homes: np.ndarray

    @property
    def home_count(self) -> int:
        return int(self.homes.max()) + 1

    def records(self, *, narrow: bool) -> np.ndarray:
        """By round, then by 8-byte unit, then by lane, so that a warp's loads are adjacent."""
        program, results = self.program, max_results(self.program)
        dtype, units = np.dtype("u2" if narrow else "u4"), record_units(program, narrow=narrow)
        per_unit = 8 // dtype.itemsize
        rows = np.zeros((self.rounds * self.lanes, units * per_unit), dtype)
        slots = program.writes[:-1, None] + np.arange(results)
        slots[slots >= program.writes[1:, None]] = 0
        fields = [program.op_numbers[:, None] + 1, self.homes[slots], self.homes[program.reads]]
        rows[self.positions, : 1 + results + program.reads.shape[1]] = np.hstack(fields)
        by_lane = rows.view("u8").reshape(self.rounds, self.lanes, units)
        return np.ascontiguousarray(by_lane.transpose(0, 2, 1))

    def task_at(self, position: int) -> int:
        return int(np.argmin(np.abs(self.positions - position)))


def max_results(program: TaskProgram) -> int:
    return max((len(op.writes) for op in program.ops), default=1)


def record_units(program: TaskProgram, *, narrow: bool) -> int:
    return -(-(1 + max_results(program) + program.reads.shape[1]) // (4 if narrow else 2))


def arrange(program: TaskProgram, lanes: int, kept: np.ndarray | None) -> Table:
    """Deals the tasks out into rounds of `lanes`. No round spans two levels.

    If `kept` is given, each result's home is reused after its last read, except for those slots.
    """
    widths, levels = program.dag.widths, program.dag.levels
    rounds = costs.rounds(program, lanes)
    shifts = (np.cumsum(rounds) - rounds) * lanes - (np.cumsum(widths) - widths)
    positions = np.arange(len(levels)) + shifts[levels]
    homes = np.arange(program.slot_count, dtype="i4")
    if kept is not None:
        groups = np.cumsum(np.diff(levels, prepend=0) | np.diff(program.op_numbers, prepend=0) != 0)
        ends, banks = np.searchsorted(groups, groups, "right"), placement.BANKS if lanes > 32 else 1
        given = program.reads, program.writes, positions, ends, lanes, banks, kept
        order, homes = placement.place(*given)
        positions[order] = positions.copy()
    return Table(program, lanes, max(int(rounds.sum()), 1), positions, homes)


def _objects(program: TaskProgram, arch: str) -> list[bytes]:
    """Each op's LTO-IR. They are cached together: Numba's names are unique only in one process."""

    def key() -> str | None:
        keys = [op.key for op in program.ops]
        return cache.key("tasks", keys, arch, identities.gpu_compilers()) if all(keys) else None

    if (wanted := key()) and (stored := cache.load(wanted, private=True)):
        return [bytes.fromhex(each) for each in json.loads(stored)]
    objects = []
    for number, op in enumerate(program.ops):
        try:
            objects.append(op.ltoir(f"op_{number}", arch))
        except CompileError as error:
            task = int(np.argmax(program.op_numbers == number))
            raise GraphError(
                f"The GPU can't compile {program.dag.describe(task)}: {error.message}",
                error.location,
            ) from None
    if wanted:
        cache.store(wanted, json.dumps([each.hex() for each in objects]).encode(), private=True)
    return objects


def build(
    program: TaskProgram, arch: str, kernel: str, macros: dict[str, int], extra: Sequence[str] = ()
) -> images.Image:
    """A kernel's source, after tasks.cu and with the ops inlined. `extra` lines go between them."""
    macros = {
        "ARGUMENTS": program.reads.shape[1],
        "RESULTS": max_results(program),
        "LOOPS": program.loops,
        "RECURSIVE": program.recursive,
        "MAY_FAIL": program.may_fail,
        "LISTS": bool(program.memory.list_words),
        "STREAMS": False,
        "LOCATING": False,
        **macros,
    }
    with spec.uncollected():
        objects = _objects(program, arch)
    lines = [f"#define {name} {int(value)}" for name, value in macros.items()]
    lines.append(linking.packaged(__package__, "tasks.cu"))
    cases = []
    for number, op in enumerate(program.ops):
        symbol = f"op_{number}"
        types = "".join(f", {_C_TYPES[kind]}" for kind in op.reads)
        lines.append(f'extern "C" __device__ double {symbol}(double*, word*{types});')
        given = "".join(f", {_CASTS[kind].format(n)}" for n, kind in enumerate(op.reads))
        cases.append(f"case {number + 1}: return {symbol}((double*)out, out{given}) == 0;")
    lines += [
        "__device__ __forceinline__ bool apply(int op, const word* in, word* out) {",
        "switch (op) {",
        *cases,
        "default: return true; } }",
        *extra,
        kernel,
    ]
    # Without fused multiply-adds, each operation rounds as Python's does.
    flags = ["-dlto", "-rdc=true", "--fmad=false"]
    unit = linking.translate("\n".join(lines), arch, "graph.cu", (), flags)
    cubin = linking.link([unit.code, *objects], arch, lto=True, options=["-Xnvvm=-fma=0"])
    return images.Image(cubin, arch)
