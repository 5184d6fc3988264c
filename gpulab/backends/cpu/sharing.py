"""Finds the work that the blocks of a matrix product have in common."""

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.tileir import Kind, Op, Value
from gpulab.tileir.dataflow import Dataflow, carried, exits_of


def deferrable_products(flow: Dataflow) -> set[Op]:
    """The products that add to a loop's accumulator, where nothing else looks at it."""
    found = set()
    for loop in (op for op in flow.ops if op.kind is Kind.FOR):
        exits = list(exits_of(loop))
        for variable, value in zip(carried(loop), exits[0].inputs if exits else (), strict=False):
            op = flow.producer.get(value)
            if (
                len(exits) == 1
                and op in loop.regions[0].ops
                and op.kind is Kind.MATMUL
                and "x_scale" not in op.operands
                and op.operand("acc") is variable
                and op.type.element in ("f32", "f64")  # the others round or saturate in every turn
                and flow.uses[variable] == flow.uses[value] == 1
            ):
                found.add(op)
    return found


def shared_indices(op: Op) -> list[Value]:
    """The tile indices that stay the same throughout a loop of matrix products."""
    if op.kind is not Kind.FOR or not op.regions[0].find(Kind.MATMUL):
        return []
    inside = list(op.walk())
    own = {value for each in inside for value in each.results}
    own.update(value for each in inside for region in each.regions for value in region.parameters)
    indices = (v for each in inside for v in each.operands.get("index", ()) if not v.type.shape)
    return list(dict.fromkeys(value for value in indices if value not in own))


def share_tiles(batch: Batch, slots: list[int]) -> None:
    """Rearranges a row of blocks so that each index varies along one axis, if it can be done.

    That recovers the rows and columns of a one-dimensional or a swizzled grid.
    """
    values = batch.values
    slots = [slot for slot in slots if values[slot].size == batch.size > 3]
    if batch.size not in batch.shape or len(slots) < 2:
        return
    runs = [int(np.argmax(values[slot].ravel() != values[slot].flat[0])) for slot in slots]
    columns = max(runs)
    if columns > 1 and batch.size % columns == 0:
        batch.fold(columns)
        for slot in slots:
            for line in (values[slot][:, :1], values[slot][:, :, :1]):
                if (line == values[slot]).all():
                    values[slot] = line
                    break
