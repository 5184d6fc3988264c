"""A graph of functions as tables, which every engine runs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpulab.errors import GraphError, Location
from gpulab.graphs import runs
from gpulab.graphs.dag import Dag
from gpulab.graphs.functions.ops import TaskOp
from gpulab.graphs.functions.values import Decoder, leaves, mapped

# Why a run ended early. tasks.cu has the same numbers.
RAISED, STALLED, INTERRUPTED, STARVED, OVERFLOWED = 1, 2, 3, 4, 5


@dataclass(frozen=True, eq=False)
class TaskProgram:
    """Each scalar has a slot: first the constants, then the inputs, then the tasks' results.

    Slot 0 stands for no argument. Tasks come level by level, and within a level op by op.
    """

    dag: Dag
    ops: Sequence[TaskOp]
    op_numbers: np.ndarray  # for each task
    reads: np.ndarray  # a row of slots for each task
    writes: np.ndarray  # each task's first slot; one more entry ends the last task's
    constants: np.ndarray  # words
    defaults: np.ndarray  # the inputs' words, as the graph gives them
    timeout_s: float
    # Values hold slots as they were numbered while the graph was read.
    values: Mapping[Hashable, Any]
    kinds: Sequence[str]
    renumbered: np.ndarray

    @property
    def first_input(self) -> int:
        return len(self.constants)

    @property
    def first_result(self) -> int:
        return int(self.writes[0])

    @property
    def slot_count(self) -> int:
        return int(self.writes[-1])

    @cached_property
    def loops(self) -> bool:
        return any(op.loops for op in self.ops)

    @cached_property
    def recursive(self) -> bool:
        return any(op.recursive for op in self.ops)

    @cached_property
    def may_fail(self) -> bool:
        return any(op.may_fail for op in self.ops)

    @cached_property
    def work_ns(self) -> np.ndarray:
        """A guess at each task's time on a CPU."""
        return np.array([op.work_ns for op in self.ops])[self.op_numbers]

    def slots(self, value: Any) -> np.ndarray:
        return self.renumbered[np.array(leaves(value), int)]

    def form(self, value: Any) -> Any:
        return mapped(self.kinds.__getitem__, value)

    def op(self, task: int) -> TaskOp:
        return self.ops[self.op_numbers[task]]

    def result(self, task: int, words: np.ndarray) -> Any:
        op = self.op(task)
        return Decoder(op.result).scalars(np.ascontiguousarray(words[: len(op.writes)]))

    def failure(self, cause: int, task: int, arguments: np.ndarray) -> GraphError:
        """`arguments` holds the words that the task was given."""
        if cause == STALLED:
            return runs.stalled(self.dag, task, self.timeout_s)
        if cause == STARVED:
            return GraphError(
                f"The watchdog ended the run: {self.dag.describe(task)} never got its arguments."
            )
        # Compiled code reports only that it raised. Python, given the same numbers, says what.
        op = self.op(task)
        words = np.ascontiguousarray(arguments[: len(op.reads)])
        args, keywords = op.split(Decoder(op.reads).scalars(words))
        head = f"The run ended at {self.dag.describe(task)}, which was given {(*args, *keywords.values())}"
        try:
            getattr(op.function, "interpreted", op.function)(*args, **keywords)
        except Exception as error:
            frame: Any = error.__traceback__
            while frame.tb_next:
                frame = frame.tb_next
            location = Location(frame.tb_frame.f_code.co_filename, frame.tb_lineno)
            cause_text = f"{type(error).__name__}: {error}".removesuffix(": ")
            return GraphError(
                f"{head}: {cause_text}", None if location.file == __file__ else location
            )
        return GraphError(f"{head} and raised an exception.")


@dataclass(frozen=True, eq=False)
class Wiring:
    """What a run reads out after each step: its outputs' slots, and the next value of each input."""

    outputs: np.ndarray
    feeds: np.ndarray
