"""The elementwise ops, on one element. They give the CPU backend's answers, as docs/webgpu.md says."""

from collections.abc import Callable
from functools import partial

from gpulab.backends.webgpu.threads import functions, narrow
from gpulab.backends.webgpu.threads.functions import is_nan
from gpulab.backends.webgpu.threads.nodes import (
    WIDTHS,
    ZERO,
    Expr,
    apply,
    join,
    low,
    opaque,
    select,
)
from gpulab.tileir import Op
from gpulab.tileir.ir import BITS, FLOAT_BITS

Rule = Callable[..., Expr]  # it takes the op, and then a node for each operand


def _float(function: Rule) -> Rule:
    def rule(op: Op, *xs: Expr) -> Expr:
        flushed = functions.flushed if op.attrs.get("ftz") else lambda x: x
        result = flushed(function(*map(flushed, xs)))
        return narrow.rounded(result, op.type.element) if op.info.rounds else result

    return rule


def _terms(x: Expr, depth: int = 3) -> set:
    """What a driver could take a sum apart into. All constants count as one, since it adds them up."""
    if x.known is not None:
        return {"constant"}
    if not depth:
        return {x}
    if x.op == "bitcast" and (word := x.args[0]).op == "opaque":
        return _terms(word.args[0].bitcast(x.type), depth)
    if x.op in ("mul", "fma"):
        return _product_terms(*x.args[:2]).union(*(_terms(z, depth - 1) for z in x.args[2:]))
    parts = x.args if x.op in ("add", "sub", "neg") else ()
    return {x}.union(*(_terms(each, depth - 1) for each in parts))


def _product_terms(x: Expr, y: Expr) -> set:
    factors = {each.args[0] if each.op == "neg" else each for each in (x, y) if each.known is None}
    return factors if x.known is not None or y.known is not None else {frozenset(factors)}


def _sum(primitive: str) -> Rule:
    """The rule for a sum, which hides operands from the driver if they have a term in common.

    Drivers take `(x + c) - c` for `x`, which undoes a rounding trick or a compensated sum.
    """

    def total(*xs: Expr) -> Expr:
        first = _product_terms(*xs[:2]) if primitive == "fma" else _terms(xs[0])
        if not first.isdisjoint(_terms(xs[-1])):
            xs = tuple(x if x.known is not None else opaque(x) for x in xs)
        return apply(primitive, *xs)

    return total


def _unless_approximate(exact: Rule, primitive: str) -> Rule:
    def rule(op: Op, *xs: Expr) -> Expr:
        plain = op.attrs["rounding"] == "approx" or op.type.element == "f64"
        return _float(partial(apply, primitive) if plain else exact)(op, *xs)

    return rule


def _extreme(function: Rule) -> Rule:
    def rule(op: Op, x: Expr, y: Expr) -> Expr:
        result = _float(function)(op, x, y)
        if not op.attrs["propagate_nan"]:
            return result
        return select(is_nan(x), x, select(is_nan(y), y, result))

    return rule


def _compare(predicate: str, sign: str, x: Expr, y: Expr) -> Expr:
    if predicate in ("eq", "ne"):
        return x.eq(y) if predicate == "eq" else ~x.eq(y)
    return apply(f"{sign}l{predicate[1]}", *((x, y) if predicate[0] == "l" else (y, x)))


def _compare_floats(op: Op, x: Expr, y: Expr) -> Expr:
    predicate, ordered = op.attrs["predicate"], op.attrs["ordered"]
    if x is y:
        holds = predicate in ("eq", "le", "ge")
        return select(is_nan(x), is_nan(x).like(not ordered), is_nan(x).like(holds))
    result = _compare(predicate, "", x, y)
    if ordered == (predicate != "ne"):
        return result
    return select(is_nan(x) | is_nan(y), not ordered, result)


def _integers(op: Op, *xs: Expr) -> list[Expr]:
    return [narrow.integer(x, op.inputs[0].type.element, op.attrs.get("signed", True)) for x in xs]


def _sign(op: Op) -> str:
    return "" if op.attrs.get("signed", True) else "u"


def _integer(function: Rule) -> Rule:
    return lambda op, *xs: narrow.wrapped(function(op, *_integers(op, *xs)), op.type.element)


def _plain_integer(primitive: str) -> Rule:
    return _integer(lambda op, *xs: apply(_sign(op) + primitive, *xs))


