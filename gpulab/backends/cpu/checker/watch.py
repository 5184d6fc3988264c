"""Looks at each access of a checked run, and words the findings."""

import math
from typing import NamedTuple

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.buffers import overlaps_itself
from gpulab.backends.cpu.checker.findings import Finding, first_lane, line_of, subscript
from gpulab.backends.cpu.checker.ordering import Ordering
from gpulab.backends.cpu.checker.races import Race, Shadow, Stamps, sort_of
from gpulab.backends.cpu.checker.undefined import MARK, Mark
from gpulab.backends.cpu.dtypes import signed
from gpulab.backends.cpu.ops.table import per_tile
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.sites import Site, Tiles, both
from gpulab.results import listed
from gpulab.runtime.arrays import Array
from gpulab.tileir import Kind, Op, ViewType
from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.edges import EdgeFlow
from gpulab.tileir.effects import Access, accesses, may_be_hoisted
from gpulab.tileir.padding import cure_for


def _blocks(batch: Batch, rank: int) -> np.ndarray:
    return per_tile(batch.numbers(), rank)


def _overlap(buffer: Array) -> str:
    return (
        f"With the strides {buffer.strides}, elements of `{buffer.name}` share their memory: "
        "pass an array of its own, not a broadcast view"
    )


def _orders_blocks(access: Access) -> bool:
    """Whether it may be part of a lock or a flag, as a plain atomic sum is not."""
    sums = access.op.attrs.get("mode", "xchg") != "xchg" and not access.result_used
    return access.op.attrs["order"] != "weak" and not sums


