"""Finds each maximum on which no output depends, as the one that keeps a softmax from overflowing.

Its gradient sums to 0, so it can count as a constant. The proof adds an unknown to each element of
the maximum, and follows how that shifts or scales the later values until it has cancelled.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from gpulab.derive.gradients.activity import Activity, last_values
from gpulab.derive.gradients.rules import plain_fold
from gpulab.tileir.dataflow import carried, initial
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import MAX, MIN, SUM, Kind
from gpulab.tileir.rewriting import Rewriter, rewrite
from gpulab.tileir.table import OPS

_LN2 = Fraction(math.log(2))


class _Remains(Exception):
    """The unknown may reach an output."""


@dataclass(frozen=True, eq=False)
class _Drift:
    """How a value changes when an unknown, u, is added to the maximum.

    The value gains `now * u + before * v`, where v is the unknown of the loop's previous turn. If
    it `scales`, it is multiplied by the exp of that instead. The unknown has an element for each of
    the maximum's, and `which` says which of them each lane sees.
    """

    scales: bool
    now: Fraction
    before: Fraction
    which: np.ndarray

    def times(self, factor: Fraction | int) -> "_Drift":
        return replace(self, now=self.now * factor, before=self.before * factor)


Drift = _Drift | None  # None for a value that stays as it is


def with_constant_peaks(activity: Activity) -> Program:
    """Marks each maximum or minimum that cancels as `settled`, so that it passes no gradient on."""
    ops = activity.facts.ops
    if not any(op.name in _EXPONENTIALS for op in ops):
        return activity.program
    settled: set[Op] = set()
    for op in reversed(ops):  # a running maximum may go on in a later loop
        active = _is_extreme(op) and op.results[0] in activity.values
        if active and _Cancellation(activity, op, settled).holds():
            settled.add(op)

    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        return b.copy(replace(op, attrs=op.attrs | {"settled": True})) if op in settled else None

    return rewrite(activity.program, rule) if settled else activity.program


def _is_extreme(op: Op) -> bool:
    return (plain_fold(op) if op.kind is Kind.REDUCE else OPS[op.name].fold) in (MAX, MIN)


def _require(condition: Any) -> None:
    if not condition:
        raise _Remains


def _same(x: Drift, y: Drift) -> bool:
    if x is None or y is None:
        return x is y
    alike = (x.scales, x.now, x.before) == (y.scales, y.now, y.before)
    return alike and np.array_equal(x.which, y.which)


def _joined(scales: bool, x: Drift, y: Drift, sign: int = 1) -> Drift:
    """Shifts add in a sum, and the exponents of scales in a product."""
    _require(all(each.scales == scales for each in (x, y) if each))
    if x is None or y is None:
        return y.times(sign) if y else x
    _require(np.array_equal(x.which, y.which))
    now, before = x.now + sign * y.now, x.before + sign * y.before
    return replace(x, now=now, before=before) if now or before else None


def _folded(x: _Drift, axis: int) -> _Drift:
    """The lanes along the axis must drift together. It is kept, with length 1."""
    first = np.take(x.which, [0], axis)
    _require((x.which == first).all())
    return replace(x, which=first)


def _summed(op: Op, x: _Drift) -> _Drift:
    _require(plain_fold(op) is SUM)
    return replace(x, which=_folded(x, op.attrs["axis"]).which.reshape(op.type.shape))


_Rules = dict[str, Callable[[Op, _Drift], _Drift]]
_MOVES: _Rules = {
    "ftof": lambda op, x: x,
    "reshape": lambda op, x: replace(x, which=x.which.reshape(op.type.shape)),
    "broadcast": lambda op, x: replace(x, which=np.broadcast_to(x.which, op.type.shape)),
    "permute": lambda op, x: replace(x, which=x.which.transpose(op.attrs["permutation"])),
}
_EXPONENTIALS: _Rules = {
    "exp": lambda op, x: replace(x, scales=True),
    "exp2": lambda op, x: replace(x, scales=True).times(_LN2),
}
# For an op of one operand, by whether that scales.
_OF_ONE: dict[bool, _Rules] = {
    False: {**_MOVES, **_EXPONENTIALS, "negf": lambda op, x: x.times(-1)},
    True: {
        **_MOVES,
        "negf": lambda op, x: x,
        "log": lambda op, x: replace(x, scales=False),
        "log2": lambda op, x: replace(x, scales=False).times(1 / _LN2),
        "reduce": _summed,
    },
}


class _Cancellation:
    """The proof that no output depends on the op `peak`.

    The `settled` ops are already proved not to matter, so their results count as unchanged.
    """

    def __init__(self, activity: Activity, peak: Op, settled: Collection[Op]) -> None:
        self.body, self.number = activity.program.body, activity.facts.number
        self.peak, self.settled = peak, settled
        self.drifts: dict[Value, Drift] = {}

    def holds(self) -> bool:
        try:
            self._run(self.body.ops)
        except _Remains:
            return False
        return True

    def _run(self, ops: Sequence[Op], closed: bool = True) -> None:
        """Follows the drifts through these ops. A drift that reaches an exit fails the proof.

        They are `closed` if they include their region's exit. Only then can a later loop be
        followed.
        """
        for place, op in enumerate(ops):
            if op is self.peak:  # it may be anything, whatever it is computed from
                which = np.arange(op.type.size).reshape(op.type.shape)
                self.drifts[op.results[0]] = _Drift(False, Fraction(1), Fraction(0), which)
            elif op.kind is Kind.FOR and self.peak in op.regions[0].ops:
                self._own_loop(op)
            elif op in self.settled or not any(map(self.drifts.get, op.inputs)):
                self.drifts.update(dict.fromkeys(op.results))
                for region in op.regions:
                    self.drifts.update(dict.fromkeys(region.parameters))
                    self._run(region.ops)
            elif op.kind is Kind.FOR:
                _require(closed)
                self._later_loop(op, ops[place + 1 :])
            else:
                _require(len(op.results) == 1)
                self.drifts[op.results[0]] = self._drift(op)

    def _turn(self, loop: Op, drifts: Sequence[Drift]) -> list[Drift]:
        self.drifts.update(zip(carried(loop), drifts, strict=True))
        self._run(loop.regions[0].ops[:-1], closed=False)
        return list(map(self.drifts.get, last_values(loop)))

    def _own_loop(self, loop: Op) -> None:
        """By induction: each turn must leave its variables with the drifts that the first does."""
        first = self._turn(loop, [None] * len(loop.results))
        aged = [x and replace(x, now=Fraction(0), before=x.now) for x in first]
        _require(all(map(_same, first, self._turn(loop, aged))))
        self.drifts.update(zip(loop.results, first, strict=True))

    def _later_loop(self, loop: Op, rest: Sequence[Op]) -> None:
        """A loop whose variables start with drifts must cancel them in its first turn.

        It may also take no turns, so the `rest` of the ops must cancel them too.
        """
        given = list(map(self.drifts.get, initial(loop)))
        _require(not any(self._turn(loop, given)))
        _require(not any(self._turn(loop, none := [None] * len(given))))
        self.drifts.update(zip(loop.results, given, strict=True))
        self._run(rest)
        self.drifts.update(zip(loop.results, none, strict=True))

    def _drift(self, op: Op) -> Drift:
        drifts = list(map(self.drifts.get, op.inputs))
        if op.name in _OF_SEVERAL:
            return _OF_SEVERAL[op.name](self, op, *drifts)
        x = drifts[0]
        if len(drifts) > 1 or x is None or op.name not in (rules := _OF_ONE[x.scales]):
            raise _Remains
        return rules[op.name](op, x)

    def quotient(self, op: Op, x: Drift, y: Drift) -> Drift:
        if x and not x.scales and y is None:
            return x.times(1 / self._factor(op.inputs[1]))
        return _joined(True, x, y, -1)

    def selected(self, op: Op, condition: Drift, x: Drift, y: Drift) -> Drift:
        _require(condition is None)
        return self._either(x, y, op.inputs[1:])

    def fused(self, op: Op, _x: Drift, _y: Drift, z: Drift) -> Drift:
        return self.sum(self.product(*op.inputs[:2]), z, (None, op.inputs[2]), 1)

    def accumulated(self, op: Op, x: Drift, y: Drift, total: Drift) -> Drift:
        return self._either(self._matrices(op, x, y), total, (None, op.inputs[2]))

    def _factor(self, value: Value) -> Fraction:
        if not (number := self.number(value)) or not math.isfinite(number):
            raise _Remains
        return Fraction(float(number))

    def product(self, left: Value, right: Value) -> Drift:
        x, y = self.drifts.get(left), self.drifts.get(right)
        if x and not x.scales:
            return x.times(self._factor(right))
        return y.times(self._factor(left)) if y and not y.scales else _joined(True, x, y)

    def sum(self, x: Drift, y: Drift, values: Sequence[Value | None], sign: int) -> Drift:
        if any(each.scales for each in (x, y) if each):
            return self._either(x, y, values)
        return _joined(False, x, y, sign)

    def _either(self, x: Drift, y: Drift, values: Sequence[Value | None]) -> Drift:
        """The drift that both have. A 0 has any scale, and an infinity any shift."""
        for drift, other in ((x, values[1]), (y, values[0])):
            number = self.number(other) if other else None
            if drift and number is not None and abs(number) == (0 if drift.scales else math.inf):
                return drift
        _require(_same(x, y))
        return x

    def _matrices(self, op: Op, x: Drift, y: Drift) -> Drift:
        def outer(factor: _Drift, axis: int) -> _Drift:
            _require(factor.scales)
            which = np.broadcast_to(_folded(factor, axis).which, op.type.shape)
            return replace(factor, which=which)

        return _joined(True, x and outer(x, -1), y and outer(y, -2))


_OF_SEVERAL: dict[str, Callable[..., Drift]] = {
    "addf": lambda proof, op, x, y: proof.sum(x, y, op.inputs, 1),
    "subf": lambda proof, op, x, y: proof.sum(x, y, op.inputs, -1),
    "mulf": lambda proof, op, *_: proof.product(*op.inputs),
    "divf": _Cancellation.quotient,
    "select": _Cancellation.selected,
    "fma": _Cancellation.fused,
    "mmaf": _Cancellation.accumulated,
}
