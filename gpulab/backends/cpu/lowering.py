"""Turns a program's nested regions into a flat list of steps with jumps.

A subclass decides what the other ops do: run them, check them, or only count them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpulab.backends.cpu.batch import FIRST_FREE_SLOT, GRID_SLOTS, INDEX_SLOTS, Batch
from gpulab.backends.cpu.dtypes import decode_constant, unsigned
from gpulab.backends.cpu.machine import Lowered, Step
from gpulab.tileir import Kind, Op, Program, Region, Value
from gpulab.tileir.dataflow import Dataflow, break_flag, carried, initial
from gpulab.tileir.effects import accesses

_ELEMENTS_AT_ONCE = 2**18
_MAX_BLOCKS_AT_ONCE = 2**16
# Blocks that take turns leave a batch one at a time, and each departure copies it.
_MAX_BLOCKS_THAT_WAIT = 64
_END = 2**62
FIXED_SLOTS = {"get_tile_block_id": INDEX_SLOTS, "get_num_tile_blocks": GRID_SLOTS}


@dataclass
class Label:
    position: int = -1


@dataclass
class Exit:
    """Where an op that leaves a region goes, and the values that it sets."""

    values: Sequence[Value]
    label: Label = field(default_factory=Label)


class Lowering(ABC):
    elements_at_once = _ELEMENTS_AT_ONCE
    prints = True  # whether the print ops that it keeps give lines of text

    def __init__(self, program: Program) -> None:
        self.program = program
        self.flow = Dataflow(program)
        self.accesses = accesses(program)
        self.steps: list[Step] = []
        self.values: list[Any] = [None] * (FIRST_FREE_SLOT + program.value_count)
        self._loop_at: dict[int, Op] = {}
        self._fixed: dict[Value, int] = {}
        for op in self.flow.ops:
            if op.kind is Kind.CONSTANT:
                self._fixed[op.results[0]] = slot = self.slot(op.results[0])
                self.values[slot] = decode_constant(op.attrs["value"], op.type)
            elif op.kind is Kind.GRID:
                self._fixed.update(zip(op.results, FIXED_SLOTS[op.name], strict=True))

    @abstractmethod
    def operation(self, op: Op) -> Iterable[Step]:
        """The steps of an op that is neither control flow nor a constant."""

    def before(self, op: Op) -> Iterable[Step]:
        """Steps to take before an `if` or a loop."""
        return ()

    def after(self, loop: Op) -> Iterable[Step]:
        return ()

    def each_turn(self, loop: Op) -> Iterable[Step]:
        return ()

    def keeps(self, op: Op) -> bool:
        return True

    def computes(self, value: Value) -> bool:
        return True

    def slot(self, value: Value) -> int:
        return self._fixed.get(value, FIRST_FREE_SLOT + value.number)

    def slots(self, values: Iterable[Value]) -> list[int]:
        """All the slots that move when `values` do."""
        return [self.slot(value) for value in values]

    def new_slot(self) -> int:
        self.values.append(None)
        return len(self.values) - 1

    def is_fixed(self, op: Op) -> bool:
        return op.kind in (Kind.CONSTANT, Kind.GRID)

    def code(self) -> Lowered:
        self._region(self.program.body, {Kind.RETURN: Exit((), Label(_END))})
        ops = [op for op in self.flow.ops if self.keeps(op)]
        tiles = (value for op in ops for value in (*op.results, *op.inputs) if self.computes(value))
        largest = max((value.type.size for value in tiles), default=1)
        blocks = min(max(self.elements_at_once // largest, 1), _MAX_BLOCKS_AT_ONCE)
        if self.prints and any(op.kind is Kind.PRINT for op in ops):
            blocks = 1  # so that each block's lines stay together
        elif any(op.kind in Kind.LOOP and self.synchronizes(op) for op in ops):
            blocks = min(blocks, _MAX_BLOCKS_THAT_WAIT)
        parameters = [self.slot(value) for value in self.program.body.parameters]
        # The steps refer to this object. In a cycle, its arrays would wait for the garbage collector.
        steps, self.steps = self.steps, []
        return Lowered(steps, self.values, parameters, largest, blocks, self._loop_at)

    def synchronizes(self, op: Op) -> bool:
        """Whether the op may be waiting for another block."""
        inside = (self.accesses[inner] for inner in op.walk() if inner in self.accesses)
        return any(access.result_used and access.atomic for access in inside)

    def _region(self, region: Region, exits: dict[Kind, Exit]) -> None:
        ops = [op for op in region.ops if self.keeps(op) and not self.is_fixed(op)]
        own = {*region.parameters, *(value for op in ops for value in op.results)}
        last_use = {v: op for op in ops for inner in op.walk() for v in inner.inputs if v in own}
        ending: dict[Op, list[Value]] = {}
        for value, op in last_use.items():
            if value.type.size > 1:
                ending.setdefault(op, []).append(value)
        for op in ops:
            if op.kind in exits:
                self._jump(op.inputs, exits[op.kind])
            elif op.kind in Kind.CONTROL:
                self.steps += self.before(op)
                {Kind.IF: self._if, Kind.FOR: self._for, Kind.WHILE: self._loop}[op.kind](op, exits)
            else:
                self.steps += self.operation(op)
            if op in ending:
                self.steps.append(_release(self.slots(ending[op])))

    def _here(self, label: Label) -> None:
        label.position = len(self.steps)

    def _jump(self, sources: Sequence[Value], exit: Exit) -> None:
        pairs = [pair for pair in zip(sources, exit.values, strict=True) if self.computes(pair[1])]
        origins, targets = (self.slots(pair[side] for pair in pairs) for side in (0, 1))
        label = exit.label

        def jump(batch: Batch) -> int:
            values = batch.values
            for slot, value in zip(targets, [values[slot] for slot in origins], strict=True):
                values[slot] = value
            return label.position

        self.steps.append(jump)

    def _if(self, op: Op, exits: dict[Kind, Exit]) -> None:
        condition, here = self.slot(op.inputs[0]), len(self.steps)
        otherwise, end = Label(), Exit(op.results)
        self.steps.append(
            lambda batch: None if batch.agree(batch.values[condition], here) else otherwise.position
        )
        self._region(op.regions[0], exits | {Kind.YIELD: end})
        self._here(otherwise)
        self._region(op.regions[1], exits | {Kind.YIELD: end})
        self._here(end.label)

    def _for(self, op: Op, exits: dict[Kind, Exit]) -> None:
        counter, variables = op.regions[0].parameters[0], carried(op)
        index, stop, stride = map(self.slot, (counter, *op.inputs[1:3]))
        number = unsigned if op.attrs["unsigned"] else np.asarray
        head, again, done = Exit((counter, *variables)), Exit(variables), Label()
        waits, flag = self.synchronizes(op), break_flag(op)

        def test(batch: Batch) -> int | None:
            values = batch.values
            goes_on = number(values[index]) < number(values[stop])
            if flag:
                goes_on = goes_on & ~values[self.slot(flag)]
            return None if batch.agree(goes_on, head.label.position) else done.position

        def advance(batch: Batch) -> int:
            values = batch.values
            if number(values[stride]).min() <= 0:
                what = "loops with a step that isn't positive. Count up, and derive the index."
                raise batch.machine.hang(batch, op, what)
            moved = values[index] + values[stride]
            values[index] = np.where(number(moved) > number(values[index]), moved, values[stop])
            return ~head.label.position if waits else head.label.position

        self._jump((op.inputs[0], *initial(op)), head)
        self._here(head.label)
        self.steps += [test, *self.each_turn(op)]
        self._region(op.regions[0], exits | {Kind.CONTINUE: again})
        self._here(again.label)
        self.steps.append(advance)
        self._here(done)
        end = Exit(op.results)
        self._jump(variables, end)
        self._here(end.label)
        self.steps += self.after(op)

    def _loop(self, op: Op, exits: dict[Kind, Exit]) -> None:
        variables = sorted(filter(self.computes, carried(op)), key=lambda value: value.type.size)
        state, earlier = [self.slot(v) for v in variables], [self.new_slot() for _ in variables]
        version = self.new_slot()
        head, again, end = Exit(carried(op)), Exit(carried(op)), Exit(op.results)
        reads = any(inner in self.accesses for inner in op.walk())

        def remember(batch: Batch) -> None:
            values = batch.values
            values[version] = batch.machine.version
            for slot, copy in zip(state, earlier, strict=True):
                values[copy] = values[slot]

        def repeat(batch: Batch) -> int:
            values = batch.values
            stuck = values[version] == batch.machine.version and all(
                _identical(values[a], values[b]) for a, b in zip(state, earlier, strict=True)
            )
            batch.stuck_at = batch.machine.version if stuck else None
            return ~head.label.position if reads or stuck else head.label.position

        self._jump(initial(op), head)
        self._here(head.label)
        self._loop_at[head.label.position] = op
        self.steps += [remember, *self.each_turn(op)]
        self._region(op.regions[0], exits | {Kind.CONTINUE: again, Kind.BREAK: end})
        self._here(again.label)
        self.steps.append(repeat)
        self._here(end.label)


def _release(slots: list[int]) -> Step:
    def release(batch: Batch) -> None:
        for slot in slots:
            batch.values[slot] = None

    return release


def _identical(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or bool((unsigned(a) == unsigned(b)).all())
