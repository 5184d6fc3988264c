"""Which launches need what is written to a scratch array, and whether one reads it too soon."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpulab.derive.fusion.candidates import MergeCandidate
from gpulab.derive.fusion.extents import Extent
from gpulab.derive.fusion.places import TileStarts
from gpulab.errors import GraphError
from gpulab.runtime.arrays import Array
from gpulab.runtime.tile_call import arrays_touched
from gpulab.tileir.effects import accesses
from gpulab.tileir.kinds import Kind

MAX_MERGED = 16  # launches in one kernel, which is printed and compiled again for each
_NEXT_RUN = -1
_MAX_MAP_BYTES = 2**28


class ScratchUse:
    """Launches are known by their places in `launches`, and called by their `keys`."""

    def __init__(
        self, launches: Sequence[MergeCandidate], keys: Sequence[Hashable], scratch: Sequence[Array]
    ) -> None:
        self.launches, self.keys = launches, keys
        self.scratch = {Extent.of(array): array.name for array in scratch if array.size}
        self._among = cache(lambda extent: [s for s in self.scratch if s.overlaps(extent)])
        self._readers: dict[int, dict[Extent, list[int]]] = {}
        exposed = self._follow({}) if self.scratch else {}
        for extent, readers in exposed.items():
            self._require_written(extent, readers[-1])
        if exposed:  # Nothing proves that this run has written all that they read.
            self._follow({extent: [_NEXT_RUN] for extent in exposed})

    def idle(self) -> Iterator[int]:
        """The launches that write only to scratch, where nothing reads it."""
        for place, launch in enumerate(self.launches):
            if launch.written and not any(self.need([place], each) for each in launch.written):
                yield place

    def need(self, members: Collection[int], extent: Extent) -> str | None:
        """Why what these launches write there must reach memory, or None if it needn't."""
        if not any(each.holds(extent) for each in self.scratch):
            return "it is not in `scratch`"
        for member in members:
            for written, readers in self._readers.get(member, {}).items():
                outside = [reader for reader in readers if reader not in members]
                if outside and written.overlaps(extent):
                    who = "the next run may" if outside[-1] == _NEXT_RUN else "another launch must"
                    return f"{who} read it"
        return None

    def _follow(self, live: dict[Extent, list[int]]) -> dict[Extent, list[int]]:
        """Notes who may read what each launch writes, going from the last launch to the first.

        `live` has, for each array, the later launches that may read it before it is overwritten.
        The result is `live` at the start of a run.
        """
        for place, launch in reversed(list(enumerate(self.launches))):
            written = [extent for extent in launch.written if self._among(extent)]
            self._readers[place] = {
                ours: [each for theirs in live if theirs.overlaps(ours) for each in live[theirs]]
                for ours in written
            }
            for ours in written:
                if _fills(launch, ours):
                    live = {theirs: x for theirs, x in live.items() if not ours.holds(theirs)}
            read = self.scratch if launch.call.hidden_effects() else launch.read
            for extent in filter(self._among, read):
                # More readers than one kernel can hold say no more than this many do.
                live[extent] = [*live.get(extent, ())[-MAX_MERGED:], place]
        return live

    def _require_written(self, extent: Extent, place: int) -> None:
        """Raises a GraphError if this launch is sure to read scratch that nothing has written.

        Where that is in doubt, the array's stores are kept instead.
        """
        launch, earlier = self.launches[place], self.launches[:place]
        if any(each.call.hidden_effects() for each in (*earlier, launch)):
            return
        if _may_write_first(launch, extent):
            return
        for scratch in self._among(extent):
            writes = [
                (each, theirs)
                for each in dict.fromkeys(earlier)
                for theirs in each.written
                if theirs.overlaps(extent) and theirs.overlaps(scratch)
            ]
            untouched = not writes and scratch.holds(extent)
            if not (untouched or _reads_a_gap(launch, extent, scratch, writes)):
                continue
            call = launch.call
            name = next(a.name for a in call.effects().read if Extent.of(a) == extent)
            raise GraphError(
                f"Launch {self.keys[place]} ({call.kernel.__name__}) reads "
                f"`{self.scratch[scratch]}`, as `{name}`, before the graph has written "
                f"{'all of it' if writes else 'it'}. A scratch array holds nothing when a run "
                "starts: write it first, or take it out of `scratch`."
            )


def _fills(launch: MergeCandidate, extent: Extent) -> bool:
    survey = launch.survey
    ops = survey.stage.ops_on(extent) if survey else ()
    return any(op.kind is Kind.STORE and survey and survey.covers(op) for op in ops)


def _may_write_first(launch: MergeCandidate, extent: Extent) -> bool:
    """Whether the launch itself may write the array before it reads it, or not read it at all."""
    if (tiled := launch.call.tiled) is None or 0 in tiled.grid:
        return tiled is not None or any(map(extent.overlaps, launch.written))
    program = tiled.program()
    targets = arrays_touched(program, tiled.binding.arguments)
    for op in accesses(program):
        touched = [Extent.of(array) for array in targets[op]]
        if op.kind is Kind.STORE and any(map(extent.overlaps, touched)):
            return True
        if op.kind is not Kind.STORE and extent in touched:
            # In a loop, a branch or a mask may skip the load until an earlier turn has stored.
            around = [each for each in program.body.find(Kind.CONTROL) if op in each.walk()]
            guarded = "mask" in op.operands or any(each.kind is Kind.IF for each in around)
            inside = (x for each in around if each.kind in Kind.LOOP for x in each.walk())
            stored = (a for x in inside if x.kind is Kind.STORE for a in targets[x])
            return guarded and any(extent.overlaps(Extent.of(array)) for array in stored)
    return True


def _tiles(launch: MergeCandidate, extent: Extent, kinds: Kind) -> Iterator[TileStarts | None]:
    if (survey := launch.survey) is None:
        yield None
    else:
        yield from (survey.starts(op) for op in survey.stage.ops_on(extent) if op.kind in kinds)


def _reads_a_gap(
    launch: MergeCandidate,
    extent: Extent,
    scratch: Extent,
    writes: Sequence[tuple[MergeCandidate, Extent]],
) -> bool:
    """Whether a tile's first or last element is scratch, and outside the box around each write."""
    extents = [extent, scratch, *(theirs for _, theirs in writes)]
    first, size = min(each.address for each in extents), extent.dtype.itemsize
    count = (max(each.end for each in extents) - first) // size
    if count > _MAX_MAP_BYTES or any(
        each.dtype.itemsize != size or (each.address - first) % size for each in extents
    ):
        return False
    unwritten = np.zeros(count, bool)

    def mapped(each: Extent) -> np.ndarray:
        return as_strided(unwritten[(each.address - first) // size :], each.shape, each.strides)

    mapped(scratch)[...] = True
    for writer, theirs in writes:
        for found in _tiles(writer, theirs, Kind.STORE | Kind.UPDATE):
            if found is None:
                mapped(theirs)[...] = False
            elif len(found.starts[0]):
                axes = zip(found.starts, found.lengths, strict=True)
                box = (slice(max(at.min(), 0), max(at.max() + n, 0)) for at, n in axes)
                mapped(theirs)[tuple(box)] = False
    for found in _tiles(launch, extent, Kind.LOAD):
        if found and found.exact:
            starts, shape = np.array(found.starts), np.array(extent.shape)[:, None]
            starts = starts[:, ((starts >= 0) & (starts < shape)).all(0)]
            ends = np.minimum(starts + np.array(found.lengths)[:, None], shape) - 1
            if mapped(extent)[tuple(starts)].any() or mapped(extent)[tuple(ends)].any():
                return True
    return False