def _cure_for_stray(tile: tuple[int, ...], view: ViewType, buffer: Array) -> str:
    """For a tile that lies wholly outside. `tile` is its index, or empty if that isn't known."""
    if min(tile, default=0) < 0:
        return (
            "An index counts tiles, and not from the end: guard the access with `if`, or read "
            "neighbouring elements with ct.gather"
        )
    if tile and len(tile) == len(buffer.shape):
        steps = np.array(view.steps)
        counts = -(-np.take(buffer.shape, view.order) // steps)
        # A grid that is too large strays first at the edge, and not so far beyond it.
        if ((tile > counts) & (steps > 1)).any() and not (tile % steps).any():
            return "The index counts tiles, not elements: don't multiply it by the tile's size"
        if len(tile) > 1 and ((*tile[:-2], tile[-1], tile[-2]) < counts).all():
            return (
                "Are the indices, or the grid's axes, in the wrong order? If not, size the grid "
                "and the loops with ct.cdiv"
            )
    return "Size the grid and the loops with ct.cdiv"


class NotFinite(NamedTuple):
    """`block` is a place in the grid. The least of several is a NaN, in the first block."""

    is_infinity: bool
    block: int
    element: tuple[int, ...]


class Watch:
    """Keeps the first finding of each kind at each op.

    `padded` has the loads that made use of their padding, with its value, and `unpadded` those
    that passed an edge with no such value. `not_finite` has, for an array's name, the first block
    that writes a NaN there, or else an infinity, and the element. `first_nan` is the first block in
    which any value has one, if that is `sought`.
    """

    def __init__(self, parameters: Parameters, blocks: int, ordering: Ordering | None) -> None:
        self.parameters, self.ordering = parameters, ordering
        self.accesses = accesses(parameters.program)
        self.ops = list(self.accesses)
        self.number_of = {op: number for number, op in enumerate(self.ops, 1)}
        self.findings: dict[tuple, Finding] = {}
        self.padded: dict[Op, float | None] = {}
        self.unpadded: set[Op] = set()
        self.not_finite: dict[str, NotFinite] = {}
        self.sought, self.first_nan = False, blocks
        self.flow = Dataflow(parameters.program)
        self.hoisted = {op for op in self.ops if may_be_hoisted(self.flow, op)}
        self._spins = bool(parameters.program.body.find(Kind.WHILE))
        self.work = self.shadowed = 0  # elements computed, and elements stamped
        self.shadows: dict[Array, Shadow] = {}
        stamps = Stamps(blocks, len(self.ops), ordering)
        for group in parameters.changing_groups:
            sorts = {
                sort_of(access)
                for op, access in self.accesses.items()
                if not set(group).isdisjoint(parameters.targets[op])
            }
            self.shadows.update(dict.fromkeys(group, Shadow(group, sorts, stamps)))
        self._acquired = {
            buffer
            for op in self.ops
            if self.accesses[op].acquires
            for buffer in parameters.targets[op]
        }

    def _report(
        self,
        kind: str,
        op: Op,
        argument: str | None,
        message: str,
        element: tuple[int, ...] | None,
        *blocks: tuple[int, ...],
    ) -> None:
        finding = Finding(kind, op.location, argument, message, element, blocks)
        self.findings.setdefault((kind, op.location, argument), finding)

    def undefined(
        self, mark: np.ndarray, batch: Batch, op: Op, what: str, site: Site | None = None
    ) -> None:
        """Reports the loads whose undefined values `op` uses. `what` says how it uses them."""
        for number in np.unique(mark[mark != 0]).tolist():
            # Past the ops' own numbers, a mark is that of a hoisted load outside its array.
            outside, place = divmod(number - 1, len(self.ops))
            load = self.ops[place]
            name = self.parameters.targets[load][0].name
            if ("bounds" if outside else "undefined", load.location, name) in self.findings:
                continue
            offsets = site.elements.offsets if site else mark
            block, offset = first_lane(mark == number, _blocks(batch, mark.ndim - 3), offsets)
            element = site.buffer.coordinates(offset) if site else None
            target = f" {subscript(site.buffer.name, element or ())}" if site else ""
            index = batch.machine.block(block)
            if outside:
                self._outside(load, self.parameters.targets[load][0], index, ())
                continue
            if "mode" in load.attrs:
                cure = "Mask the result with ct.where."
            else:
                cure = cure_for(EdgeFlow(self.parameters.program), load)
            message = (
                f"In block {index} this reaches past the edge of `{name}`, where the padding has "
                f"no defined value, and that value {what}{target} on "
                f"{line_of(op.location, load.location)}. {cure}"
            )
            message += self._hidden_by(load, op)
            self._report("undefined", load, name, message, element, index)

    def _hidden_by(self, load: Op, op: Op) -> str:
        """Where two undefined values meet, the mark keeps only the later load. This names the rest."""
        feeding = self.flow.ancestors(op.inputs)
        others = dict.fromkeys(
            f"`{self.parameters.targets[each][0].name}` on {line_of(each.location, load.location)}"
            for each in self.ops[: self.number_of[load] - 1]
            if each in self.unpadded and each.results[0] in feeding
        )
        return f" The padding of {listed(list(others))} is undefined too." if others else ""

    def written(self, batch: Batch, site: Site, value: np.ndarray) -> None:
        """Takes the floats that an op writes."""
        if np.isfinite(value).all():
            return
        offsets, blocks, value = site.elements.lanes(_blocks(batch, value.ndim - 3), value)
        for is_infinity, lanes in enumerate((np.isnan(value), np.isinf(value))):
            if lanes.any():
                lane = np.flatnonzero(lanes)[blocks[lanes].argmin()]
                element = site.buffer.coordinates(int(offsets[lane]))
                found = NotFinite(bool(is_infinity), int(blocks[lane]), element)
                name = site.buffer.name
                self.not_finite[name] = min(self.not_finite.get(name, found), found)

    def computed(self, batch: Batch, value: np.ndarray, undefined: Mark) -> None:
        nan = np.isnan(value) if undefined is None else np.isnan(value) & (undefined == 0)
        if nan.any():
            blocks = np.broadcast_to(nan.reshape(*nan.shape[:3], -1).any(-1), batch.shape)
            self.first_nan = min(self.first_nan, int(batch.numbers()[blocks].min()))

    def bounds(self, op: Op, batch: Batch, site: Site, rank: int) -> Mark:
        """Marks the blocks whose load is a mistake only if they go on to use its value."""
        if isinstance(site, Tiles) and site.whole:
            return None
        buffer, blocks = site.buffer, _blocks(batch, rank)
        verb = "writes" if self.accesses[op].writes else "reads"
        if not isinstance(site, Tiles) and site.inside is not None:
            stray = both(site.mask, ~site.inside)
            if stray is not None and stray.any():
                block, offset = first_lane(stray, blocks, site.offsets)
                element, index = buffer.coordinates(offset), batch.machine.block(block)
                cure = (
                    "Keep the slice inside it" if "view" in op.attrs else "Check or mask the index"
                )
                message = (
                    f"Block {index} {verb} {subscript(buffer.name, element)}, outside its shape "
                    f"{buffer.shape}, and nothing stops it on a GPU. {cure}."
                )
                self._report("bounds", op, buffer.name, message, element, index)
        return self._tile_bounds(op, batch, site) if "view" in op.attrs else None

    def _tile_bounds(self, op: Op, batch: Batch, site: Site) -> Mark:
        view, unchecked = op.attrs["view"], any(op.attrs["inbounds"])
        if isinstance(site, Tiles):
            pairs = zip(site.extents, view.tile, strict=True)
            short = [extent < (length if unchecked else 1) for extent, length in pairs]
            outside = np.any(np.broadcast_arrays(*short), axis=0)
        elif site.mask is None:
            return None
        else:
            present = site.mask.reshape(*site.mask.shape[:3], -1)
            outside = ~(present.all(-1) if unchecked else present.any(-1))
        if not outside.any():
            return None
        if op in self.hoisted and not unchecked and not self.parameters.is_lookup(op):
            return outside * MARK(len(self.ops) + self.number_of[op])
        block, *tile = first_lane(outside, batch.numbers(), *getattr(site, "index", ()))
        self._outside(op, site.buffer, batch.machine.block(block), tuple(tile))
        return None

    def _outside(
        self, op: Op, buffer: Array, index: tuple[int, ...], tile: tuple[int, ...]
    ) -> None:
        view, element = op.attrs["view"], None
        if tile:
            element = tuple(tile[a] * view.steps[a] for a in np.argsort(view.order))
        if self.parameters.is_lookup(op):
            message = f"Block {index} takes item {tile[0]} of a list of {buffer.shape[0]} arrays."
            self._report("bounds", op, None, f"{message} Check the index.", None, index)
            return
        verb = "writes" if self.accesses[op].writes else "reads"
        problem, cure = "lies wholly outside", _cure_for_stray(tile, view, buffer)
        if any(op.attrs["inbounds"]):
            problem, cure = "crosses the edge of", "Drop check_bounds=False"
        message = (
            f"Block {index} {verb} {f'tile {tile}' if tile else 'a tile'}, which {problem} "
            f"`{buffer.name}` of shape {buffer.shape}: that is undefined on a GPU. {cure}."
        )
        self._report("bounds", op, buffer.name, message, element, index)

    def counts_down(self, loop: Op, batch: Batch, block: int, step: int) -> None:
        index = batch.machine.block(block)
        message = (
            f"In block {index} this loop's step is {step}. A kernel's loop doesn't count down as "
            "Python's does, so it is skipped. Count up, and derive the index."
        )
        self._report("undefined", loop, None, message, None, index)

    def subtile_outside(self, op: Op, batch: Batch, block: int, wrong: int, count: int) -> None:
        index = batch.machine.block(block)
        message = (
            f"Block {index} names subtile {wrong} along an axis that has {count}. The index counts "
            "subtiles, not elements."
        )
        self._report("bounds", op, None, message, None, index)

    def touch(self, op: Op, batch: Batch, site: Site, rank: int) -> None:
        access, buffer = self.accesses[op], site.buffer
        if buffer not in self.shadows:
            return
        blocks, ordering = _blocks(batch, rank), self.ordering

        def synchronize(acquires: bool, releases: bool) -> None:
            if ordering and buffer in self._acquired and (acquires or releases):
                offsets, lanes = site.elements.lanes(blocks)
                addresses = buffer.address + offsets * buffer.dtype.itemsize
                ordering.synchronize(lanes, addresses, acquires, releases)

        # The access itself comes after its acquire, and before its release.
        synchronize(access.acquires, False)
        if self.shadows[buffer].watches(sort_of(access)):
            self.shadowed += batch.size * math.prod(access.tile)
            for race in self.shadows[buffer].touch(
                site, sort_of(access), blocks, self.number_of[op]
            ):
                self._race(op, batch, buffer, race)
        synchronize(access.acquires and access.releases, access.releases)

    def _race(self, op: Op, batch: Batch, buffer: Array, race: Race) -> None:
        other = self.ops[race.other_op - 1]
        ours, theirs = self.accesses[op], self.accesses[other]
        block, other_block = map(batch.machine.block, (race.block, race.other_block))
        element = buffer.coordinates(race.offset)
        names = {target.name for target in self.parameters.targets[other]}
        alias = "" if buffer.name in names else f" as part of `{min(names)}`"
        if overlaps_itself(buffer):
            cure = _overlap(buffer)
        elif (ours.reads or theirs.reads or self._spins) and any(
            map(_orders_blocks, self.accesses.values())
        ):
            cure = "A lock or a flag needs ACQUIRE where it is taken and RELEASE where it is set"
        elif alias:
            cure = "The arguments overlap: write to a separate array"
        elif buffer in self.parameters.read:
            cure = "Use an atomic such as ct.atomic_add, or write to a separate array"
        else:
            cure = "Give each block its own elements: the index should depend on ct.bid"
        message = (
            f"Block {block} {'writes' if ours.writes else 'reads'} "
            f"{subscript(buffer.name, element)}, which block {other_block} "
            f"{'writes' if theirs.writes else 'reads'}{alias} on "
            f"{line_of(other.location, op.location)}, and nothing orders the two. {cure}."
        )
        self._report("race", op, buffer.name, message, element, block, other_block)

    def collisions(self, op: Op, batch: Batch, site: Site, value: np.ndarray) -> None:
        """Finds lanes of one scatter that have just written different values to one element."""
        value = signed(value)
        lost = site.read(site.buffer.flat, value) != value
        if lost.any():
            block, offset = first_lane(lost, _blocks(batch, value.ndim - 3), site.elements.offsets)
            element, index = site.buffer.coordinates(offset), batch.machine.block(block)
            message = (
                f"Block {index} writes different values to {subscript(site.buffer.name, element)} "
                "at once, and any of them may win. Make the indices distinct, or use an atomic."
            )
            self._report("race", op, site.buffer.name, message, element, index)

    def shared_elements(self, op: Op, batch: Batch, site: Site, tile: tuple[int, ...]) -> None:
        """Finds lanes of one store that are one element, in an array that overlaps itself."""
        everywhere = np.broadcast_to(_blocks(batch, len(tile)), batch.shape + tile)
        pairs, counts = np.unique(site.elements.lanes(everywhere), axis=1, return_counts=True)
        if (counts > 1).any():
            buffer, (offset, block) = site.buffer, pairs[:, counts.argmax()].tolist()
            element, index = buffer.coordinates(offset), batch.machine.block(block)
            message = (
                f"Block {index} writes {subscript(buffer.name, element)} {counts.max()} times at "
                f"once, and any of the values may win. {_overlap(buffer)}."
            )
            self._report("race", op, buffer.name, message, element, index)
