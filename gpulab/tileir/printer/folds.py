"""Rules for reductions and scans."""

import math
from typing import Any

from gpulab.tileir.ir import BITS, Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import literals
from gpulab.tileir.printer.arithmetic import options
from gpulab.tileir.printer.literals import tuple_of
from gpulab.tileir.printer.statements import Statement, parsed
from gpulab.tileir.printer.writer import SourceWriter, call, refusal

_FUNCTIONS = {
    (Kind.REDUCE, "sum"): "sum", (Kind.REDUCE, "product"): "prod", (Kind.REDUCE, "max"): "max",
    (Kind.REDUCE, "min"): "min", (Kind.SCAN, "sum"): "cumsum", (Kind.SCAN, "product"): "cumprod",
}  # fmt: skip


def fold(w: SourceWriter, op: Op) -> None:
    if not _as_builtin(w, op) and not _as_argument_of_extreme(w, op):
        _with_function(w, op)


def _starts_from(op: Op, dtype: str, neutral: float) -> bool:
    """Whether the first identity is `neutral`, or the nearest that an integer comes to it."""
    if "int" in dtype and math.isinf(neutral):
        count = 2 ** BITS[op.inputs[0].type.element]
        lowest = 0 if dtype.startswith("u") else -count // 2
        neutral = lowest if neutral < 0 else lowest + count - 1
    identity = literals.number(op.attrs["identities"][0], dtype)
    return (
        dtype != "bool_" and repr(float(identity)) == repr(float(neutral)) and identity == neutral
    )


def _with_axis_kept(w: SourceWriter, op: Op, result: Value) -> Value | None:
    axis, shape = op.attrs["axis"], op.inputs[0].type.shape
    kept = (*shape[:axis], 1, *shape[axis + 1 :])
    return w.absorb_reshape(result, kept) if op.kind is Kind.REDUCE else None


def _let(
    w: SourceWriter, op: Op, result: Value, name: str, dtypes: tuple[str, str], **given: Any
) -> None:
    """One of cuTile's own folds, from the first of `dtypes` to the second."""
    axis, kept = op.attrs["axis"], _with_axis_kept(w, op, result)
    given |= {"keepdims": True if kept else None, "reverse": op.attrs.get("reverse") or None}
    text = call(f"ct.{name}", w.tile(op.inputs[0], dtypes[0]), axis, **given)
    w.let(kept or result, text, dtypes[1])


def _as_builtin(w: SourceWriter, op: Op) -> bool:
    """Prints the fold as `ct.sum`, `ct.max` or the like, and says whether it could."""
    [region] = op.regions
    step, end = region.ops[0], region.ops[-1]
    if step.inputs != region.parameters or end.inputs != step.results or not step.info.fold:
        return False
    name = _FUNCTIONS.get((op.kind, step.info.fold.what))
    dtype = w.dtype(op.inputs[0], signed=step.attrs.get("signed"))
    if name is None or not _starts_from(op, dtype, step.info.fold.neutral):
        return False
    _let(w, op, op.results[0], name, (dtype, dtype), **options(step))
    return True


def _first_wins(predicate: str, floats: bool, propagate_nan: bool) -> tuple:
    """The pattern of cuTile's test that element `a` at `i` beats element `b` at `j`."""
    compare = "cmpf" if floats else "cmpi"
    wins: tuple = (f"{compare} {predicate}", "a", "b")
    ties: tuple = (f"{compare} eq", "a", "b")
    if floats:
        a_test, b_test = ("ne", "eq") if propagate_nan else ("eq", "ne")
        wins = ("ori", wins, ("andi", (f"cmpf {a_test}", "a", "a"), (f"cmpf {b_test}", "b", "b")))
        ties = ("ori", ties, ("andi", ("cmpf ne", "a", "a"), ("cmpf ne", "b", "b")))
    return "ori", wins, ("andi", ties, ("cmpi lt", "i", "j"))


def _as_argument_of_extreme(w: SourceWriter, op: Op) -> bool:
    """Prints the fold as `ct.argmax` or `ct.argmin`, and says whether it could."""
    if op.kind is Kind.SCAN or len(op.inputs) != 2 or w.facts.users[op.results[0]]:
        return False
    (x, places), [region], axis = op.inputs, op.regions, op.attrs["axis"]
    if spread := w.facts.made(places, "broadcast"):
        places = spread.operand("x")
    along_axis = places.type.size == places.type.shape[axis] == x.type.shape[axis]
    if turned := w.facts.made(places, "reshape"):
        places = turned.operand("x")
    counts = w.facts.made(places, "iota") and places.type.element == "i32"
    if not along_axis or not counts or op.attrs["identities"][1]:
        return False
    dtype = w.dtype(x, signed=region.ops[0].attrs.get("signed"))
    floats, (best, place) = "float" in dtype, region.ops[-1].inputs
    for name, predicate, neutral in (("argmax", "gt", -math.inf), ("argmin", "lt", math.inf)):
        for propagate_nan in (False, True):
            found = dict(zip("abij", region.parameters, strict=True))
            wins = _first_wins(predicate, floats, propagate_nan)
            if (
                w.facts.match(("select", wins, "a", "b"), best, found)
                and w.facts.match(("select", wins, "i", "j"), place, found)
                and _starts_from(op, dtype, neutral)
            ):
                _let(
                    w,
                    op,
                    op.results[1],
                    name,
                    (dtype, "int32"),
                    propagate_nan=propagate_nan or None,
                )
                return True
    return False


def _with_function(w: SourceWriter, op: Op) -> None:
    [region], dtypes = op.regions, [w.dtype(value) for value in op.inputs]
    identities = list(map(literals.literal, op.attrs["identities"], dtypes))
    if None in identities:
        raise refusal(op, "its identity is a float64 that no literal gives")
    function, end = w.variable("function", stem="combine"), region.ops[-1]
    w.exits[end] = lambda: w.statements.append(
        Statement("return", values=[parsed(_packed(list(map(w.tile, end.inputs, dtypes))))])
    )
    # The IR pairs the parameters by operand, and cuTile has all the left ones first.
    w.in_function = True
    parameters = [
        w.variable_for(value, dtype, None, stem)
        for side, stem in enumerate("ab")
        for value, dtype in zip(region.parameters[side::2], dtypes, strict=True)
    ]
    body = w.block(region)
    w.in_function = False
    w.statements.append(Statement("def", [function], blocks=[body], parameters=parameters))
    kept = _with_axis_kept(w, op, op.results[0]) if len(op.results) == 1 else None
    text = call(
        f"ct.{op.name}",
        _packed([w.tile(value) for value in op.inputs]),
        op.attrs["axis"],
        function,
        _packed(identities),
        keepdims=True if kept else None,
        reverse=op.attrs.get("reverse") or None,
    )
    results = [kept] if kept else op.results
    targets = list(map(w.variable_for, results, dtypes, map(w.user_names.of_result, results)))
    w.statements.append(Statement("let", targets, [parsed(text)]))


def _packed(texts: list[Any]) -> str:
    return texts[0] if len(texts) == 1 else tuple_of(texts)
