"""The times of a kernel's earlier edits."""

from collections import defaultdict
from dataclasses import dataclass

from gpulab.measure.timing import Timing
from gpulab.runtime.native_call import NativeCall
from gpulab.runtime.tile_call import TileCall

_MAX_EDITS = 8


@dataclass(frozen=True)
class Edit:
    label: str
    timing: Timing
    identity: tuple


_edits: dict[tuple, list[Edit]] = defaultdict(list)


def note_edit(call: TileCall | NativeCall, timing: Timing) -> list[Edit]:
    """The edits of a kernel of this name on such arrays, oldest first and ending with this one."""
    kernel = call.kernel
    edits = _edits[kernel.__name__, timing.device, tuple((a.shape, a.dtype) for a in call.arrays)]
    if isinstance(call, NativeCall):
        identity, origin = (*call.identity(), call.grid), call.origin
    else:
        build = kernel.build()
        identity = build.frozen.fingerprint(), repr(kernel.hints), call.binding.key, call.grid
        origin = build.definition
    if edits and edits[-1].identity == identity:
        edits.pop()
    edits.append(Edit(origin.source, timing, identity))
    del edits[:-_MAX_EDITS]
    return list(edits)
