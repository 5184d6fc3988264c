"""What each line of a tile kernel moves and computes in one launch, counted with no GPU."""

import math
from dataclasses import dataclass

from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.tracing import trace
from gpulab.errors import Location
from gpulab.frontend.grids import padded
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind
from gpulab.tileir.counts import flops
from gpulab.tileir.effects import accesses


@dataclass(frozen=True)
class LineWork:
    """One line's work over all blocks and turns, padding included.

    A tile counts each time that it is moved. A figure is None if the data decides how often the
    line runs, or the launch is too long to follow.
    """

    bytes_moved: int | None = 0
    flops: int | None = 0


def work_by_line(call: TileCall) -> dict[Location, LineWork]:
    program, parameters = call.program(), Parameters.of(call)
    runs = trace(padded(call.grid), parameters, lambda *_: None).runs
    known, found = accesses(program), dict[Location, LineWork]()
    # A fold's own count includes its body.
    folded = {inner for op in program.body.find(Kind.FOLD) for inner in op.regions[0].walk()}
    for op in program.body.walk():
        moved = 0
        if op in known and not parameters.is_lookup(op):
            moved = math.prod(known[op].tile) * parameters.targets[op][0].dtype.itemsize
        if op.location and op not in folded and (moved or flops(op)):
            old, times = found.get(op.location, LineWork()), runs.get(op)
            found[op.location] = LineWork(
                _added(old.bytes_moved, moved, times), _added(old.flops, flops(op), times)
            )
    return found


def _added(total: int | None, each: int, times: int | None) -> int | None:
    if not each:
        return total
    return None if total is None or times is None else total + each * times
