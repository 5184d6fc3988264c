"""Places the tasks of a graph in the unit square: in layers from left to right, with few crossings."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from gpulab.graphs.dag import Dag

_MAX_PASSES = 256
_ASPECT = 1.6
_MAX_UNFOLDED_DEPTH = 48


@dataclass(frozen=True)
class Positions:
    """`pitch` is the least distance between neighbours along x and y."""

    x: np.ndarray
    y: np.ndarray
    pitch: tuple[float, float]
    rows: int


_layouts: WeakKeyDictionary[Dag, Positions] = WeakKeyDictionary()


def layout_of(dag: Dag) -> Positions:
    if dag not in _layouts:
        _layouts[dag] = _folded(dag, _heights(dag))
    return _layouts[dag]


def _heights(dag: Dag) -> np.ndarray:
    widths, levels = dag.widths[dag.levels], dag.levels
    if dag.width <= 1:
        return np.full(len(dag), 0.5)
    spread = np.empty(len(dag))
    _rank(dag, np.arange(len(dag)), np.zeros(len(dag)), spread)
    passes = levels % _MAX_PASSES
    up, down = (dag.sources, dag.targets, -1), (dag.targets, dag.sources, 1)
    sweeps = [_sweep(passes, *direction) for direction in (up, down)]
    for sweep in sweeps * (2 if len(dag) < 50_000 else 1):
        for tasks, movers, anchors in sweep:
            # Each task moves to the mean height of its neighbours on one side.
            pulls = np.bincount(movers, spread[anchors], len(tasks)) + 1e-6 * spread[tasks]
            _rank(dag, tasks, pulls / (np.bincount(movers, minlength=len(tasks)) + 1e-6), spread)
    # A tree reads best with each layer at full height, and a wavefront with even steps.
    centred = 0.5 + (spread - 0.5) * widths / dag.width
    return min(centred, spread, key=lambda y: np.square(y[dag.sources] - y[dag.targets]).sum())


def _sweep(
    passes: np.ndarray, movers: np.ndarray, anchors: np.ndarray, direction: int
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each pass: its tasks, and the two ends of their edges, the first as an index into them.

    A pass takes one layer, or in a deep graph several that are far apart.
    """
    groups = []
    for keys in (passes, passes[movers]):
        ends = np.cumsum(np.bincount(keys, minlength=passes.max() + 1))
        groups.append(np.split(np.argsort(keys.astype("u1"), kind="stable"), ends[:-1]))
    return [
        (tasks, np.searchsorted(tasks, movers[edges]), anchors[edges])
        for tasks, edges in zip(*groups, strict=True)
    ][::direction]


def _rank(dag: Dag, tasks: np.ndarray, wishes: np.ndarray, heights: np.ndarray) -> None:
    """Spreads whole layers evenly, in the order of the heights that their tasks wish for."""
    tasks = tasks[np.argsort(2.0 * dag.levels[tasks] + wishes, kind="stable")]
    levels = dag.levels[tasks]
    ranks = np.arange(len(tasks)) - np.searchsorted(levels, levels)
    heights[tasks] = (ranks + 0.5) / dag.widths[levels]


def _folded(dag: Dag, heights: np.ndarray) -> Positions:
    """A long, thin graph winds down the square in rows."""
    depth, width = max(dag.depth, 1), max(dag.width, 1)
    rows = max(round((depth / (width + 1) / _ASPECT) ** 0.5), 1)
    if depth <= _MAX_UNFOLDED_DEPTH:
        rows = 1
    columns = -(-depth // rows)
    rows, filled = -(-depth // columns), 1.0 if rows == 1 else width / (width + 1)
    row, column = np.divmod(dag.levels, columns)
    x = (np.where(row % 2, columns - 1 - column, column) + 0.5) / columns
    y = (row + 0.5 + (heights - 0.5) * filled) / rows
    return Positions(x, y, (1 / columns, filled / rows / width), rows)
