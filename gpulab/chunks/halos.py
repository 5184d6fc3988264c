"""Warns of a function whose kernels read further than its chunks' halo.

It notes the launches that the function makes for one chunk. Then `reach` finds how far each reads,
and the distances add up along the way from the inputs to `out`. The function is not called again.
"""

import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from gpulab.chunks.geometry import Geometry
from gpulab.chunks.reach import Along, Dependence, Rehearsal
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call, intercepted
from gpulab.runtime.describing import describe
from gpulab.runtime.tile_call import TileCall

_MAX_LAUNCHES = 1000
_MAX_DIFFERENT_LAUNCHES = 8
# A shorter axis is lengthened, so that a stencil fits. A multiple of 16 needs no new compile.
_STRETCH = 32


class _ChunkArgument(NamedTuple):
    """A launch's argument that has the shape of the chunks, or else of `out`."""

    name: str
    serial: int  # the same in each launch that has this array
    like_chunks: bool


class _Noted(NamedTuple):
    rehearsal: Rehearsal
    sources: list[_ChunkArgument]
    targets: list[_ChunkArgument]


def watch_for(geometry: Geometry) -> "HaloWatch | None":
    """A watch on the axes that have several chunks or a boundary. None if no axis has."""
    pairs = enumerate(zip(geometry.chunks, geometry.axes, strict=True))
    split = [i for i, (sizes, axis) in pairs if len(sizes) > 1 or axis.bounded]
    return HaloWatch(geometry, split) if split else None


