"""The numbers that one thread computes. Equal expressions are one node, and simple ones are folded.

The types are bool, i32, i64, f32 and f64. Integers wrap, and an op whose name starts with `u` takes
them as unsigned. A shift's count is an i32 that is less than the width.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

WIDTHS = {"bool": 1, "i32": 32, "f32": 32, "i64": 64, "f64": 64}
INTEGER_OF = {"f32": "i32", "f64": "i64"}
_DTYPES = {"i32": "i4", "i64": "i8", "f32": "f4", "f64": "f8"}


def _binary(op: str, swapped: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    def method(self: Expr, other: Expr | float) -> Expr:
        return apply(op, *((self.like(other), self) if swapped else (self, self.like(other))))

    return method


class Expr:
    """One node of an expression.

    `value` is a constant's number, an input's name, or what the op reads or calls. A node whose
    `width` is over 1 is a vector, which is only moved to or from memory, or taken apart.
    """

    __slots__ = ("args", "made", "op", "type", "value", "width")

    def __init__(self, op: str, type: str, *args: Expr, value: Any = None, width: int = 1) -> None:
        self.op, self.type, self.args, self.value, self.width = op, type, args, value, width
        self.made: dict[tuple, Expr] = {}  # the nodes whose first varying operand is this one

    @property
    def known(self) -> Any:
        """A constant's number, and else None."""
        return self.value if self.op == "constant" else None

    def like(self, other: Expr | float) -> Expr:
        return other if isinstance(other, Expr) else constant(other, self.type)

    __add__, __radd__ = _binary("add"), _binary("add")
    __mul__, __rmul__ = _binary("mul"), _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    eq, below = _binary("eq"), _binary("ult")

    def __lshift__(self, count: Expr | int) -> Expr:
        return apply("shl", self, ZERO.like(count))

    def __rshift__(self, count: Expr | int) -> Expr:
        return apply("shr", self, ZERO.like(count))

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth until the shader runs.")

    def to(self, type: str, op: str = "convert") -> Expr:
        """By value. With "uconvert" the integer on either side is unsigned."""
        return self if type == self.type else apply(op, self, type=type)

    def bitcast(self, type: str) -> Expr:
        return self.to(type, "bitcast")


@lru_cache(maxsize=2**14)
def _constant(data: bytes, type: str) -> Expr:
    number = data != b"\0" if type == "bool" else np.frombuffer(data, _DTYPES[type]).item()
    return Expr("constant", type, value=number)


