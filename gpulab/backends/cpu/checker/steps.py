"""The plain steps, each with its checks."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.buffers import overlaps_itself
from gpulab.backends.cpu.checker.findings import first_lane
from gpulab.backends.cpu.checker.undefined import MARK, Mark, filled, merged, rule_for, spread
from gpulab.backends.cpu.checker.watch import Watch
from gpulab.backends.cpu.machine import Step
from gpulab.backends.cpu.ops.folds import builtin_fold
from gpulab.backends.cpu.ops.table import Function, per_tile
from gpulab.backends.cpu.paired import WORK_OF_A_STEP, Paired, work_of
from gpulab.backends.cpu.plain import Plain, Transfer
from gpulab.backends.cpu.sites import Site, Tiles
from gpulab.tileir import Kind, Op, Value
from gpulab.tileir.counts import control_inputs
from gpulab.tileir.ir import FLOAT_BITS

MAX_TURNS = 2**17  # of one `while` loop, before it counts as a hang


class OutOfWork(Exception):
    """A check that was given a limit on its work has reached it."""


class Checking(Paired):
    """Lowers a program for a checked run. A value's mark tells which of its elements are undefined."""

    after_many_turns = 'Check its condition; if it is only long, pass ignore=["hang"].'

    def __init__(self, watch: Watch, limit_turns: bool, max_work: float) -> None:
        super().__init__(watch.parameters.program)
        self.watch, self._limit_turns, self._max_work = watch, limit_turns, max_work
        self._turns = {op: self.new_slot() for op in self.flow.ops if op.kind is Kind.WHILE}
        folds = self.program.body.find(Kind.FOLD)
        self._in_folds = {op for fold in folds for op in fold.regions[0].walk()}

    def apply(self, op: Op, function: Function) -> Step:
        compute, rule, watch = super().apply(op, function), rule_for(op), self.watch
        operands, marks = [self.slot(v) for v in op.inputs], [self.mark(v) for v in op.inputs]
        result = self.mark(op.results[0])
        work = work_of(op)

        def step(batch: Batch) -> None:
            values = batch.values
            given = [values[slot] for slot in marks]
            mark = None
            if any(each is not None for each in given):
                mark = rule([values[slot] for slot in operands], given)
            values[result] = mark if mark is not None and mark.any() else None
            watch.work += work * batch.size + WORK_OF_A_STEP
            compute(batch)

        return step

    def operation(self, op: Op) -> Iterable[Step]:
        checks = {Kind.ASSERT: self._branch, Kind.SUBTILE: self._subtile}
        steps = [*super().operation(op), *([checks[op.kind](op)] if op.kind in checks else [])]
        if self.watch.sought and op not in self._in_folds and op not in self._deferred:
            unused = op.kind is Kind.UPDATE and not self.accesses[op].result_used
            floats = [v for v in op.results if v.type.element in FLOAT_BITS and not unused]
            steps += map(self._seek_nan, floats)
        return steps

    def _seek_nan(self, value: Value) -> Step:
        slot, mark = self.slot(value), self.mark(value)
        return lambda batch: self.watch.computed(batch, batch.values[slot], batch.values[mark])

    def fold(self, op: Op) -> Step:
        if builtin_fold(op):
            return super().fold(op)
        unmarked, marked = Plain(self.program).custom_fold(op), self.custom_fold(op)
        sources = [self.mark(value) for inner in op.walk() for value in inner.inputs]
        inside = [self.mark(v) for v in op.regions[0].parameters] + [
            self.mark(v) for v in op.results
        ]
        work = op.inputs[0].type.size * len(op.regions[0].ops)

        def step(batch: Batch) -> None:
            values = batch.values
            self.watch.work += work * batch.size
            for slot in inside:
                values[slot] = None
            if all(values[slot] is None for slot in sources):
                unmarked(batch)
                return
            for value in op.inputs:
                values[self.mark(value)] = filled(
                    values[self.mark(value)], values[self.slot(value)]
                )
            marked(batch)

        return step

    def before(self, op: Op) -> Iterable[Step]:
        def start_counting(batch: Batch) -> None:
            batch.values[self._turns[op]] = 0

        def counts_up(batch: Batch) -> None:
            start, stop, step = (batch.values[self.slot(value)] for value in op.inputs[:3])
            if (down := (step < 0) & (start > stop)).any():
                self.watch.counts_down(op, batch, *first_lane(down, batch.numbers(), step))

        steps = [start_counting if op.kind is Kind.WHILE else self._branch(op), *super().before(op)]
        return [*steps, counts_up] if op.kind is Kind.FOR and not op.attrs["unsigned"] else steps

    def each_turn(self, loop: Op) -> Iterable[Step]:
        def count(batch: Batch) -> None:
            batch.values[self._turns[loop]] += 1
            if batch.values[self._turns[loop]] > MAX_TURNS:
                what = f"is still in this loop after {MAX_TURNS:,} turns. {self.after_many_turns}"
                raise batch.machine.hang(batch, loop, what)

        def spend(batch: Batch) -> None:
            if self.watch.work > self._max_work:
                raise OutOfWork

        return [spend, count] if loop.kind is Kind.WHILE and self._limit_turns else [spend]

    def _branch(self, op: Op) -> Step:
        marks = [self.mark(value) for value in control_inputs(op) or op.inputs]
        what = "an assertion" if op.kind is Kind.ASSERT else "a branch"

        def step(batch: Batch) -> None:
            mark = merged(*(batch.values[slot] for slot in marks))
            if mark is not None:
                self.watch.undefined(mark, batch, op, f"decides {what}")

        return step

    def _subtile(self, op: Op) -> Step:
        part, outer = sorted((op.type, op.inputs[0].type), key=lambda type: type.size)
        slots = [self.slot(value) for value in op.inputs[op.info.moves :]]

        def step(batch: Batch) -> None:
            for slot, size, length in zip(slots, outer.shape, part.shape, strict=True):
                index = batch.values[slot]
                if (outside := (index < 0) | (index >= size // length)).any():
                    block, wrong = first_lane(outside, batch.numbers(), index)
                    self.watch.subtile_outside(op, batch, block, wrong, size // length)

        return step

    def transfer(self, op: Op) -> Transfer:
        move, watch, access = super().transfer(op), self.watch, self.accesses[op]
        view, tile, stores = op.attrs.get("view"), access.tile, op.kind is Kind.STORE
        rank, number, lanes = len(tile), watch.number_of[op], int(np.prod(tile))
        pads = (
            view.padding is not None if view else bool({"padding", "expected"} & set(op.operands))
        )

        writes_floats = access.writes and op.operand("value").type.element in FLOAT_BITS
        fill = self.slot(op.operand("padding")) if "padding" in op.operands else None

        def marks(batch: Batch, *names: str) -> list[Any]:
            return [batch.values[self.mark(v)] for name in names for v in op.operands.get(name, ())]

        def address_mark(batch: Batch) -> Mark:
            if not view:
                return merged(*marks(batch, "pointer"))
            found = [spread(mark, rank) for mark in marks(batch, "pointer", "shape", "strides")]
            for axis, mark in enumerate(marks(batch, "index")):
                if mark is not None and axis == view.sparse_axis:
                    found.append(np.moveaxis(per_tile(mark, rank - 1), 3, 3 + axis))
                else:
                    found.append(spread(mark, rank))
            return merged(*found)

        def where_asked(mark: Mark, site: Site) -> Mark:
            mask = None if mark is None else site.elements.mask
            return mark if mark is None or mask is None else mark * mask

        def checked(batch: Batch, site: Site) -> None:
            watch.work += lanes * batch.size + WORK_OF_A_STEP
            address, mask_mark = address_mark(batch), merged(*marks(batch, "mask"))
            # What the op does in a lane is undefined if its address or its mask is.
            choice = address if view else merged(where_asked(address, site), mask_mark)
            if access.writes:
                value = where_asked(merged(*marks(batch, "value", "expected")), site)
                if value is not None:
                    watch.undefined(value, batch, op, "is stored in", site)
                if choice is not None:
                    watch.undefined(
                        choice, batch, op, f"decides what is written in `{site.buffer.name}`"
                    )
            elif not view and choice is not None:
                unguarded = choice if mask_mark is None else choice * (mask_mark == 0)
                watch.undefined(
                    unguarded, batch, op, f"is used as an address in `{site.buffer.name}`"
                )
            outside = spread(watch.bounds(op, batch, site, rank), rank)
            move(batch, site)
            watch.touch(op, batch, site, rank)
            if writes_floats:
                watch.written(batch, site, batch.values[self.slot(op.operand("value"))])
            if stores and overlaps_itself(site.buffer):
                watch.shared_elements(op, batch, site, tile)
            elif stores and (not view or view.sparse_axis is not None):
                watch.collisions(op, batch, site, batch.values[self.slot(op.operand("value"))])
            if op.results:
                found = merged(choice, outside, padding_mark(batch, site))
                batch.values[self.mark(op.results[0])] = found

        def padding_mark(batch: Batch, site: Site) -> Mark:
            if (isinstance(site, Tiles) and site.whole) or watch.parameters.is_lookup(op):
                return None
            if pads and op not in watch.padded and site.elements.mask is not None:
                watch.padded[op] = view.padding if view else _first(batch.values, fill)
            if not pads and site.elements.mask is not None:
                watch.unpadded.add(op)
            mark = merged(*marks(batch, "padding", "expected")) if pads else np.array(number, MARK)
            asked = None if mark is None else site.elements.mask
            return None if mark is None or asked is None else mark * ~asked

        return checked


def _first(values: list[Any], slot: int | None) -> float | None:
    return None if slot is None else float(values[slot].flat[0])
