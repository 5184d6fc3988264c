"""Looks at each access of a checked run, and words the findings."""

import numpy as np

from gpulab.cpu.batch import Batch
from gpulab.cpu.buffers import Buffer
from gpulab.cpu.checker.findings import Finding, first_lane, line_of, subscript
from gpulab.cpu.checker.ordering import Ordering
from gpulab.cpu.checker.races import Race, Shadow, Stamps, sort_of
from gpulab.cpu.dtypes import signed
from gpulab.cpu.ops.table import per_tile
from gpulab.cpu.parameters import Parameters
from gpulab.cpu.sites import Site, Tiles, both
from gpulab.tileir import Op
from gpulab.tileir.effects import accesses


def _blocks(batch: Batch, rank: int) -> np.ndarray:
    return per_tile(batch.numbers(), rank)


class Watch:
    """Keeps the first finding of each kind at each op."""

    def __init__(self, parameters: Parameters, blocks: int, ordering: Ordering | None) -> None:
        self.parameters, self.ordering = parameters, ordering
        self.accesses = accesses(parameters.program)
        self.ops = list(self.accesses)
        self.number_of = {op: number for number, op in enumerate(self.ops, 1)}
        self.findings: dict[tuple, Finding] = {}
        self.work = self.shadowed = 0  # elements computed, and elements stamped
        self.shadows: dict[Buffer, Shadow] = {}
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
        for number in np.unique(mark[mark != 0]).tolist():
            load = self.ops[number - 1]
            name = self.parameters.targets[load][0].name
            offsets = site.elements.offsets if site else mark
            block, offset = first_lane(mark == number, _blocks(batch, mark.ndim - 3), offsets)
            element = site.buffer.coordinates(offset) if site else None
            target = f" {subscript(site.buffer.name, element or ())}" if site else ""
            index = batch.machine.block(block)
            cure = "Give the load a padding_mode, or mask those elements with ct.where."
            if load.name == "atomic_rmw_tko":
                cure = "Mask the result with ct.where."
            message = (
                f"In block {index} this reaches past the edge of `{name}`, where the padding has "
                f"no defined value, and that value {what}{target} on "
                f"{line_of(op.location, load.location)}. {cure}"
            )
            self._report("undefined", load, name, message, element, index)

    def bounds(self, op: Op, batch: Batch, site: Site, rank: int) -> None:
        if isinstance(site, Tiles) and site.whole:
            return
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
        if "view" in op.attrs:
            self._tile_bounds(op, batch, site, verb)

    def _tile_bounds(self, op: Op, batch: Batch, site: Site, verb: str) -> None:
        view, buffer, unchecked = op.attrs["view"], site.buffer, any(op.attrs["inbounds"])
        if isinstance(site, Tiles):
            pairs = zip(site.extents, view.tile, strict=True)
            short = [extent < (length if unchecked else 1) for extent, length in pairs]
            outside = np.any(np.broadcast_arrays(*short), axis=0)
        elif site.mask is None:
            return
        else:
            present = site.mask.reshape(*site.mask.shape[:3], -1)
            outside = ~(present.all(-1) if unchecked else present.any(-1))
        if not outside.any():
            return
        block, *tile = first_lane(outside, batch.numbers(), *getattr(site, "index", ()))
        index = batch.machine.block(block)
        element = None
        if tile:
            element = tuple(tile[a] * view.steps[a] for a in np.argsort(view.order))
        if self.parameters.is_lookup(op):
            message = f"Block {index} takes item {tile[0]} of a list of {buffer.shape[0]} arrays."
            self._report("bounds", op, None, f"{message} Check the index.", None, index)
            return
        which = f"tile {tuple(tile)}" if tile else "a tile"
        problem, cure = "lies wholly outside", "Size the grid and the loops with ct.cdiv"
        if unchecked:
            problem, cure = "crosses the edge of", "Drop check_bounds=False"
        message = (
            f"Block {index} {verb} {which}, which {problem} `{buffer.name}` of shape "
            f"{buffer.shape}: that is undefined on a GPU. {cure}."
        )
        self._report("bounds", op, buffer.name, message, element, index)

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
            view = op.attrs.get("view")
            self.shadowed += batch.size * (np.prod(view.tile) if view else op.inputs[0].type.size)
            for race in self.shadows[buffer].touch(
                site, sort_of(access), blocks, self.number_of[op]
            ):
                self._race(op, batch, buffer, race)
        synchronize(access.acquires and access.releases, access.releases)

    def _race(self, op: Op, batch: Batch, buffer: Buffer, race: Race) -> None:
        other = self.ops[race.other_op - 1]
        ours, theirs = self.accesses[op], self.accesses[other]
        block, other_block = map(batch.machine.block, (race.block, race.other_block))
        element = buffer.coordinates(race.offset)
        names = {target.name for target in self.parameters.targets[other]}
        alias = "" if buffer.name in names else f" as part of `{min(names)}`"
        if any(access.op.attrs["order"] != "weak" for access in self.accesses.values()):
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
