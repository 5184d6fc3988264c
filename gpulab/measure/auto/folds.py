"""Whether a tile's size is part of the algorithm, because each tile is folded on its own."""

from collections.abc import Set

from gpulab.measure.auto.reach import place_of
from gpulab.tileir import Kind, Op, Program, Value
from gpulab.tileir.dataflow import Dataflow, carried

_FOLDS = Kind.FOLD | Kind.MATMUL


def _length(fold: Op) -> int:
    return fold.inputs[0].type.shape[fold.attrs.get("axis", -1)]


def own_fold(program: Program, other: Program, counters: Set[int]) -> Op | None:
    """A fold that has another length in `other`, and whose result isn't merged with other tiles'.

    `counters` number the variables of the loops that step through those tiles.
    """
    flow = Dataflow(program)
    lengths = {(place_of(op), _length(op)) for op in other.body.find(_FOLDS)}
    loops = [op for op in flow.ops if op.kind is Kind.FOR]
    loops = [loop for loop in loops if loop.regions[0].parameters[0].number in counters]
    running = {value for loop in loops for value in carried(loop)}
    for fold in program.body.find(_FOLDS):
        changed = (place_of(fold), _length(fold)) not in lengths
        of_one_tile = changed and running.isdisjoint(flow.ancestors(fold.inputs))
        if of_one_tile and _stays_apart(fold, flow, running):
            return fold
    return None


def _stays_apart(fold: Op, flow: Dataflow, running: set[Value]) -> bool:
    """It is merged by an atomic, or by an op that also takes what earlier turns have left."""
    own = set(fold.results)
    for op in flow.ops[flow.ops.index(fold) + 1 :]:
        if own.isdisjoint(op.inputs) or op.kind is Kind.UPDATE:
            continue
        spreads = op.kind is Kind.SHAPE and op.type.size > op.inputs[0].type.size
        if spreads or op.kind in Kind.STORE | Kind.EXIT | Kind.CONTROL:
            return True
        if running.isdisjoint(flow.ancestors(set(op.inputs) - own)):
            own.update(op.results)
    return False
