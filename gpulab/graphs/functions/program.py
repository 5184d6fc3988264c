"""A graph of functions as tables, which every engine runs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpulab.errors import Error, GraphError, Location
from gpulab.graphs import runs
from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.functions.arrays import Fetch
from gpulab.graphs.functions.ops import TaskOp
from gpulab.graphs.functions.values import Decoder, leaves, mapped

# Why a run ended early. A STALLED task ran past the timeout, a STARVED one never got its arguments,
# and an OVERFLOWED one filled its stack. tasks.cu has the same numbers.
RAISED, STALLED, INTERRUPTED, STARVED, OVERFLOWED = 1, 2, 3, 4, 5


@dataclass(frozen=True, eq=False)
class ArrayMemory:
    """What the arrays that tasks take need. An engine adds addresses to these constants' slots."""

    pool: np.ndarray  # the words of all constant arrays
    pool_slots: np.ndarray  # each holds an offset into them, in bytes
    list_words: int  # the room that each copy of the graph needs for its long lists
    list_slot: int  # for that room's address, or 0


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
    memory: ArrayMemory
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

    def constants_at(self, pool: int, lists: int) -> np.ndarray:
        """With the addresses that an engine has given to `memory`."""
        constants = self.constants.copy()
        constants[self.memory.pool_slots] += pool
        constants[self.memory.list_slot] = lists if self.memory.list_slot else 0
        return constants

    def slots(self, value: Any) -> np.ndarray:
        return self.renumbered[np.array(leaves(value), int)]

    def form(self, value: Any) -> Any:
        return mapped(self.kinds.__getitem__, value)

    def op(self, task: int) -> TaskOp:
        return self.ops[self.op_numbers[task]]

    def result(self, task: int, words: np.ndarray) -> Any:
        op = self.op(task)
        return Decoder(op.result).scalars(np.ascontiguousarray(words[: len(op.writes)]))

    def failure(self, cause: int, task: int, arguments: np.ndarray, fetch: Fetch) -> GraphError:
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
        scalars = Decoder(op.reads).scalars(words)
        args, keywords = op.split(scalars, lambda kind, own: kind.python_value(own, fetch))
        given = (*args, *keywords.values())
        shown = " ".join(brief(given).split()) if op.arrays else given
        head = f"The run ended at {self.dag.describe(task)}, which was given {shown}"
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


def in_step(error: Error, step: int, element: int, shape: tuple[int, ...]) -> GraphError:
    """The error of a run, with its place among simulations of that shape. `element` is flat."""
    index = tuple(map(int, np.unravel_index(element, shape))) if shape else ()
    which = f" of simulation {index[0] if len(index) == 1 else index}" if index else ""
    message = error.message[0].lower() + error.message[1:]
    return GraphError(f"In step {step}{which}, {message}", error.location)


@dataclass(frozen=True, eq=False)
class Wiring:
    """What a run reads out after each step: its outputs' slots, and the next value of each input.

    `streamed` has the places of the inputs that take their values from streams instead.
    """

    outputs: np.ndarray
    feeds: np.ndarray
    streamed: np.ndarray = field(default_factory=lambda: np.zeros(0, "i4"))

    def sources(self, homes: np.ndarray | None = None) -> np.ndarray:
        """For each input, where its feed lives, or `~n` if it takes stream `n`."""
        found = self.feeds.copy() if homes is None else homes[self.feeds]
        found[self.streamed] = ~np.arange(len(self.streamed))
        return found

    def moves(self, first_input: int) -> np.ndarray:
        """A row for each input that something else feeds: its slot, and that one's."""
        pairs = np.column_stack([np.arange(len(self.feeds)) + first_input, self.feeds])
        return pairs[pairs[:, 0] != pairs[:, 1]]
