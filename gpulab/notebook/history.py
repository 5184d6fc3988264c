"""The times of a kernel's earlier edits."""

from collections import defaultdict
from dataclasses import dataclass

from gpulab.measure.timing import Timing
from gpulab.runtime.tile_call import TileCall

_MAX_EDITS = 8


@dataclass(frozen=True)
class Edit:
    label: str
    timing: Timing
    identity: tuple


_edits: dict[tuple, list[Edit]] = defaultdict(list)


def note_edit(call: TileCall, timing: Timing) -> list[Edit]:
    """The edits of a kernel of this name on such arrays, oldest first and ending with this one."""
    kernel, build = call.kernel, call.kernel.build()
    edits = _edits[kernel.__name__, timing.device, tuple((a.shape, a.dtype) for a in call.arrays)]
    identity = build.frozen.fingerprint(), repr(kernel.hints), call.binding.key, call.grid
    if edits and edits[-1].identity == identity:
        edits.pop()
    edits.append(Edit(build.definition.source, timing, identity))
    del edits[:-_MAX_EDITS]
    return list(edits)
