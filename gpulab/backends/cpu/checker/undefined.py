"""How "undefined" spreads from operands to results.

Each value has a mark beside it: None if it is wholly defined, else an array that is zero for a
defined element and otherwise gives the number of the load that left it undefined.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from gpulab.backends.cpu.ops import PURE
from gpulab.backends.cpu.ops.table import per_tile, whole
from gpulab.tileir import Kind, Op

Mark = np.ndarray | None
# Takes the operands and their marks, of which at least one isn't None.
Rule = Callable[[Sequence[np.ndarray], Sequence[Mark]], Mark]

MARK = np.uint16


def merged(*marks: Mark) -> Mark:
    present = [mark for mark in marks if mark is not None]
    return reduce(np.maximum, present) if present else None


def filled(mark: Mark, like: np.ndarray) -> np.ndarray:
    return np.zeros((1,) * like.ndim, MARK) if mark is None else mark


def spread(mark: Mark, rank: int) -> Mark:
    """The mark of a scalar or a small tile, as one for a whole tile with `rank` axes."""
    return None if mark is None else per_tile(mark.reshape(*mark.shape[:3], -1).max(-1), rank)


def rule_for(op: Op) -> Rule:
    if op.kind in Kind.MOVE:
        return _moved(op)
    if op.kind is Kind.REPACK:
        return _repacked(op)
    if op.kind in Kind.FOLD:
        return _folded(op)
    if op.kind is Kind.MATMUL:
        return _product
    if op.kind is Kind.SELECT:
        return _selected
    if op.info.absorbs is not None:
        return _absorbing(op)
    return lambda operands, marks: merged(*marks)


def _moved(op: Op) -> Rule:
    function, tiles = PURE[op.name](op), op.info.moves

    def rule(operands: Sequence[np.ndarray], marks: Sequence[Mark]) -> Mark:
        moved = function(*map(filled, marks[:tiles], operands), *operands[tiles:])
        return merged(moved, *(spread(mark, len(op.type.shape)) for mark in marks[tiles:]))

    return rule


def _repacked(op: Op) -> Rule:
    source, target = op.inputs[0].type, op.type

    def rule(operands: Sequence[np.ndarray], marks: Sequence[Mark]) -> Mark:
        mark = whole(filled(marks[0], operands[0]), source.shape)
        if target.size >= source.size:
            return mark.repeat(target.size // source.size, -1)
        return mark.reshape(*mark.shape[:3], target.size, -1).max(-1)

    return rule


def _folded(op: Op) -> Rule:
    axis, direction = 3 + op.attrs["axis"], -1 if op.attrs.get("reverse") else 1
    along = (slice(None),) * axis + (slice(None, None, direction),)

    def rule(operands: Sequence[np.ndarray], marks: Sequence[Mark]) -> Mark:
        mark = filled(marks[0], operands[0])
        if op.kind is Kind.REDUCE:
            return mark.max(axis)
        return np.maximum.accumulate(mark[along], axis)[along]

    return rule


def _product(operands: Sequence[np.ndarray], marks: Sequence[Mark]) -> Mark:
    """A row of the left factor reaches a row of the result, and a column of the right a column.

    Zero doesn't cancel an undefined float, which may be a NaN. It does cancel an integer.
    """
    x, y, acc, *scales = marks
    if operands[0].dtype.kind == "i":
        x_matters = (operands[1] != 0) | (filled(y, operands[1]) != 0)
        y_matters = (operands[0] != 0) | (filled(x, operands[0]) != 0)
        x = None if x is None else x * x_matters.any(-1)[..., None, :]
        y = None if y is None else y * y_matters.any(-2)[..., None]
    sides = zip((x, y, *scales), (-1, -2, -1, -2), strict=False)
    return merged(acc, *(mark.max(axis, keepdims=True) for mark, axis in sides if mark is not None))


def _selected(operands: Sequence[np.ndarray], marks: Sequence[Mark]) -> Mark:
    condition, x, y = operands
    return merged(marks[0], np.where(condition, filled(marks[1], x), filled(marks[2], y)))


def _absorbing(op: Op) -> Rule:
    """`x & 0`, `x * 0` and `x | ~0` are defined, whatever the integer `x` is."""

    def rule(operands: Sequence[np.ndarray], marks: Sequence[Mark]) -> Mark:
        x, y = operands
        x_mark, y_mark = filled(marks[0], x), filled(marks[1], y)
        if op.info.absorbs:
            x, y = ~x, ~y
        decided = ((x == 0) & (x_mark == 0)) | ((y == 0) & (y_mark == 0))
        return np.maximum(x_mark, y_mark) * ~decided

    return rule