class HaloWatch:
    """Notes one chunk's launches, and reports if they read past the halo along an axis in `split`.

    An error in here only ends the check: the job's own work doesn't depend on it.
    """

    def __init__(self, geometry: Geometry, split: Sequence[int]) -> None:
        self.geometry, self.split = geometry, split
        self._launches: list[_Noted] = []
        self._rehearsals: dict[Hashable, Rehearsal] = {}
        self._known: dict[tuple, tuple[weakref.ref, int]] = {}
        self._repeats: dict[int | None, frozenset[int]] = {}  # of each input, by its serial
        self._serials = self._out = 0
        self._lost = False

    @contextmanager
    def watching(self, chunks: Sequence[Any], out: Any) -> Iterator[None]:
        self._shape, self._out_shape = chunks[0].shape, out.shape
        with self._losing_on_error():
            *inputs, self._out = (self._serial(describe("", x)) for x in (*chunks, out))
            self._repeats = dict(zip(inputs, self.geometry.repeats, strict=True))
        with intercepted(self._on_launch):
            yield

    @contextmanager
    def _losing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # such as a kernel that runs on a GPU, and that our reader can't follow
            self._lost = True

    def _on_launch(self, call: Call, proceed: Callable[[], None]) -> None:
        proceed()
        self._lost = self._lost or len(self._launches) >= _MAX_LAUNCHES
        if call.tiled and not self._lost and 0 not in call.grid:
            with self._losing_on_error():
                if not call.device.captures(call):
                    self._note(call.tiled)

    def _find(self, array: Array) -> int | None:
        """The array's serial, or None. A freed array is forgotten, as its address is reused."""
        owner, serial = self._known.get((array.address, array.shape, array.strides), (None, None))
        return serial if owner and owner() is not None else None

    def _serial(self, array: Array) -> int:
        if (serial := self._find(array)) is None:
            serial = self._serials = self._serials + 1
            key = array.address, array.shape, array.strides
            self._known[key] = weakref.ref(array.owner), serial
        return serial

    def _note(self, call: TileCall) -> None:
        """Keeps a rehearsal of the launch, if it writes an array shaped like a chunk or `out`."""
        read, written = call.effects()
        alike = [
            array
            for array in call.arrays
            if array.shape in (self._shape, self._out_shape)
            and (self._find(array) or list(array.strides) == sorted(array.strides, reverse=True))
        ]
        sources = [array for array in alike if array in read]
        # With none that is known, it reads what the function has made, as by `x.astype(...)`.
        sources = [array for array in sources if self._find(array)] or sources
        targets = [array for array in alike if array in written]
        if not targets:
            return
        shapes = {array.name: self._stretched(array.shape) for array in (*sources, *targets)}
        others = tuple(a.address for a in call.arrays if a.name not in shapes)
        key = call.kernel, call.binding.key, call.grid, call.binding.scalars, *shapes, others
        if key not in self._rehearsals:
            if len(self._rehearsals) == _MAX_DIFFERENT_LAUNCHES:
                self._lost = True
                return
            repeats = {a.name: self._repeats.get(self._find(a), frozenset()) for a in sources}
            self._rehearsals[key] = Rehearsal(call, shapes, repeats)
        uses = (
            [_ChunkArgument(a.name, self._serial(a), a.shape == self._shape) for a in arrays]
            for arrays in (sources, targets)
        )
        self._launches.append(_Noted(self._rehearsals[key], *uses))

    def _position(self, number: int, like_chunks: bool) -> int:
        """Of the chunks' axis, in an array of their shape or of `out`'s."""
        return number if like_chunks else number - sum(i < number for i in self.geometry.dropped)

    def _stretched(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        longer = list(shape)
        for number in self.split:
            axis = self.geometry.axes[number]
            if axis.factor == 1 and self._shape[number] < _STRETCH + sum(axis.depth):
                longer[self._position(number, shape == self._shape)] += _STRETCH
        return tuple(longer)

    def _reach_of_out(self, number: int, forward: bool) -> Dependence:
        """How far `out` depends on the inputs, to one side along one axis, over all launches."""
        axis = self.geometry.axes[number]
        # Distances that are each within the halo may add up to more.
        harmless = axis.depth[forward] if len(self._launches) == 1 else 0

        def along(use: _ChunkArgument) -> Along:
            scale = 1 if use.like_chunks else axis.factor
            return Along(use.name, self._position(number, use.like_chunks), scale)

        @cache
        def measured(rehearsal: Rehearsal, source: Along, target: Along) -> Dependence:
            with suppress(Exception):  # it costs too much, or made-up values don't suit the kernel
                return rehearsal.reach(source, target, forward, harmless)
            return Dependence()

        reaches: dict[int, Dependence] = {}
        for rehearsal, sources, targets in self._launches:
            earlier = dict(reaches)
            for target in targets:
                ways = [Dependence()]
                for source in sources:
                    before = earlier.get(source.serial, Dependence())
                    own = measured(rehearsal, along(source), along(target))
                    ways += [
                        Dependence(before.distance + own.distance, own.location or before.location)
                    ]
                reaches[target.serial] = max(ways, key=lambda way: way.distance)
        return reaches.get(self._out, Dependence())

    def report(self) -> None:
        """Call it once the function has returned."""
        if self._lost:
            return
        axes = self.geometry.axes
        labels = [i if axis.name is None else axis.name for i, axis in enumerate(axes)]
        depths = [max(axis.depth) for axis in axes]
        found = []
        for number, forward in ((number, side) for number in self.split for side in (False, True)):
            reach, axis = self._reach_of_out(number, forward), axes[number]
            if reach.distance > axis.depth[forward]:
                found.append((reach, number, axis.depth[forward]))
                enough = -(-reach.distance // axis.factor) * axis.factor
                depths[number] = max(depths[number], enough)
        if found:
            reach, number, given = max(found, key=lambda each: each[0].distance - each[2])
            cure = {label: depth for label, depth in zip(labels, depths, strict=True) if depth}
            _warn(
                f"gl.map_chunks: the halo is too small, so values near the chunks' edges are wrong. "
                f"An element of `out` depends on one {reach.distance} away along axis "
                f"{labels[number]!r}, where `depth` is {given}. Give depth={cure}."
                + (f"\n{at}: {at.text}".rstrip(": ") if (at := reach.location) else "")
            )


def _warn(message: str) -> None:
    """On a cluster's worker, distributed's own `warn` also tells the client."""
    warn = getattr(sys.modules.get("distributed"), "warn", warnings.warn)
    warn(message, RuntimeWarning)
