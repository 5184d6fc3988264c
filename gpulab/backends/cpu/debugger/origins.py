"""Each NaN and infinity carries a mark that says which op gave it, in which lane.

A mark is a rank, then the serial number of the op's run and the lane, both counted down. So the
largest of several is the gravest and then the first, and marks spread as those of undefined values do.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from gpulab.backends.cpu.checker.undefined import Mark, merged, rule_for
from gpulab.backends.cpu.ops.table import whole
from gpulab.tileir import Kind, Op, Value
from gpulab.tileir.ir import FLOAT_BITS

_LANE_BITS, _RANK_SHIFT = 24, 60
_LAST_LANE = (1 << _LANE_BITS) - 1
_LAST_SERIAL = (1 << _RANK_SHIFT - _LANE_BITS) - 1


class Rank(IntEnum):
    """How grave a value is. One that the kernel has made is graver than one that it was given.

    An infinity counts as given if a constant, padding or memory holds it, and a NaN only if memory does.
    """

    GIVEN_INFINITY = 1
    MADE_INFINITY = 2
    GIVEN_NAN = 3
    MADE_NAN = 4


def is_float(value: Value) -> bool:
    return value.type.element in FLOAT_BITS


def rank_of(mark: int) -> Rank:
    return Rank(mark >> _RANK_SHIFT)


def serial_of(mark: Any) -> Any:
    """Of a mark, or of an array of them."""
    return _LAST_SERIAL - (mark >> _LANE_BITS & _LAST_SERIAL)


def lane_of(mark: int) -> int:
    return _LAST_LANE - (mark & _LAST_LANE)


def inheritance(op: Op) -> Callable[[Sequence[np.ndarray], Sequence[Mark]], Mark]:
    """Takes a pure op's operands and their marks, and gives the marks that reach its results."""
    rule = rule_for(op)

    def inherit(operands: Sequence[np.ndarray], marks: Sequence[Mark]) -> Mark:
        if all(mark is None for mark in marks):
            return None
        if op.kind in Kind.FOLD:
            return rule(operands, [merged(*marks)])
        pairs = zip(marks, operands, strict=True)
        return rule(operands, [np.zeros((1,) * x.ndim, "i8") if m is None else m for m, x in pairs])

    return inherit


def marks_of(
    x: np.ndarray, shape: tuple[int, ...], inherited: Mark, serial: int, ranks: tuple[Rank, Rank]
) -> np.ndarray:
    """The marks of a tile that isn't all finite. `ranks` are those of a new infinity and a new NaN."""
    x = whole(x, shape)
    nan, lanes = np.isnan(x), np.arange(x.size, dtype="i8").reshape(x.shape)
    rank = np.where(nan, int(ranks[1]), int(ranks[0])).astype("i8")
    marks = rank << _RANK_SHIFT | (_LAST_SERIAL - serial) << _LANE_BITS | _LAST_LANE - lanes
    if inherited is not None:
        alike = (inherited >= Rank.GIVEN_NAN << _RANK_SHIFT) == nan
        marks = np.where(alike & (inherited != 0), inherited, marks)
    return marks * ~np.isfinite(x)
