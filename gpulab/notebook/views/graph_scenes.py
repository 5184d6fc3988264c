"""What the graph view draws, at a level of detail that keeps it small at any size of graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.launches.recording import LaunchDag
from gpulab.graphs.trace import NEVER, Trace, packed
from gpulab.notebook.views.graph_layout import layout_of

MAX_MARKS = 2500
COLOURS = (
    "#3b8bd9", "#f28e2b", "#3fa66b", "#a872d1", "#2bb3b8",
    "#d9b32b", "#e377b0", "#9c7a5b", "#8bb83a", "#8a93a3",
)  # fmt: skip
# A mark's flags. extension/src/widgets/graph/state.ts has the same.
ANCESTOR, CRITICAL, FAILED, SELECTED = 1, 2, 4, 8

_MAX_EDGES = 5000
_GRID = 40, 36
_BINS = 240


def colour_numbers(dag: Dag) -> np.ndarray:
    """Each task's colour. The functions past the ninth share the last colour."""
    return np.minimum(dag.functions, len(COLOURS) - 1)


def ancestors(dag: Dag, task: int) -> np.ndarray:
    """A mask of the task and all that it waits for."""
    starts, sources = dag.starts.tolist(), dag.sources.tolist()
    found, pending = bytearray(len(dag)), [task]
    while pending:
        if not found[task := pending.pop()]:
            found[task] = True
            pending += sources[starts[task] : starts[task + 1]]
    return np.frombuffer(found, bool)


@dataclass(frozen=True)
class Times:
    """A trace's times as floats, where what has not happened is infinity. `now` ends the axis."""

    trace: Trace
    now: float

    @cached_property
    def start(self) -> np.ndarray:
        return np.where(self.trace.start_ns == NEVER, np.inf, self.trace.start_ns)

    @cached_property
    def end(self) -> np.ndarray:
        return np.where(self.trace.end_ns == NEVER, np.inf, self.trace.end_ns)

    @cached_property
    def ready(self) -> np.ndarray:
        dag, ready = self.trace.dag, np.zeros(len(self.trace.dag))
        if len(waiting := np.flatnonzero(np.diff(dag.starts))):
            ready[waiting] = np.maximum.reduceat(self.end[dag.sources], dag.starts[waiting])
        return ready


