"""Estimates of a step's time on each engine and scheme, from the graph's shape.

The constants were fitted to an H200 and its host. They choose between ways to run, and are never
reported as measurements.
"""

from dataclasses import dataclass

import numpy as np

from gpulab.graphs.functions.program import TaskProgram

LAUNCH_NS = 20_000  # what a launch and the wait for it cost beyond a call on the CPU

_CPU_TASK_NS = 1.0
_CPU_BATCH_NS = 6.0
_THREAD_SLOWDOWN = 8  # a GPU's thread against a CPU's
_BUSY_LANES = 256  # the threads that an SM runs before they slow one another


@dataclass(frozen=True)
class Scheme:
    """How the persistent engine runs a graph.

    "levels" is one block of `lanes` threads, with a barrier after each round of tasks, and its
    values in shared memory if `shared`. "dataflow" is all blocks, where a task waits for its
    arguments.
    """

    name: str
    lanes: int
    shared: bool = False

    def __str__(self) -> str:
        if self.name == "dataflow":
            return "dataflow across all SMs"
        memory = "shared" if self.shared else "global"
        return f"one block of {self.lanes} thread{'s' * (self.lanes > 1)}, in {memory} memory"


DATAFLOW = Scheme("dataflow", 32)


def rounds(program: TaskProgram, lanes: int) -> np.ndarray:
    """For each level, how many times `lanes` threads must take a task."""
    return -(-program.dag.widths // lanes)


def cpu_ns(program: TaskProgram) -> float:
    batches = np.count_nonzero(np.diff(program.op_numbers))
    return len(program.dag) * _CPU_TASK_NS + batches * _CPU_BATCH_NS + program.work_ns.sum() + 10


def gpu_ns(program: TaskProgram, scheme: Scheme, sms: int) -> float:
    count, depth = len(program.dag), program.dag.depth
    latency = _THREAD_SLOWDOWN * program.work_ns.sum() / max(count, 1)
    # A warp runs its different ops one after another.
    groups = max(
        int(np.count_nonzero(np.diff(program.op_numbers) | np.diff(program.dag.levels))), depth
    )
    warps = max(int(rounds(program, min(scheme.lanes, 32)).sum()), 1)
    latency = (latency + 10) * min(1 + (groups - depth) / warps, scheme.lanes) - 10
    if scheme.name == "dataflow":
        return 2000 + depth * (700 + latency) + count * (4 + latency / _BUSY_LANES) / sms
    barrier, task = (58, 0.36) if scheme.shared else (80, 1.4)
    each = barrier + scheme.lanes * task + latency * max(scheme.lanes / _BUSY_LANES, 1)
    return 300 + float(rounds(program, scheme.lanes).sum()) * each


def schemes(program: TaskProgram, sms: int) -> list[tuple[float, Scheme]]:
    """Each scheme with its estimate, fastest first."""
    options = [DATAFLOW] + [
        Scheme("levels", lanes, shared)
        for lanes in (1, 4, 32, 64, 128, 256, 512, 1024)
        for shared in (True, False)
        # Idle lanes take room in the tables.
        if rounds(program, lanes).sum() * lanes < 8 * len(program.dag) + 2**20
    ]
    return sorted(((gpu_ns(program, each, sms), each) for each in options), key=lambda x: x[0])
