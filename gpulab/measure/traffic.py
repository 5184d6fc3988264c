"""The bytes that a launch must move, and the FLOPs that it does."""

from gpulab.cpu import Buffer
from gpulab.cpu.batch import Batch
from gpulab.cpu.footprint import Footprint
from gpulab.cpu.sites import Site
from gpulab.cpu.tracing import trace
from gpulab.runtime.grids import padded
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Op
from gpulab.tileir.effects import accesses


def bytes_and_flops(call: TileCall) -> tuple[int | None, int | None]:
    """An element counts once if any block reads it, and once more if any block writes it.

    Either figure is None if it depends on the data.
    """
    parameters, known = call.parameters(), accesses(call.program())
    footprints: dict[tuple, Footprint] = {}

    def observe(op: Op, batch: Batch, site: Site) -> None:
        buffer: Buffer = site.buffer
        for direction, moves in enumerate((known[op].reads, known[op].writes)):
            if moves:
                # An array that is passed twice is still moved once.
                key = (direction, buffer.address, buffer.shape, buffer.strides, buffer.dtype)
                footprints.setdefault(key, Footprint(buffer)).add(site)

    traced = trace(padded(call.grid), parameters, observe)
    total = 0
    for footprint in footprints.values():
        if traced.unseen or (count := footprint.count()) is None:
            return None, traced.flops
        total += count * footprint.buffer.dtype.itemsize
    return None if traced.unseen else total, traced.flops