class DagScene:
    """The tasks inside a window `(left, right, top, bottom)`, or if they are many, groups of them."""

    def __init__(self, dag: Dag, window: tuple[float, ...]) -> None:
        self.dag, self.layout = dag, layout_of(dag)
        left, right, top, bottom = window
        x, y = self.layout.x, self.layout.y
        self._inside = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
        self.tasks = np.flatnonzero(self._inside)
        self.grouped = len(self.tasks) > MAX_MARKS
        self._firsts = np.arange(len(self.tasks))
        self.x, self.y, self.size = x[self.tasks], y[self.tasks], self.layout.pitch
        if self.grouped:
            # A cell holds a whole number of layers, or some would look denser than they are.
            spans = zip((right - left, bottom - top), _GRID, self.layout.pitch, strict=True)
            width, height = (np.ceil(span / count / pitch) * pitch for span, count, pitch in spans)
            column, row = (self.x // width).astype(int), (self.y // height).astype(int)
            cells = (column - column.min()) * (np.ptp(row) + 1) + row - row.min()
            order = np.argsort(cells.astype("u2"), kind="stable")
            self.tasks = self.tasks[order]
            self._firsts = np.flatnonzero(np.diff(cells[order], prepend=-1))
            self.x = (column[order][self._firsts] + 0.5) * width
            self.y = (row[order][self._firsts] + 0.5) * height
            self.size = width, height

    def each(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        return (
            combine.reduceat(values[self.tasks], self._firsts)
            if self.grouped
            else values[self.tasks]
        )

    @cached_property
    def counts(self) -> np.ndarray:
        return np.diff(self._firsts, append=len(self.tasks))

    @cached_property
    def mixes(self) -> np.ndarray:
        """For each mark, the share of its tasks that has each colour."""
        marks = np.repeat(np.arange(len(self.counts)), self.counts)
        votes = np.bincount(
            marks * len(COLOURS) + colour_numbers(self.dag)[self.tasks],
            minlength=len(self.counts) * len(COLOURS),
        )
        return votes.reshape(-1, len(COLOURS)) / self.counts[:, None]

    @cached_property
    def edges(self) -> np.ndarray:
        """Numbers of the graph's edges that touch the tasks that are drawn: all, or an even share."""
        if self.grouped:
            return np.zeros(0, int)
        found = np.flatnonzero(self._inside[self.dag.sources] | self._inside[self.dag.targets])
        return found[:: -(-len(found) // _MAX_EDGES) or 1]

    @property
    def lines(self) -> np.ndarray:
        ends = self.dag.sources[self.edges], self.dag.targets[self.edges]
        return np.column_stack(
            [axis[end] for end in ends for axis in (self.layout.x, self.layout.y)]
        )

    @cached_property
    def parts(self) -> list[int]:
        """For each mark, how many launches were merged into it, or 0."""
        mergers = self.dag.mergers if isinstance(self.dag, LaunchDag) else {}
        if self.grouped or not mergers:
            return []
        return [
            len(mergers[task].kernels) if task in mergers else 0 for task in self.tasks.tolist()
        ]

    @cached_property
    def refusals(self) -> list[str]:
        """For each edge that is drawn, why fusion has left it. There are none with no fusion."""
        given = self.dag.refusals if isinstance(self.dag, LaunchDag) else ()
        return [given[edge] for edge in self.edges] if given else []

    def shape(self) -> dict:
        tasks = self.tasks[self._firsts]
        reasons = {why: number for number, why in enumerate(dict.fromkeys(self.refusals))}
        return {
            "grouped": self.grouped,
            "size": list(map(float, self.size)),
            "x": _bytes(self.x, "f4"),
            "y": _bytes(self.y, "f4"),
            "count": _bytes(self.counts, "i4"),
            "task": _bytes(tasks, "i4"),
            "function": _bytes(self.dag.functions[tasks], "i4"),
            "mix": _bytes(self.mixes * 255 if self.grouped else [], "u1"),
            "lines": _bytes(self.lines, "f4"),
            "parts": _bytes(self.parts, "u1"),
            "reasons": list(reasons),
            "reason": _bytes([reasons[why] for why in self.refusals], "i4"),
            "keys": [] if self.grouped else [brief(self.dag.keys[task])[:40] for task in tasks],
        }

    def marks(self, flags: np.ndarray, path_before: np.ndarray) -> dict:
        """`path_before` holds the task before each on the critical path."""
        sources, targets = self.dag.sources[self.edges], self.dag.targets[self.edges]
        lines = flags[targets] & ANCESTOR | (path_before[targets] == sources) * CRITICAL
        return {
            "flags": _bytes(self.each(np.bitwise_or, flags), "u1"),
            "lines": _bytes(lines, "u1"),
        }

    def states(self, times: Times) -> dict:
        """A group runs from its first task's start to its last one's end."""
        return {
            "ready": _bytes(self.each(np.minimum, times.ready), "f8"),
            "start": _bytes(self.each(np.minimum, times.start), "f8"),
            "end": _bytes(self.each(np.maximum, times.end), "f8"),
        }


class Timeline:
    """The tasks that ran in a period, as bars, or if they are many, as each lane's density."""

    def __init__(self, times: Times, period: tuple[float, float]) -> None:
        self.times, trace = times, times.trace
        self.period = first, last = period
        self.tasks = np.flatnonzero((times.start <= last) & (times.end >= first))
        self.workers = np.flatnonzero(np.bincount(trace.worker + 1)[1:])
        self.lanes = np.searchsorted(self.workers, trace.worker[self.tasks])
        self.start = times.start[self.tasks]
        self.end = np.minimum(times.end[self.tasks], times.now)
        self.grouped = len(self.tasks) > MAX_MARKS

    def _bins(self, moments: np.ndarray) -> np.ndarray:
        first, last = self.period
        return np.clip((moments - first) / (last - first) * _BINS, 0, _BINS)

    @cached_property
    def busy(self) -> np.ndarray:
        """The mean number of running tasks, by lane and by bin of time."""
        shape = max(len(self.workers), 1), _BINS + 1
        busy = np.zeros(shape)
        for sign, moments in ((1, self._bins(self.start)), (-1, self._bins(self.end))):
            cells = self.lanes * shape[1] + moments.astype(int)
            counts, late = (
                np.bincount(cells, w, busy.size).reshape(shape) for w in (None, moments % 1)
            )
            busy += sign * (counts.cumsum(axis=1) - late)
        return busy[:, :_BINS].clip(0)

    @cached_property
    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Each bar's top and height, in lanes. The tasks that an SM runs at once share its lane."""
        tops, heights = self.lanes.astype(float), np.ones(len(self.tasks))
        if self.times.trace.capacity > len(self.workers):
            for lane in np.unique(self.lanes):
                own = self.lanes == lane
                places = packed(self.start[own], np.maximum(self.end[own], self.start[own] + 1))
                heights[own] = 1 / (places.max() + 1)
                tops[own] += places * heights[own]
        return tops, heights

    def scene(self, flags: np.ndarray) -> dict:
        trace, end = self.times.trace, self.times.end
        ends = (end[end < np.inf] * (1000 / self.times.now)).astype(int)
        common = {
            "grouped": self.grouped,
            "period": list(self.period),
            "lanes": [f"{trace.worker_kind} {worker}" for worker in self.workers],
            "capacity": trace.capacity,
            "running": _bytes(self.busy.sum(axis=0), "f4"),
            "done": _bytes(np.bincount(ends, minlength=1001).cumsum(), "i4"),
        }
        if self.grouped:
            marked = np.flatnonzero(flags[self.tasks])
            cells = np.zeros(self.busy.shape, "u1")
            bins = self._bins(self.start[marked]).astype(int).clip(max=_BINS - 1)
            np.bitwise_or.at(cells, (self.lanes[marked], bins), flags[self.tasks[marked]])
            density = np.ceil(self.busy / max(self.busy.max(), 1e-9) * 255).clip(max=255)
            return common | {"density": _bytes(density, "u1"), "flags": _bytes(cells, "u1")}
        return common | {
            "task": _bytes(self.tasks, "i4"),
            "function": _bytes(trace.dag.functions[self.tasks], "i4"),
            "start": _bytes(self.start, "f8"),
            "end": _bytes(self.end, "f8"),
            "top": _bytes(self.rows[0], "f4"),
            "height": _bytes(self.rows[1], "f4"),
            "flags": _bytes(flags[self.tasks], "u1"),
        }


def _bytes(values: object, dtype: str) -> dict:
    return {"dtype": dtype, "bytes": np.asarray(values).astype(f"<{dtype}").tobytes()}