def _truncated(op: Op, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder. Drivers disagree about `%` of a negative number."""
    quotient = apply(_sign(op) + "div", x, select(y.eq(0), 1, y))
    return quotient, x - quotient * y


def _quotient(op: Op, x: Expr, y: Expr) -> Expr:
    mode, count = op.attrs["rounding"], y.known or 0
    if mode == "down" and not _sign(op) and count > 0 and count.bit_count() == 1:
        return x >> count.bit_length() - 1
    quotient, rest = _truncated(op, x, y)
    negative = ZERO.eq(1) if _sign(op) else (x ^ y) < 0
    if mode == "up":
        return select(rest.eq(0) | negative, quotient, quotient + 1)
    return select(~rest.eq(0) & negative, quotient - 1, quotient) if mode == "down" else quotient


def _shift(op: Op, x: Expr, count: Expr, primitive: str) -> Expr:
    """As on an NVIDIA GPU, a count past the width shifts everything out."""
    width = WIDTHS[x.type]
    beyond = x >> width - 1 if primitive == "shr" else 0
    return select(low(count).below(width), apply(primitive, x, low(count) & width - 1), beyond)


def _extended(op: Op, x: Expr) -> Expr:
    return _integers(op, x)[0].to(narrow.TYPES[op.type.element], _sign(op) + "convert")


def _integer_to_float(op: Op, x: Expr) -> Expr:
    element = op.type.element
    return narrow.rounded(
        _integers(op, x)[0].to(narrow.TYPES[element], _sign(op) + "convert"), element
    )


def _float_to_float(op: Op, x: Expr) -> Expr:
    source, target = op.inputs[0].type.element, op.type.element
    if source.startswith("f8") and FLOAT_BITS[target] > 8:
        return x.to(narrow.TYPES[target])
    return narrow.rounded(x, target)


def _float_to_integer(op: Op, x: Expr) -> Expr:
    """It saturates, at 16 bits or more, and a NaN gives what an NVIDIA GPU makes of it."""
    element = op.type.element
    if element == "i1":
        return ~x.eq(0)
    width = max(BITS[element], 16)
    least = 0 if _sign(op) else -(2 ** (width - 1))
    result = x.to(narrow.TYPES[element], _sign(op) + "convert")
    if width == 64 and _sign(op):  # NVIDIA's driver saturates the low word of such a conversion
        upper = apply("floor", x * 2.0**-32)
        result = join(*(each.to("i32", "uconvert") for each in (x - upper * 2.0**32, upper)))
    result = select(x >= least + 2**width, least + 2**width - 1, select(x <= least, least, result))
    of_nan = 2 ** (width - 1) if 64 in (width, WIDTHS[x.type]) else 0
    return narrow.wrapped(select(is_nan(x), of_nan, result), element)


def _bitcast(op: Op, x: Expr) -> Expr:
    return narrow.decoded(narrow.encoded(x, op.inputs[0].type.element), op.type.element)


def _pure(primitive: str) -> Rule:
    return lambda op, *xs: apply(primitive, *xs)


_FLOATS: dict[str, Rule] = {
    "addf": _sum("add"), "subf": _sum("sub"), "mulf": partial(apply, "mul"),
    "negf": partial(apply, "neg"), "absf": partial(apply, "abs"), "fma": _sum("fma"),
    "ceil": partial(apply, "ceil"), "floor": partial(apply, "floor"), "remf": functions.remainder,
    "exp": functions.exp, "exp2": functions.exp2, "log": functions.log, "log2": functions.log2,
    "sin": functions.sin, "cos": functions.cos, "tan": lambda x: functions.sin(x) / functions.cos(x),
    "sinh": functions.sinh, "cosh": functions.cosh, "tanh": functions.tanh,
    "rsqrt": lambda x: 1 / apply("sqrt", x), "atan2": functions.atan2,
    "fpowf": functions.power, "fpowi": lambda x, n: functions.power(x, n.to(x.type)),
}  # fmt: skip

ELEMENTWISE: dict[str, Rule] = {
    **{name: _float(function) for name, function in _FLOATS.items()},
    "divf": _unless_approximate(functions.divide, "div"),
    "sqrt": _unless_approximate(functions.root, "sqrt"),
    "maxf": _extreme(functions.larger),
    "minf": _extreme(functions.smaller),
    "addi": _plain_integer("add"),
    "subi": _plain_integer("sub"),
    "muli": _plain_integer("mul"),
    "negi": _plain_integer("neg"),
    "absi": _plain_integer("abs"),
    "maxi": _plain_integer("max"),
    "mini": _plain_integer("min"),
    "andi": _pure("and"),
    "ori": _pure("or"),
    "xori": lambda op, x, y: ~x.eq(y) if x.type == "bool" else x ^ y,
    "divi": _integer(_quotient),
    "remi": _integer(lambda op, x, y: _truncated(op, x, y)[1]),
    "shli": _integer(partial(_shift, primitive="shl")),
    "shri": _integer(lambda op, x, count: _shift(op, x, count, _sign(op) + "shr")),
    "offset": lambda op, pointer, count: pointer + low(count),
    "cmpf": _compare_floats,
    "cmpi": lambda op, *xs: _compare(op.attrs["predicate"], _sign(op), *_integers(op, *xs)),
    "select": _pure("choose"),
    "ftof": _float_to_float,
    "itof": _integer_to_float,
    "ftoi": _float_to_integer,
    "exti": _extended,
    "trunci": lambda op, x: narrow.wrapped(x, op.type.element),
    "bitcast": _bitcast,
    "int_to_ptr": lambda op, x: low(x),
}
