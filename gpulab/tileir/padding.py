"""What a load's padding does to the sums, maxima and products that it reaches."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpulab.tileir.dataflow import Dataflow, carried, exits_of
from gpulab.tileir.ir import FLOAT_BITS, Op, Value
from gpulab.tileir.kinds import PRODUCT, SUM, Kind

MODES = {"ZERO": 0.0, "NEG_INF": -math.inf, "POS_INF": math.inf}

_KEEPS = Kind.MOVE | Kind.CAST
_ENDS_IN = {"fma": SUM}
_UNKNOWN = math.nan


@dataclass(frozen=True)
class Spoiled:
    """A fold whose result the padding may change. `what` is its name in plain words.

    It is `certain` if the value that reaches the fold is known.
    """

    op: Op
    what: str
    certain: bool


def spoiled_by(flow: Dataflow, load: Op, padding: float) -> Spoiled | None:
    """The first fold that the padding reaches with a value that counts. `ct.where` stops it."""
    padded: dict[Value, float] = {load.results[0]: padding}
    magnitudes: set[Value] = set()  # never negative, so that 0 leaves their maximum as it is
    loops = [op for op in flow.ops if op.kind in Kind.LOOP]
    variables = {value for loop in loops for value in carried(loop) if value.type.size > 1}
    for op in flow.ops:
        given = [padded.get(value) for value in op.inputs]
        if op.regions and op.kind not in Kind.FOLD:
            continue
        if all(x is None for x in given):
            continue
        if op.kind is Kind.CONTINUE:
            loop = next(each for each in loops if op in exits_of(each))
            padded |= {v: x for v, x in zip(loop.results, given, strict=False) if x is not None}
        fold = op.info.fold or _ENDS_IN.get(op.name)
        if fold and not variables.isdisjoint(op.inputs):
            # An accumulator stands for a fold across the turns: its own part is neutral.
            neutral = fold.neutral
            given = [
                neutral if v in variables else x for v, x in zip(op.inputs, given, strict=True)
            ]
        if op.kind is Kind.MATMUL and any(x not in (None, 0) for x in given[:2]):
            return Spoiled(op, "matmul", not any(x != x for x in given[:2]))
        if op.kind in Kind.FOLD:
            what, neutral = _fold(op)
            if given[0] != neutral and not (
                what == "max" and given[0] == 0 and op.inputs[0] in magnitudes
            ):
                return Spoiled(op, what, given[0] == given[0] and neutral == neutral)
        elif op.results and op.kind not in (Kind.SELECT, Kind.MATMUL):
            if _never_negative(op, magnitudes):
                magnitudes.add(op.results[0])
            padded[op.results[0]] = _through(op, given)
    return None


def neutral_mode(flow: Dataflow, load: Op) -> str | None:
    """The name of the padding mode that changes none of the folds after `load`, if there is one."""
    element = load.type.element
    has_infinity = element in FLOAT_BITS and not element.endswith(("fn", "fnu"))
    modes = (name for name, value in MODES.items() if has_infinity or not value)
    return next((name for name in modes if not spoiled_by(flow, load, MODES[name])), None)


def cure_for(flow: Dataflow, load: Op) -> str:
    mode = neutral_mode(flow, load)
    if mode is None:
        return "No padding leaves the result as it is: mask those elements with ct.where."
    given = f"padding_mode=ct.PaddingMode.{mode}" if "view" in load.attrs else None
    given = given or f"padding_value={_spelled(MODES[mode])}"
    return f"Give the load {given}, or mask those elements with ct.where."


def _spelled(value: float) -> str:
    return f'float("{value}")' if value else "0"


def _fold(op: Op) -> tuple[str, float]:
    """The fold's name in plain words, and the value that leaves its result as it is."""
    body = op.regions[0].ops
    if body[0].info.fold and len(body) == 2:
        return body[0].info.fold
    tests = [each for each in body if each.kind is Kind.COMPARISON]
    order = next((t.attrs["predicate"] for t in tests if t.attrs["predicate"] in ("gt", "lt")), "")
    if len(op.inputs) == 2 and order:
        return ("argmax", -math.inf) if order == "gt" else ("argmin", math.inf)
    return op.name, _UNKNOWN


def _never_negative(op: Op, magnitudes: set[Value]) -> bool:
    if op.kind in _KEEPS:
        return magnitudes.issuperset(op.inputs[: op.info.moves or 1])
    squares = op.info.fold is PRODUCT and op.inputs[0] is op.inputs[1]
    return _THROUGH.get(op.name) is abs or (squares and op.type.element in FLOAT_BITS)


def _through(op: Op, given: list[float | None]) -> float:
    """The padding after an elementwise op, or NaN if that is unknown.

    Operands without padding are taken to be finite, and such factors to be positive.
    """
    if op.name in _THROUGH:
        return _THROUGH[op.name](*given)
    return next(x for x in given if x is not None) if op.kind in _KEEPS else _UNKNOWN


def _sum(*terms: float | None) -> float:
    known = [x for x in terms if x is not None]
    return sum(known) if len(known) == 2 or math.isinf(known[0]) else _UNKNOWN


def _product(*factors: float | None) -> float:
    return math.prod(x for x in factors if x is not None)


def _extreme(choose: np.ufunc) -> Callable[..., float]:
    return lambda x, y: _UNKNOWN if x is None or y is None else float(choose(x, y))


# An operand that holds no padding is None.
_THROUGH: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("addf", "addi"), _sum),
    **dict.fromkeys(("subf", "subi"), lambda x, y: _sum(x, y and -y)),
    **dict.fromkeys(("mulf", "muli"), _product),
    **dict.fromkeys(("maxf", "maxi"), _extreme(np.maximum)),
    **dict.fromkeys(("minf", "mini"), _extreme(np.minimum)),
    **dict.fromkeys(("negf", "negi"), lambda x: -x),
    **dict.fromkeys(("absf", "absi"), abs),
    **dict.fromkeys(("exp", "exp2"), lambda x: math.exp(x) if x <= 0 else _UNKNOWN),
    **dict.fromkeys(("sqrt", "sin", "tan", "sinh", "tanh"), lambda x: _UNKNOWN if x else x),
    "divf": lambda x, y: x if y is None else _UNKNOWN,
    "fma": lambda x, y, z: _sum(None if x is y is None else _product(x, y), z),
    "ftoi": lambda x: _UNKNOWN,
}
