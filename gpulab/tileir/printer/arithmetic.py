"""Rules for elementwise ops."""

from typing import Any

from gpulab.tileir.ir import Op, Value
from gpulab.tileir.printer import literals
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.printer.writer import Rule, SourceWriter, call, refusal

_ROUNDINGS = {
    "even": "RN", "zero": "RZ", "down": "RM", "up": "RP", "away": "RA", "approx": "APPROX",
    "full": "FULL",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def options(op: Op, default_rounding: str = "even") -> dict[str, Any]:
    """The keywords in which an op differs from cuTile's defaults."""
    rounding = op.attrs.get("rounding", default_rounding)
    found = {
        "rounding_mode": rounding != default_rounding and f"ct.RoundingMode.{_ROUNDINGS[rounding]}",
        "flush_to_zero": op.attrs.get("ftz"),
        "propagate_nan": op.attrs.get("propagate_nan"),
    }
    return {name: value for name, value in found.items() if value}


def _sign(op: Op) -> bool | None:
    if op.attrs.get("signed") and op.inputs[0].type.element == "i1":
        raise refusal(op, "cuTile's booleans are unsigned")
    return op.attrs.get("signed")


def _applied(function: str, symbol: str | None, operands: list[str], given: dict[str, Any]) -> str:
    if symbol is None or given:
        return call(f"ct.{function}", *operands, **given)
    return f"({symbol.join(operands) if len(operands) > 1 else symbol + operands[0]})"


def function(name: str, symbol: str | None = None, default_rounding: str = "even") -> Rule:
    """`ct.name(...)`, or the operator where there is one and no option is set."""

    def rule(w: SourceWriter, op: Op) -> None:
        dtype = w.dtype(*op.inputs, signed=_sign(op))
        text = _applied(name, symbol, w.operands(op.inputs, dtype), options(op, default_rounding))
        w.let(op.results[0], text, dtype)

    return rule


def float_sum(
    name: str, symbol: str, between: str = "ct.expand_dims({product}, 0).reshape({shape})"
) -> Rule:
    """The rule for a sum or a difference that must stay apart from the products that feed it.

    cuTile would contract a product that has no other user into an fma, which rounds differently. So
    that product is wrapped in `between`, which changes no value.
    """

    def rule(w: SourceWriter, op: Op) -> None:
        dtype = w.dtype(*op.inputs)
        texts = w.operands(op.inputs, dtype)
        for place, value in enumerate(op.inputs):
            if product := w.facts.made(w.facts.source(value), "mulf"):
                shared = value in product.results and w.facts.live_uses(value) > 1
                if shared or options(product) != options(op):
                    break
                texts[place] = between.format(product=texts[place], shape=value.type.shape)
        w.let(op.results[0], _applied(name, symbol, texts, options(op)), dtype)

    return rule


def fma(w: SourceWriter, op: Op) -> None:
    """Prints `x * y + z`, which cuTile contracts again. A negated operand makes a difference."""
    (x, y, z), dtype, given = op.inputs, w.dtype(*op.inputs), options(op)

    def negated(value: Value) -> Value | None:
        negation = w.facts.made(value, "negf")
        alone = negation and len(w.facts.users[value]) == 1 and not w.user_names.of_result(value)
        return negation.operand("x") if negation and alone else None

    def applied(name: str, symbol: str, *operands: str) -> str:
        return _applied(name, symbol, list(operands), given)

    product = applied("mul", "*", *w.operands((x, y), dtype))
    # Of two products, cuTile contracts the left one.
    may_lead = not w.facts.made(w.facts.source(z), "mulf")
    if subtrahend := negated(z):
        text = applied("sub", "-", product, w.loose(subtrahend, dtype))
    elif may_lead and (factor := negated(x)):
        product = applied("mul", "*", *w.operands((factor, y), dtype))
        text = applied("sub", "-", w.loose(z, dtype), product)
    elif may_lead and (z in w.facts.incoming or w.user_names.begins(z, op)):
        text = applied("add", "+", w.loose(z, dtype), product)
    else:
        text = applied("add", "+", product, w.loose(z, dtype))
    w.let(op.results[0], text, dtype)


def integer_division(w: SourceWriter, op: Op) -> None:
    dtype = w.dtype(*op.inputs, signed=_sign(op))
    if op.attrs["signed"] and op.attrs["rounding"] == "zero":
        raise refusal(op, "cuTile has no signed division that rounds towards zero")
    x, y = w.operands(op.inputs, dtype)
    w.let(
        op.results[0],
        f"ct.cdiv({x}, {y})" if op.attrs["rounding"] == "up" else f"{x} // {y}",
        dtype,
    )


def remainder(w: SourceWriter, op: Op) -> None:
    """With a sign, it is printable only as a part of `%`, which `select` finds."""
    dtype = w.dtype(*op.inputs, signed=_sign(op))
    statement = w.let(op.results[0], "%".join(w.operands(op.inputs, dtype)), dtype)
    if not dtype.startswith("uint"):
        statement.problem = refusal(op, "cuTile has no remainder with the sign of the dividend")


_INTEGER_MODULO = (
    "select",
    ("andi", ("xori", ("cmpi lt", "r", 0), "negative"), ("cmpi ne", "r", 0)),
    ("addi", "r", "y"),
    "r",
)
_FLOAT_MODULO = (
    "select",
    ("cmpf eq", "r", 0.0),
    ("select", "negative", -0.0, 0.0),
    ("select", ("xori", ("cmpf lt", "r", 0.0), "negative"), ("addf", "r", "y"), "r"),
)


def modulo_of(facts: Facts, result: Value) -> Op | None:
    """The remainder that this result corrects to the divisor's sign, as cuTile does for `%`."""
    for pattern, name, is_negative in (
        (_INTEGER_MODULO, "remi", ("cmpi lt", "y", 0)),
        (_FLOAT_MODULO, "remf", ("cmpf lt", "y", 0.0)),
    ):
        found: dict[str, Value] = {}
        if facts.match(pattern, result, found) and facts.match((name, "x", "y"), found["r"], found):
            divisor = facts.number(found["y"])
            folded = divisor is not None and facts.number(found["negative"]) == (divisor < 0)
            if folded or facts.match(is_negative, found["negative"], found):
                return facts.producer[found["r"]]
    return None


def select(w: SourceWriter, op: Op) -> None:
    (condition, *values), [result] = op.inputs, op.results
    if modulo := modulo_of(w.facts, result):
        dtype = w.dtype(*modulo.inputs, signed=modulo.attrs.get("signed"))
        w.let(result, "%".join(w.operands(modulo.inputs, dtype)), dtype)
        return
    constants = all(w.facts.bits(value) is not None for value in values)
    dtype = w.dtype_wanted(result) if constants else w.dtype(*values)
    texts = w.operands(values, dtype, [w.loose_shape(condition)])
    w.let(result, call("ct.where", w.loose(condition, "bool_"), *texts), dtype)


def exclusive_or(w: SourceWriter, op: Op) -> None:
    (x, y), dtype = op.inputs, w.dtype(*op.inputs)
    if w.facts.number(y) == (True if dtype == "bool_" else -1):
        symbol = "not " if dtype == "bool_" and not x.type.shape else "~"
        w.let(op.results[0], symbol + w.tile(x, dtype), dtype)
    else:
        w.let(op.results[0], "^".join(w.operands(op.inputs, dtype)), dtype)


def comparison(w: SourceWriter, op: Op) -> None:
    (x, y), predicate = op.inputs, op.attrs["predicate"]
    if op.attrs.get("ordered") == (predicate == "ne"):
        raise refusal(op, "in cuTile, != is true of a NaN and the other comparisons are false")
    texts = w.operands((x, y), w.dtype(x, y, signed=_sign(op)))
    is_nan = "ordered" in op.attrs and predicate == "ne" and x is y
    text = f"ct.isnan({w.tile(x)})" if is_nan else _COMPARISONS[predicate].join(texts)
    w.let(op.results[0], text, "bool_")


def integer_power(w: SourceWriter, op: Op) -> None:
    x, n = op.inputs
    kind = w.dtype(n, signed=True)
    exponent = w.loose(n, kind) if kind == "int32" else w.tile(n, kind)
    w.let(op.results[0], f"{w.tile(x)} ** {exponent}", w.dtype(x))


def _converted(w: SourceWriter, op: Op, source: str | None, dtype: str, **given: Any) -> None:
    w.let(
        op.results[0],
        call(f"{w.tile(op.operand('x'), source)}.astype", f"ct.{dtype}", **given),
        dtype,
    )


def float_to_float(w: SourceWriter, op: Op) -> None:
    _converted(w, op, None, literals.dtype_name(op.type.element), **options(op))


def float_to_integer(w: SourceWriter, op: Op) -> None:
    if op.attrs["saturating"] or op.attrs["rounding"] != "zero":
        raise refusal(op, "cuTile only truncates a float to an integer")
    _converted(w, op, None, literals.dtype_name(op.type.element, op.attrs["signed"]))


def from_integer(w: SourceWriter, op: Op) -> None:
    if options(op):
        raise refusal(op, "cuTile only rounds an integer to the nearest float")
    if op.type.element == "i1":
        raise refusal(op, "cuTile makes a boolean by comparing with zero")
    _converted(w, op, w.dtype(*op.inputs, signed=_sign(op)), w.dtype_wanted(op.results[0]))


def bitcast(w: SourceWriter, op: Op) -> None:
    [x], [result] = op.inputs, op.results
    dtype = w.dtype_wanted(result)
    w.let(result, f"ct.bitcast({w.tile(x)}, ct.{dtype})", dtype)
