"""Which block reads or writes which part of each array."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.sites import Site, Tiles
from gpulab.backends.cpu.tracing import trace, watch
from gpulab.errors import Location
from gpulab.frontend.grids import Grid, padded
from gpulab.measure.copies import Copy
from gpulab.runtime.arrays import Array
from gpulab.runtime.devices import host
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Op
from gpulab.tileir.effects import accesses

# A (start, stop) for each of the array's axes.
Box = tuple[tuple[int, int], ...]

MAX_BOXES = 512  # for one array, one block and one direction
_MAX_BLOCKS = 64  # listed for one element


@dataclass
class Touches:
    """The boxes of one array that a block reads and writes. If not `complete`, it has more."""

    reads: dict[Box, None] = field(default_factory=dict)
    writes: dict[Box, None] = field(default_factory=dict)
    complete: bool = True


def tile_shapes(call: TileCall) -> dict[str, tuple[int, ...]]:
    """The shape of the first tile that each array is cut into, along the array's own axes."""
    shapes: dict[str, tuple[int, ...]] = {}
    for op, targets in Parameters.of(call).targets.items():
        if view := op.attrs.get("view"):
            for buffer in targets:
                shapes.setdefault(buffer.name, tuple(view.steps[a] for a in np.argsort(view.order)))
    return shapes


def touches_of(call: TileCall, block: Grid, has_data: bool) -> tuple[dict[str, Touches], str]:
    """What one block touches, and a note if its addresses depend on the data."""
    known = accesses(call.program())
    found = {array.name: Touches() for array in call.arrays}

    def observe(op: Op, batch: Batch, site: Site) -> None:
        touches, boxes = found[site.buffer.name], _boxes(site)
        for kept, moves in ((touches.reads, known[op].reads), (touches.writes, known[op].writes)):
            for box in boxes if moves else ():
                if len(kept) < MAX_BOXES:
                    kept[box] = None
                touches.complete &= box in kept

    if not trace(padded(call.grid), Parameters.of(call), observe, block).unseen:
        return found, ""
    if not has_data:
        return found, "Some addresses depend on data that wasn't kept, and are left out."
    copy = Copy(call, to=host()).call
    watch(padded(call.grid), Parameters.of(copy), observe, block)
    return found, "Some addresses depend on the data: this is the block running alone."


def _boxes(site: Site) -> list[Box]:
    """The site of a single block, as boxes."""
    buffer = site.buffer
    if isinstance(site, Tiles):
        if not all(extent.item() for extent in site.extents):
            return []
        corner, view = buffer.coordinates(site.offset), site.view
        starts = [
            corner[a] + i.item() * step
            for a, i, step in zip(view.order, site.index, view.steps, strict=True)
        ]
        return [
            tuple((starts[a], starts[a] + site.extents[a].item()) for a in np.argsort(view.order))
        ]
    [offsets] = site.lanes()
    places = sorted(map(buffer.coordinates, np.unique(offsets)[: 64 * MAX_BOXES].tolist()))
    if not buffer.shape:
        return [()] * len(places)
    boxes: list[Box] = []
    # Neighbours along the last axis keep the same distance from their position in the list.
    for _, run in itertools.groupby(enumerate(places), lambda p: (p[1][:-1], p[1][-1] - p[0])):
        first, *rest = (place for _, place in run)
        boxes.append((*((i, i + 1) for i in first[:-1]), (first[-1], first[-1] + len(rest) + 1)))
    return boxes


@dataclass
class Visitors:
    """The first blocks that read and write an element, each with an op that does.

    `complete` is False if some addresses depend on the data.
    """

    readers: dict[tuple[int, ...], Op] = field(default_factory=dict)
    writers: dict[tuple[int, ...], Op] = field(default_factory=dict)
    reader_count: int = 0
    writer_count: int = 0
    complete: bool = True


def visitors_of(call: TileCall, name: str, element: tuple[int, ...]) -> Visitors:
    parameters, known, visitors = Parameters.of(call), accesses(call.program()), Visitors()
    [buffer] = (array for array in call.arrays if array.name == name)
    readers: set[int] = set()
    writers: set[int] = set()

    def observe(op: Op, batch: Batch, site: Site) -> None:
        if site.buffer is buffer:
            numbers = batch.numbers()[np.broadcast_to(_hits(site, element), batch.shape)].tolist()
            for seen, kept, moves in (
                (readers, visitors.readers, known[op].reads),
                (writers, visitors.writers, known[op].writes),
            ):
                if moves:
                    seen.update(numbers)
                    kept.update(
                        (batch.machine.block(n), op) for n in numbers[: _MAX_BLOCKS - len(kept)]
                    )

    unseen = trace(padded(call.grid), parameters, observe).unseen
    visitors.reader_count, visitors.writer_count = len(readers), len(writers)
    visitors.complete = not any(buffer in parameters.targets[op] for op in unseen)
    return visitors


def _hits(site: Site, element: tuple[int, ...]) -> np.ndarray:
    """Which blocks of the batch touch the element."""
    buffer: Array = site.buffer
    if isinstance(site, Tiles):
        corner, hits = buffer.coordinates(site.offset), np.ones((1, 1, 1), bool)
        for axis, i, step, extent in zip(
            site.view.order, site.index, site.view.steps, site.extents, strict=True
        ):
            within = element[axis] - corner[axis] - i.astype(np.int64) * step
            hits = hits & (within >= 0) & (within < extent)
        return hits
    hits = site.offsets == sum(map(int.__mul__, element, buffer.strides))
    hits = hits if site.active is None else hits & site.active
    return hits.reshape(*hits.shape[:3], -1).any(-1)


def writers_of(
    call: TileCall, name: str, element: tuple[int, ...]
) -> tuple[Location | None, tuple[tuple[int, ...], ...]]:
    """The line and the blocks that write an element; failing that, a line that writes the array."""
    if writers := visitors_of(call, name, element).writers:
        return [*writers.values()][-1].location, tuple(writers)
    known = accesses(call.program())
    for op, targets in Parameters.of(call).targets.items():
        if known[op].writes and any(buffer.name == name for buffer in targets):
            return op.location, ()
    return None, ()
