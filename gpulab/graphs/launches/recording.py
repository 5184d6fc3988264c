"""Which recorded launches must wait for which."""

import re
import sys
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

from gpulab.graphs.dag import Dag, brief
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call

MAX_LAUNCHES = 65_536
NO_INPUTS = "Recorded launches take no inputs. Write into their arrays instead."
_MAX_OVERLAP_WORK = 100_000

is_recording: ContextVar[bool] = ContextVar("is_recording", default=False)


@dataclass(eq=False)
class _Accessed:
    """Some elements in memory, and the launches that have had them as an argument."""

    layout: np.ndarray
    overlapping: list["_Accessed"] = field(default_factory=list)
    users: list[int] = field(default_factory=list)
    writers: list[int] = field(default_factory=list)


class _Views:
    def __init__(self, capacity: int) -> None:
        self._known: dict[tuple, _Accessed] = {}
        self._views: list[_Accessed] = []
        self._first, self._end = np.zeros((2, capacity), "u8")

    def find(self, array: Array) -> _Accessed:
        key = array.address, array.shape, array.strides, array.dtype.itemsize
        if key not in self._known:
            view = self._known[key] = _Accessed(_layout(array))
            count = len(self._views)
            near = (self._first[:count] < array.end) & (self._end[:count] > array.address)
            for other in map(self._views.__getitem__, np.flatnonzero(near)):
                if _overlap(view.layout, other.layout):
                    view.overlapping.append(other)
                    other.overlapping.append(view)
            view.overlapping.append(view)
            self._views.append(view)
            self._first[count], self._end[count] = array.address, array.end
        return self._known[key]


def _layout(array: Array) -> np.ndarray:
    """For NumPy's exact test of overlap. The address may be a GPU's: nothing reads through it."""
    size = array.dtype.itemsize
    interface = {
        "data": (array.address, True),
        "shape": array.shape,
        "strides": tuple(stride * size for stride in array.strides),
        "typestr": f"<u{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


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


def launch_dag(calls: Sequence[Call], keys: Sequence[Hashable]) -> Dag:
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
    return replace(dag, arguments=_arguments(calls))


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
