"""The bytes that a launch must move, and the FLOPs that it does."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.footprint import Footprint
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.sites import Site
from gpulab.backends.cpu.tracing import DataTrace, steering_arrays, trace
from gpulab.frontend.grids import padded
from gpulab.measure.copies import host_arguments
from gpulab.runtime.arrays import Array
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Op
from gpulab.tileir.effects import accesses


@dataclass(frozen=True)
class Traffic:
    """A launch's bytes and FLOPs. An element counts once if it is read, and once more if written.

    `on_data` says that the figures hold for this data alone. They are estimates unless `coverage`,
    the share of the blocks that were followed, is 1.
    """

    bytes_moved: int | None
    flops: int | None
    on_data: bool = False
    coverage: float = 1.0


class _Footprints(dict[tuple, Footprint]):
    """One for each array and direction. An array that is passed twice is still moved once."""

    def __init__(self, call: TileCall) -> None:
        self.accesses = accesses(call.program())
        self.layouts = {a.name: (a.address, a.shape, a.strides, a.dtype) for a in call.arrays}

    def keys_of(self, op: Op, buffer: Array) -> Iterator[tuple]:
        access = self.accesses[op]
        for direction, moves in enumerate((access.reads, access.writes)):
            if moves and buffer.name in self.layouts:
                yield direction, self.layouts[buffer.name]

    def observe(self, op: Op, batch: Batch, site: Site) -> None:
        for key in self.keys_of(op, site.buffer):
            self.setdefault(key, Footprint(site.buffer)).add(site)

    def bytes(self, key: tuple) -> int | None:
        count = self[key].count() if key in self else 0
        return count and count * self[key].buffer.dtype.itemsize


def traffic_of(call: TileCall) -> Traffic:
    """Counts without the data where it can, and else follows a sample of blocks on the data."""
    parameters, found = Parameters.of(call), _Footprints(call)
    traced = trace(padded(call.grid), parameters, found.observe)
    unknown = {
        key for op in traced.unseen for b in parameters.targets[op] for key in found.keys_of(op, b)
    }
    known = [found.bytes(key) for key in found if key not in unknown]
    if not unknown and traced.flops is not None:
        return Traffic(_total(known), traced.flops)
    steering = steering_arrays(parameters) - parameters.tables
    if any(array.owner is None for array in steering):
        return Traffic(None if unknown else _total(known), traced.flops)

    on_host = Parameters(call.program(), host_arguments(call, steering))
    sample = DataTrace(padded(call.grid), on_host)
    whole, *halves = (_Footprints(call) for _ in range(3))

    def observe(op: Op, batch: Batch, site: Site) -> None:
        if not unknown.isdisjoint(whole.keys_of(op, site.buffer)):
            whole.observe(op, batch, site)
            halves[sample.batches % 2].observe(op, batch, site)

    if not sample.run(observe):
        return Traffic(None if unknown else _total(known), traced.flops)
    estimates = [_estimate(key, whole, halves, sample.coverage) for key in unknown & set(whole)]
    flops = round(sample.flops / sample.coverage) if traced.flops is None else traced.flops
    return Traffic(_total(known + estimates), flops, bool(steering), sample.coverage)


def _total(amounts: list[int | None]) -> int | None:
    return None if None in amounts else sum(filter(None, amounts))


def _estimate(
    key: tuple, whole: _Footprints, halves: list[_Footprints], coverage: float
) -> int | None:
    """The distinct bytes of all blocks, from those of a sample.

    Blocks may touch the same elements, as in a small table. What the sample's two halves have in
    common tells the size of the pool that they draw from.
    """
    seen = whole.bytes(key)
    if not seen or coverage == 1:
        return seen
    first, second = (half.bytes(key) or 0 for half in halves)
    total = seen / coverage
    if common := first + second - seen:
        pool = max(first * second / common, seen)
        total = pool * (1 - (1 - seen / pool) ** (1 / coverage))
    buffer = whole[key].buffer
    return round(min(total, buffer.size * buffer.dtype.itemsize))
