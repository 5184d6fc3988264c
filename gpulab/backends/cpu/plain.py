"""Runs a program."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from gpulab.backends.cpu import atomics
from gpulab.backends.cpu.batch import INDEX_SLOTS, Batch
from gpulab.backends.cpu.dtypes import dtype_of, signed, unsigned
from gpulab.backends.cpu.lowering import Lowering
from gpulab.backends.cpu.machine import Lowered, Machine, Step
from gpulab.backends.cpu.ops import PURE
from gpulab.backends.cpu.ops.folds import Tiles, builtin_fold, reduce_last_axis, scan_last_axis
from gpulab.backends.cpu.ops.printing import format_tiles, muted
from gpulab.backends.cpu.ops.products import PendingSum, deferred_product
from gpulab.backends.cpu.ops.table import Function, batch_shape, whole
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.sharing import deferrable_products, share_tiles, shared_indices
from gpulab.backends.cpu.sites import Elements, Site, view_site
from gpulab.errors import LaunchError
from gpulab.frontend.grids import Grid
from gpulab.runtime.arrays import Argument
from gpulab.tileir import Kind, Op, Program

Transfer = Callable[[Batch, Site], None]


def run(program: Program, grid: Grid, arguments: Sequence[Argument]) -> None:
    Machine(_code(program), grid, Parameters(program, arguments)).run()


@lru_cache(maxsize=256)
def _code(program: Program) -> Lowered:
    return Plain(program).code()


class Plain(Lowering):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._deferred = deferrable_products(self.flow)

    def operation(self, op: Op) -> Iterable[Step]:
        if op in self.accesses:
            locate, transfer = self.locator(op), self.transfer(op)
            return [lambda batch: transfer(batch, locate(batch))]
        if op.kind in Kind.ADVICE:
            return []
        if op.kind in Kind.FOLD:
            return [self.fold(op)]
        if op.kind in self.SPECIAL:
            return [self.SPECIAL[op.kind](self, op)]
        step = self.apply(op, (deferred_product if op in self._deferred else PURE[op.name])(op))
        chooses_array = op.type.element == "ptr" and op.kind in (Kind.BITCAST, Kind.SELECT)
        return [step, self._same_array(op)] if chooses_array else [step]

    def before(self, op: Op) -> Iterable[Step]:
        slots = [self.slot(value) for value in shared_indices(op) if value not in self._fixed]
        return [lambda batch: share_tiles(batch, slots)] if len(slots) > 1 else []

    def after(self, loop: Op) -> Iterable[Step]:
        slots = [self.slot(value) for value in loop.results]

        def settle(batch: Batch) -> None:
            for slot in slots:
                if type(batch.values[slot]) is PendingSum:
                    batch.values[slot] = batch.values[slot].settle()

        return [settle]

    def apply(self, op: Op, function: Function) -> Step:
        result, operands = self.slot(op.results[0]), [self.slot(value) for value in op.inputs]

        def step(batch: Batch) -> None:
            values = batch.values
            values[result] = function(*[values[slot] for slot in operands])

        return step

    def _same_array(self, op: Op) -> Step:
        """Splits the batch until its blocks hold the same pointer."""
        slot, here = self.slot(op.results[0]), len(self.steps)

        def step(batch: Batch) -> None:
            pointers = batch.values[slot]
            first = pointers[:1, :1, :1]
            batch.agree((pointers == first).reshape(*pointers.shape[:3], -1).all(-1), here)
            batch.values[slot] = first

        return step

    def operand(self, op: Op, name: str) -> Callable[[Batch], np.ndarray | None]:
        slot = self.slot(op.operand(name)) if name in op.operands else None
        return lambda batch: None if slot is None else batch.values[slot]

    def locator(self, op: Op) -> Callable[[Batch], Site]:
        pointer, mask_of = self.slot(op.operand("pointer")), self.operand(op, "mask")
        groups = [
            [self.slot(value) for value in op.operands.get(name, ())]
            for name in ("shape", "strides", "index")
        ]
        view, tile = op.attrs.get("view"), op.operand("pointer").type.shape

        def locate(batch: Batch) -> Site:
            values, parameters, mask = batch.values, batch.machine.parameters, mask_of(batch)
            buffer = parameters.target(op, values[pointer], mask)
            offsets = values[pointer] - parameters.origin[buffer]
            if view is None:
                return Elements(buffer, whole(offsets, tile), mask)
            return view_site(buffer, view, offsets, *([values[s] for s in g] for g in groups))

        return locate

    def transfer(self, op: Op) -> Transfer:
        if op.kind is Kind.LOAD:
            return self._load(op)
        return self._store(op) if op.kind is Kind.STORE else self._update(op)

    def _load(self, op: Op) -> Transfer:
        result, dtype = self.slot(op.results[0]), dtype_of(op.type.element)
        padding_of, view = self.operand(op, "padding"), op.attrs.get("view")
        fill = np.zeros((1,) * (3 + len(op.type.shape)), f"i{dtype.itemsize}")
        if view and view.padding is not None:
            fill.view(dtype)[...] = view.padding

        def load(batch: Batch, site: Site) -> None:
            padding = padding_of(batch)
            tile = site.read(site.buffer.flat, fill if padding is None else signed(padding))
            if tile.base is not None and site.buffer in batch.machine.parameters.changing:
                tile = tile.copy("K")
            batch.values[result] = tile.view(dtype)

        return load

    def _store(self, op: Op) -> Transfer:
        value = self.slot(op.operand("value"))

        def store(batch: Batch, site: Site) -> None:
            site.write(site.buffer.flat, signed(batch.values[value]))
            batch.machine.version += 1

        return store

    def _update(self, op: Op) -> Transfer:
        mode, tile = op.attrs.get("mode", "cas"), op.operand("value").type
        operands = [
            self.slot(op.operand(name)) for name in ("expected", "value") if name in op.operands
        ]
        dtype = dtype_of(tile.element)
        used, floats = self.accesses[op].result_used, op.is_atomic_float_add

        def typed(x: np.ndarray) -> np.ndarray:
            return x.view(dtype) if floats else unsigned(x) if mode[0] == "u" else signed(x)

        def update(batch: Batch, site: Site) -> None:
            elements, shape = site.elements, batch.shape + tile.shape
            given = [np.broadcast_to(typed(batch.values[slot]), shape) for slot in operands]
            offsets, *lanes = elements.lanes(*given)
            flat = site.buffer.flat
            if mode != "cas" and not used:
                atomics.update(typed(flat), mode, offsets, *lanes)
                batch.machine.version += 1
                return
            found = atomics.exchange(typed(flat), mode, offsets, *lanes)
            if (signed(found) != flat[offsets]).any():
                batch.machine.version += 1
            result = given[0].copy() if mode == "cas" else np.zeros(shape, found.dtype)
            active = np.broadcast_to(True if elements.active is None else elements.active, shape)
            result[active] = found
            batch.values[self.slot(op.results[0])] = result.view(dtype)

        return update

    def fold(self, op: Op) -> Step:
        builtin = builtin_fold(op)
        return self.apply(op, builtin) if builtin else self.custom_fold(op)

    def custom_fold(self, op: Op) -> Step:
        """Runs the body on a batch whose axes are the blocks, the tile's other axes and its own."""
        body, axis, tile = op.regions[0], 3 + op.attrs["axis"], op.inputs[0].type.shape
        *inner, last = (each for each in body.ops if not self.is_fixed(each))
        steps = [step for each in inner for step in self.operation(each)]
        own = {*body.parameters, *(value for each in inner for value in each.results)}
        captured = {*INDEX_SLOTS, *self.slots({v for each in body.ops for v in each.inputs} - own)}
        operands, results, yielded = map(self.slots, (op.inputs, op.results, last.inputs))
        parameters = self.slots(body.parameters[0::2]) + self.slots(body.parameters[1::2])

        def step(batch: Batch) -> None:
            values = batch.values
            outer = [slot for slot in captured if values[slot] is not None]
            shape = batch_shape(*(values[slot] for slot in (*outer, *operands)))
            count, scratch = math.prod(shape), Batch(batch.machine, (), list(values))
            for slot in outer:
                rest = values[slot].shape[3:]
                scratch.values[slot] = np.broadcast_to(values[slot], shape + rest).reshape(
                    count, 1, 1, *rest
                )

            def combine(left: Tiles, right: Tiles) -> Tiles:
                for slot, value in zip(parameters, left + right, strict=True):
                    scratch.values[slot] = value
                for each in steps:
                    each(scratch)
                found = (scratch.values[slot] for slot in yielded)
                return [
                    np.zeros_like(like) if x is None else np.broadcast_to(x, like.shape)
                    for x, like in zip(found, left, strict=True)
                ]

            moved = [
                np.moveaxis(np.broadcast_to(values[s], shape + tile), axis, -1) for s in operands
            ]
            lines = [x.reshape(count, -1, x.shape[-1]) for x in moved]
            if op.kind is Kind.REDUCE:
                folded = [x.reshape(moved[0].shape[:-1]) for x in reduce_last_axis(lines, combine)]
            else:
                lines = scan_last_axis(lines, combine, op.attrs["reverse"])
                folded = [np.moveaxis(x.reshape(moved[0].shape), -1, axis) for x in lines]
            for slot, value in zip(results, folded, strict=True):
                values[slot] = value

        return step

    def _count_tiles(self, op: Op) -> Step:
        view, shape = op.attrs["view"], op.operands["shape"]
        axes = [
            (self.slot(result), self.slot(shape[axis]), length, dtype_of(result.type.element))
            for result, axis, length in zip(op.results, view.order, view.steps, strict=True)
        ]

        def step(batch: Batch) -> None:
            for result, size, length, dtype in axes:
                batch.values[result] = (-(-batch.values[size] // length)).astype(dtype)

        return step

    def _assert(self, op: Op) -> Step:
        condition = self.slot(op.inputs[0])

        def step(batch: Batch) -> None:
            holds = batch.values[condition]
            if not holds.all():
                each = np.broadcast_to(holds.reshape(*holds.shape[:3], -1).all(-1), batch.shape)
                block = batch.machine.block(int(batch.numbers()[~each].min()))
                reason = f": {op.attrs['text']}" if op.attrs["text"] else "."
                error = LaunchError(f"An assertion failed in block {block}{reason}", op.location)
                error.block = block
                raise error

        return step

    def _print(self, op: Op) -> Step:
        def step(batch: Batch) -> None:
            tiles = [
                whole(batch.values[self.slot(v)], v.type.shape)[0, 0, 0, ...] for v in op.inputs
            ]
            if not muted.get():
                sys.stdout.write(format_tiles(op.attrs["text"], tiles))

        return step

    SPECIAL = {Kind.TILE_COUNT: _count_tiles, Kind.ASSERT: _assert, Kind.PRINT: _print}
