"""Which recorded launches must wait for which."""

import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import ref

import numpy as np

from gpulab.derive.fusion.extents import Extent
from gpulab.graphs.dag import Dag, brief
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call

MAX_LAUNCHES = 65_536
NO_INPUTS = "Recorded launches take no inputs. Write into their arrays instead."

is_recording: ContextVar[bool] = ContextVar("is_recording", default=False)


class Merger(NamedTuple):
    """The names of the kernels that a launch was made from, and how it was timed beside them."""

    kernels: tuple[str, ...]
    timed: str


class WeakCalls:
    """Weak references to a graph's calls, so that a trace keeps no array alive.

    A pickled copy is empty.
    """

    def __init__(self, calls: Sequence[Call] = ()) -> None:
        self._calls = list(map(ref, calls))

    def __reduce__(self) -> tuple[type, tuple]:
        return WeakCalls, ()

    def get(self, task: int) -> Call | None:
        return self._calls[task]() if self._calls else None


@dataclass(frozen=True, eq=False)
class LaunchDag(Dag):
    """After fusion, `refusals` says for each entry of `sources` why its two launches stay apart."""

    calls: WeakCalls = field(default_factory=WeakCalls)
    mergers: Mapping[int, Merger] = field(default_factory=dict)
    refusals: Sequence[str] = ()

    def refusal_sentences(self, called: Callable[[int], str]) -> Iterator[str]:
        """Why each edge's launches weren't merged. `called` gives a launch's name by its number."""
        for a, b, why in zip(self.sources, self.targets, self.refusals, strict=False):
            yield f"{called(int(a))} and {called(int(b))} stay apart: {why}."


@dataclass(eq=False)
class _Accessed:
    """Some elements in memory, and the launches that have had them as an argument."""

    extent: Extent
    overlapping: list["_Accessed"] = field(default_factory=list)
    users: list[int] = field(default_factory=list)
    writers: list[int] = field(default_factory=list)


class _Views:
    """Keeps one `_Accessed` for each distinct view of memory, linked to those that it overlaps."""

    def __init__(self, capacity: int) -> None:
        self._known: dict[tuple, _Accessed] = {}
        self._views: list[_Accessed] = []
        self._first, self._end = np.zeros((2, capacity), "u8")

    def find(self, array: Array) -> _Accessed:
        key = array.address, array.shape, array.strides, array.dtype.itemsize
        if key not in self._known:
            view = self._known[key] = _Accessed(Extent.of(array))
            count = len(self._views)
            near = (self._first[:count] < array.end) & (self._end[:count] > array.address)
            for other in map(self._views.__getitem__, np.flatnonzero(near)):
                if view.extent.overlaps(other.extent):
                    view.overlapping.append(other)
                    other.overlapping.append(view)
            view.overlapping.append(view)
            self._views.append(view)
            self._first[count], self._end[count] = array.address, array.end
        return self._known[key]


def conflicts(calls: Sequence[Call], *, every: bool = True) -> list[set[int]]:
    """For each call, the earlier ones that share elements with it, where either writes them.

    Without `every`, many that follow from the others are left out, and the work stays linear.
    """
    views, found = _Views(sum(len(call.arrays) for call in calls)), []
    barriers: list[int] = []
    for key, call in enumerate(calls):
        written = call.effects().written
        used = [(views.find(array), array in written) for array in call.arrays if array.size]
        earlier: set[int] = set()
        for view, writes in used:
            for other in view.overlapping:
                earlier.update(other.users if writes else other.writers)
        if call.hidden_effects():  # it may touch anything, so no launch may pass it
            earlier.update(range(barriers[-1] if barriers and not every else 0, key))
            barriers.append(key)
        else:
            earlier.update(barriers if every else barriers[-1:])
        for view, writes in used:
            if writes and not every:
                view.users, view.writers = [], []
            view.users.append(key)
            if writes:
                view.writers.append(key)
        found.append(earlier)
    return found


def launch_dag(calls: Sequence[Call], keys: Sequence[Hashable]) -> LaunchDag:
    """With only the edges that no path of other edges implies."""
    ancestors: list[int] = []  # each is a set of tasks, as bits
    waits: list[list[int]] = []
    for earlier in conflicts(calls, every=False):
        reached, direct = 0, []
        for source in sorted(earlier, reverse=True):
            if not reached >> source & 1:
                direct.append(source)
                reached |= ancestors[source] | 1 << source
        ancestors.append(reached)
        waits.append(direct[::-1])
    dag = Dag.of(keys, [call.kernel.__name__ for call in calls], waits)
    edges = dag.keys, dag.names, dag.functions, dag.starts, dag.sources, dag.levels
    return LaunchDag(*edges, _arguments(calls), WeakCalls(calls))


def _arguments(calls: Sequence[Call]) -> list[str]:
    """As text, so that a trace keeps no array alive. An array has one number in all the launches."""
    numbers: dict[tuple, int] = {}
    texts = []
    for call in calls:
        words = {}
        for array in call.arrays:
            number = numbers.setdefault(
                (array.address, array.shape, array.strides), len(numbers) + 1
            )
            words[array.name] = f"array {number}, {array.dtype.name}{list(array.shape)}"
        # An array in a list or a dataclass has a name like `xs[0]` or `p.x`.
        holders = {re.split(r"[.\[]", name)[0] for name in words}
        words |= {name: brief(value) for name, value in call.args.items() if name not in holders}
        lines = [f"grid {tuple(call.grid)}", *(f"{name} = {text}" for name, text in words.items())]
        if hidden := call.hidden_effects():
            lines.append(f"It keeps its place among all the launches, since it {hidden}.")
        texts.append(sys.intern("\n".join(lines)))
    return texts
