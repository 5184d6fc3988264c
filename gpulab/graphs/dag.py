"""Which task waits for which, as arrays."""

import re
import reprlib
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def brief(value: object) -> str:
    return re.sub(r" at 0x\w+>", ">", _BRIEF.repr(value))


@dataclass(frozen=True, eq=False)
class Dag:
    """Tasks are numbered so that each comes after all that it waits for.

    Task `t` calls `names[functions[t]]`, and waits for `sources[starts[t] : starts[t + 1]]`.
    """

    keys: Sequence[Hashable]
    names: Sequence[str]
    functions: np.ndarray
    starts: np.ndarray
    sources: np.ndarray
    levels: np.ndarray  # the number of tasks on the longest path that leads to each
    arguments: Sequence[str] = ()  # of each recorded launch, in words

    @classmethod
    def of(
        cls, keys: Sequence[Hashable], names: Sequence[str], waits: Sequence[Collection[int]]
    ) -> "Dag":
        """From each task's key, its function's name and the tasks that it waits for."""
        numbers: dict[str, int] = {}
        functions = [numbers.setdefault(name, len(numbers)) for name in names]
        levels: list[int] = []
        for sources in waits:
            levels.append(1 + max(map(levels.__getitem__, sources), default=-1))
        return cls(
            keys,
            list(numbers),
            np.array(functions, "i4"),
            np.cumsum([0, *map(len, waits)]),
            np.fromiter(chain.from_iterable(waits), "i4"),
            np.array(levels, "i4"),
        )

    def __len__(self) -> int:
        return len(self.levels)

    @cached_property
    def widths(self) -> np.ndarray:
        return np.bincount(self.levels)

    @cached_property
    def targets(self) -> np.ndarray:
        """The task that waits, for each entry of `sources`."""
        return np.repeat(np.arange(len(self), dtype="i4"), np.diff(self.starts))

    @property
    def depth(self) -> int:
        return len(self.widths)

    @property
    def width(self) -> int:
        return int(self.widths.max(initial=0))

    @property
    def parallelism(self) -> float:
        return len(self) / max(self.depth, 1)

    def name(self, task: int) -> str:
        return self.names[self.functions[task]]

    def describe(self, task: int) -> str:
        return f"task {brief(self.keys[task])} ({self.name(task)})"

    def __str__(self) -> str:
        return (
            f"{len(self):,} task{'s' * (len(self) != 1)}, depth {self.depth:,}, "
            f"width {self.width:,}, parallelism {self.parallelism:,.1f}"
        )