def constant(number: float, type: str = "i32") -> Expr:
    if type in INTEGER_OF:
        with np.errstate(over="ignore"):
            return _constant(np.array(number, _DTYPES[type]).tobytes(), type)
    width = WIDTHS[type]
    return _constant((int(number) % 2**width).to_bytes(-(-width // 8), "little"), type)


ZERO, TRUE = constant(0), constant(True, "bool")
_COMPARISONS = {"eq", "lt", "le", "ult", "ule"}


def apply(op: str, *args: Expr, type: str | None = None, value: Any = None, width: int = 1) -> Expr:
    """The node for a pure op, folded or simplified where it can be.

    Its type is by default its last operand's: but bool for a comparison, and the first's for a
    shift.
    """
    home = next((arg for arg in args if arg.op != "constant"), None)
    type = type or ("bool" if op in _COMPARISONS else args[0 if "sh" in op else -1].type)
    key = op, type, value, args
    if home is not None and key in home.made:
        return home.made[key]
    found = _folded(op, type, args) if home is None else None
    if found is None and op in _SIMPLER:
        found = _SIMPLER[op](type, *args)
    wide = {arg.op for arg in args if arg.type == "i64"}
    if found is None and op in _IN_WORDS and wide and wide <= {"join", "constant"}:
        found = _IN_WORDS[op](*args)
    if found is None:
        found = Expr(op, type, *args, value=value, width=width)
    if home is not None:
        home.made[key] = found
    return found


def select(condition: Expr, yes: Expr | float, no: Expr | float) -> Expr:
    typed = next((x for x in (yes, no) if isinstance(x, Expr)), ZERO)
    return apply("choose", condition, typed.like(yes), typed.like(no))


def opaque(x: Expr) -> Expr:
    """The same number, hidden from a driver that would simplify floats as if they were exact."""
    if WIDTHS[x.type] == 32:
        return apply("opaque", x.bitcast("i32")).bitcast(x.type)
    return join(opaque(low(x.bitcast("i64"))), high(x.bitcast("i64"))).bitcast(x.type)


def vector(parts: list[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else apply("vector", *parts, width=len(parts))


def part(whole: Expr, number: int) -> Expr:
    return whole if whole.width == 1 else apply("part", whole, value=number)


def join(low: Expr, high: Expr) -> Expr:
    return apply("join", low, high, type="i64")


def low(x: Expr) -> Expr:
    return x.to("i32")


def high(x: Expr) -> Expr:
    return apply("high", x, type="i32")


def _unsigned(x: Expr) -> int:
    return x.value % 2 ** WIDTHS[x.type]


_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": lambda x: -1 - x,
    "shl": operator.lshift, "shr": operator.rshift, "abs": abs, "min": min, "max": max,
    "eq": operator.eq, "lt": operator.lt, "le": operator.le, "convert": lambda x: x,
    "high": lambda x: x >> 32,
}  # fmt: skip
_UNSIGNED_FOLDS: dict[str, Callable[..., Any]] = {
    "ult": operator.lt, "ule": operator.le, "ushr": operator.rshift, "uconvert": lambda x: x,
    "join": lambda low, high: high << 32 | low,
}  # fmt: skip


def _folded(op: str, type: str, args: tuple[Expr, ...]) -> Expr | None:
    first = args[0]
    if op == "bitcast":
        return _constant(np.array(first.value, _DTYPES[first.type]).tobytes(), type)
    if first.type in INTEGER_OF:
        exact = op in ("neg", "abs") or (op == "convert" and type in INTEGER_OF)
        return constant(_FOLDS[op](first.value), type) if exact else None
    if op in _UNSIGNED_FOLDS:
        return constant(_UNSIGNED_FOLDS[op](*map(_unsigned, args)), type)
    return constant(_FOLDS[op](*(arg.value for arg in args)), type) if op in _FOLDS else None


def _commutative(op: str, neutral: int, absorbing: int | None) -> Callable[..., Expr | None]:
    def rule(type: str, x: Expr, y: Expr) -> Expr | None:
        if type in INTEGER_OF:
            return None
        if x.known is not None:
            return apply(op, y, x)
        if y.known == constant(neutral, type).value:
            return x
        if absorbing is not None and y.known == constant(absorbing, type).value:
            return y
        if y.known is not None and x.op == op and x.args[1].known is not None:
            return apply(op, x.args[0], apply(op, x.args[1], y))
        return None

    return rule


def _chosen(type: str, condition: Expr, yes: Expr, no: Expr) -> Expr | None:
    if condition.known is not None or yes is no:
        return yes if condition.known else no
    return select(condition.args[0], no, yes) if condition.op == "not" else None


def _converted(type: str, x: Expr) -> Expr | None:
    if (x.type, type) == ("i32", "i64"):
        return join(x, x >> 31)
    if x.op != "join":
        return None
    if type == "i32":
        return x.args[0]
    return low(x).to(type) if high(x) is low(x) >> 31 else None


def _compared(type: str, x: Expr, y: Expr) -> Expr | None:
    return (x if y.known else ~x) if x.type == "bool" and y.known is not None else None


def _bitcast(type: str, x: Expr) -> Expr | None:
    return x.args[0] if x.op == "bitcast" and x.args[0].type == type else None


_SIMPLER: dict[str, Callable[..., Expr | None]] = {
    "add": _commutative("add", 0, None),
    "mul": _commutative("mul", 1, 0),
    "and": _commutative("and", -1, 0),
    "or": _commutative("or", 0, -1),
    "xor": lambda type, x, y: x if y.known == 0 else None,
    "not": lambda type, x: x.args[0] if x.op == "not" else None,
    "choose": _chosen,
    "convert": _converted,
    "uconvert": lambda type, x: join(x, ZERO) if (x.type, type) == ("i32", "i64") else None,
    "high": lambda type, x: x.args[1] if x.op == "join" else None,
    "bitcast": _bitcast,
    **dict.fromkeys(("shl", "shr", "ushr"), lambda type, x, n: x if n.known == 0 else None),
    "eq": _compared,
}


def _upper_product(a: Expr, b: Expr) -> Expr:
    """The high word of the product of two unsigned words."""
    (a0, a1), (b0, b1) = ((x & 0xFFFF, apply("ushr", x, constant(16))) for x in (a, b))
    middle = a1 * b0 + apply("ushr", a0 * b0, constant(16))
    carries = (apply("ushr", x, constant(16)) for x in (middle, a0 * b1 + (middle & 0xFFFF)))
    return sum(carries, a1 * b1)


def _shifted_words(op: str, x: Expr, count: Expr) -> Expr:
    """A word's bits cross to the other in two steps, since no shift may be by 32."""
    small, by = count < 32, count & 31
    if op == "shl":
        crossing = apply("ushr", apply("ushr", low(x), constant(1)), 31 - by)
        return join(
            select(small, low(x) << by, 0), select(small, high(x) << by | crossing, low(x) << by)
        )
    upper, lower = apply(op, high(x), by), apply("ushr", low(x), by) | high(x) << 1 << 31 - by
    return join(
        select(small, lower, upper), select(small, upper, high(x) >> 31 if op == "shr" else 0)
    )


def _compared_words(op: str, x: Expr, y: Expr) -> Expr:
    if all(high(each) is low(each) >> 31 for each in (x, y)):
        return apply(op, low(x), low(y))
    ties = high(x).eq(high(y)) & apply(op if op == "eq" else "u" + op[-2:], low(x), low(y))
    return ties if op == "eq" else apply(op[:-2] + "lt", high(x), high(y)) | ties


def _each_word(op: str, *xs: Expr) -> Expr:
    return join(apply(op, *map(low, xs)), apply(op, *map(high, xs)))


# cuTile's addresses have 64 bits, and most adapters have no such type. So these ops are computed on
# pairs of 32-bit words. Most of the high words are never used, and are pruned.
_IN_WORDS: dict[str, Callable[..., Expr]] = {
    "add": lambda x, y: join(
        total := low(x) + low(y), high(x) + high(y) + select(total.below(low(x)), 1, 0)
    ),
    "sub": lambda x, y: join(
        low(x) - low(y), high(x) - high(y) - select(low(x).below(low(y)), 1, 0)
    ),
    "mul": lambda x, y: join(
        low(x) * low(y), _upper_product(low(x), low(y)) + low(x) * high(y) + high(x) * low(y)
    ),
    "neg": lambda x: 0 - x,
    "abs": lambda x: select(x < 0, -x, x),
    "min": lambda x, y: select(x < y, x, y),
    "max": lambda x, y: select(x < y, y, x),
    "umin": lambda x, y: select(x.below(y), x, y),
    "umax": lambda x, y: select(x.below(y), y, x),
    "choose": lambda c, x, y: join(select(c, low(x), low(y)), select(c, high(x), high(y))),
    **{op: partial(_each_word, op) for op in ("and", "or", "xor", "not")},
    **{op: partial(_shifted_words, op) for op in ("shl", "shr", "ushr")},
    **{op: partial(_compared_words, op) for op in _COMPARISONS},
}
