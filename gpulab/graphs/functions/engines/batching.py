"""The cpu engine's batches, each some neighbouring tasks of one op, and which wait for which."""

from dataclasses import dataclass

import numpy as np

from gpulab.graphs.functions.program import TaskProgram

_SMALL_BATCHES = 8  # for each task that may be long, about this many batches of the others


def table(
    program: TaskProgram, alone: np.ndarray, size: int = 0, *, lanes: bool = False
) -> np.ndarray:
    """The batches, as the rows that `cpu_loops` reads.

    A task that is `alone` shares no batch, and no batch has more than `size` tasks, if that is
    given. With `lanes`, the rows point at the code for several elements at once.
    """
    numbers = program.op_numbers
    cuts = (np.diff(numbers, prepend=-1) != 0) | alone
    if size:
        cuts[::size] = True
    firsts = np.flatnonzero(cuts)
    loops = (op.cpu_loop_of_lanes if lanes else op.cpu_loop for op in program.ops)
    addresses = np.array([loop.address for loop in loops], "i8")
    return np.column_stack(
        [addresses[numbers[firsts]], firsts, np.diff(firsts, append=len(numbers))]
    )


@dataclass(frozen=True)
class BatchGraph:
    """Batch `b` waits for `needs[b]` others, and `followers[starts[b] : starts[b + 1]]` for it."""

    batches: np.ndarray
    needs: np.ndarray
    starts: np.ndarray
    followers: np.ndarray

    @classmethod
    def of(cls, program: TaskProgram, long: np.ndarray) -> "BatchGraph":
        """Each task that may be `long` is alone. The others are in small batches, so that they hold
        up few long ones, but in few enough to cost little beside those.
        """
        size = -(-len(long) // (_SMALL_BATCHES * int(np.count_nonzero(long))))
        batches, dag = table(program, long, size), program.dag
        count = len(batches)
        rows = np.repeat(np.arange(count), batches[:, 2])
        sources, targets = np.divmod(
            np.unique(rows[dag.sources] * count + rows[dag.targets]), count
        )
        sources, targets = sources[sources != targets], targets[sources != targets]
        needs = np.bincount(targets, minlength=count)
        return cls(batches, needs, np.searchsorted(sources, np.arange(count + 1)), targets)
