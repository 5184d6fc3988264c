"""What a load's padding does to the sums, maxima and products that it reaches."""

import math
from dataclasses import dataclass

import numpy as np

from gpulab.tileir.counts import MATRIX_PRODUCTS
from gpulab.tileir.dataflow import LOOPS, Dataflow, carried, exits_of
from gpulab.tileir.ir import FLOAT_BITS, Op, Value

MODES = {"ZERO": 0.0, "NEG_INF": -math.inf, "POS_INF": math.inf}

# Each fold's name, and the value that leaves it as it is.
_FOLDS = {
    "addf": ("sum", 0.0), "addi": ("sum", 0.0), "mulf": ("product", 1.0), "muli": ("product", 1.0),
    "maxf": ("max", -math.inf), "maxi": ("max", -math.inf),
    "minf": ("min", math.inf), "mini": ("min", math.inf),
}  # fmt: skip
_KEEPS = ("reshape", "permute", "broadcast", "extract", "cat", "ftof", "itof", "exti", "trunci")
_ZERO_AT_ZERO = ("sqrt", "sin", "tan", "sinh", "tanh")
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
    loops = [op for op in flow.ops if op.name in LOOPS]
    variables = {value for loop in loops for value in carried(loop) if value.type.size > 1}
    for op in flow.ops:
        given = [padded.get(value) for value in op.inputs]
        if op.regions and op.name not in ("reduce", "scan"):
            continue
        if all(x is None for x in given):
            continue
        if op.name == "continue":
            loop = next(each for each in loops if op in exits_of(each))
            padded |= {v: x for v, x in zip(loop.results, given, strict=False) if x is not None}
        if not variables.isdisjoint(op.inputs) and op.name in (*_FOLDS, "fma"):
            # An accumulator stands for a fold across the turns: its own part is neutral.
            neutral = _FOLDS.get(op.name, _FOLDS["addf"])[1]
            given = [
                neutral if v in variables else x for v, x in zip(op.inputs, given, strict=True)
            ]
        if op.name in MATRIX_PRODUCTS and any(x not in (None, 0) for x in given[:2]):
            return Spoiled(op, "matmul", not any(x != x for x in given[:2]))
        if op.name in ("reduce", "scan"):
            what, neutral = _fold(op)
            if given[0] != neutral and not (
                what == "max" and given[0] == 0 and op.inputs[0] in magnitudes
            ):
                return Spoiled(op, what, given[0] == given[0] and neutral == neutral)
        elif op.results and op.name not in ("select", *MATRIX_PRODUCTS):
            squares = op.name == "mulf" and op.inputs[0] is op.inputs[1]
            if op.name in ("absf", "absi") or squares or (
                op.name in _KEEPS and op.inputs[0] in magnitudes
            ):  # fmt: skip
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
    body = op.regions[0].ops
    if body[0].name in _FOLDS and len(body) == 2:
        return _FOLDS[body[0].name]
    tests = [each for each in body if each.name in ("cmpf", "cmpi")]
    order = next((t.attrs["predicate"] for t in tests if t.attrs["predicate"] in ("gt", "lt")), "")
    if len(op.inputs) == 2 and order:
        return ("argmax", -math.inf) if order == "gt" else ("argmin", math.inf)
    return op.name, _UNKNOWN


def _through(op: Op, given: list[float | None]) -> float:
    """The padding after an elementwise op. Other operands are finite, and factors positive."""
    name, (x, *rest) = op.name, given
    if name in _KEEPS:
        return next(each for each in given if each is not None)
    if name in ("mulf", "muli", "divf", "fma"):
        factors = [each for each in given[:2] if each is not None]
        x = _UNKNOWN if name == "divf" and given[1] is not None else math.prod(factors)
        if name != "fma":
            return x
        name, x, rest = "addf", x if factors else None, given[2:]
    if name in ("addf", "addi", "subf", "subi"):
        y = rest[0] if rest[0] is None or name.startswith("add") else -rest[0]
        known = [each for each in (x, y) if each is not None]
        return sum(known) if len(known) == 2 or math.isinf(known[0]) else _UNKNOWN
    if x is None:
        return _UNKNOWN
    if name in _FOLDS and rest[0] is not None:
        return float((np.maximum if name.startswith("max") else np.minimum)(x, rest[0]))
    if name in ("exp", "exp2"):
        return math.exp(min(x, 0)) if x <= 0 else _UNKNOWN
    if name in ("negf", "negi", "absf", "absi"):
        return -x if name.startswith("neg") else abs(x)
    return x if x == 0 and name in _ZERO_AT_ZERO else _UNKNOWN
