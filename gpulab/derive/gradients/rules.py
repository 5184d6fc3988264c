"""The table of rules: from the gradient `d` of an op's result, those of its operands."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from gpulab.derive.gradients.terms import Shape, Term, constant, lanes
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import MAX, MIN, SUM, Fold, Kind

Gradients = Sequence[Term | None]
_LN2 = math.log(2)


def _multiple(d: Term, result: Term, x: Term, y: Term) -> Gradients:
    return (d.times(x) * 2, None) if x.value is y.value else (d.times(y), d.times(x))


def _quotient(d: Term, result: Term, x: Term, y: Term) -> Gradients:
    share = d / y if y.number and math.isfinite(y.number) else d.times(1 / y)
    return share, -share.times(result)


def _extreme(d: Term, result: Term, x: Term, y: Term) -> Gradients:
    """A tie is shared equally."""
    left, right = x.compared("eq", result), y.compared("eq", result)
    share = left.apply("andi", left, right).where(d * 0.5, d)
    return left.where(share, 0), right.where(share, 0)


def _angle(d: Term, result: Term, y: Term, x: Term) -> Gradients:
    share = d.times(1 / (x * x + y * y))
    return share.times(x), -share.times(y)


def _power(d: Term, result: Term, x: Term, y: Term) -> Gradients:
    lower = constant(d.b, y.number - 1, y.element) if y.number is not None else y - 1
    base = x if y.number == 2 else x.apply("fpowf", x, lower)
    return d.times(base.times(y)), d.times(result.times(x.apply("log")))


def _integer_power(d: Term, result: Term, x: Term, n: Term) -> Gradients:
    if n.number is None:
        return d.times(x.apply("fpowi", x, n - 1).times(n.cast(x.element))), None
    base = x if n.number == 2 else x.apply("fpowi", x, constant(d.b, n.number - 1, "i32"))
    return d.times(base.times(constant(d.b, n.number, x.element))), None


# Each takes `d`, the result and the operands. None marks a step function, whose gradient is 0.
ELEMENTWISE: dict[str, Callable[..., Gradients] | None] = {
    "addf": lambda d, result, x, y: (d, d),
    "subf": lambda d, result, x, y: (d, -d),
    "mulf": _multiple,
    "fma": lambda d, result, x, y, z: (d.times(y), d.times(x), d),
    "divf": _quotient,
    # Python's %, which cuTile makes of this op and several more.
    "remf": lambda d, result, x, y: (d, -d.times(((x - result) / y + 0.5).apply("floor"))),
    "maxf": _extreme,
    "minf": _extreme,
    "negf": lambda d, result, x: (-d,),
    "absf": lambda d, result, x: (x.compared("eq", 0).where(0, x.compared("lt", 0).where(-d, d)),),
    "sqrt": lambda d, result, x: (d.times(0.5 / result),),
    "rsqrt": lambda d, result, x: (d.times(result * result * result * -0.5),),
    "exp": lambda d, result, x: (d.times(result),),
    "exp2": lambda d, result, x: (d.times(result) * _LN2,),
    "log": lambda d, result, x: (d.times(1 / x),),
    "log2": lambda d, result, x: (d.times((1 / _LN2) / x),),
    "sin": lambda d, result, x: (d.times(x.apply("cos")),),
    "cos": lambda d, result, x: (-d.times(x.apply("sin")),),
    "tan": lambda d, result, x: (d.times(result * result + 1),),
    "sinh": lambda d, result, x: (d.times(x.apply("cosh")),),
    "cosh": lambda d, result, x: (d.times(x.apply("sinh")),),
    "tanh": lambda d, result, x: (d.times(1 - result * result),),
    "atan2": _angle,
    "fpowf": _power,
    "fpowi": _integer_power,
    "select": lambda d, result, test, x, y: (None, test.where(d, 0), test.where(0, d)),
    "ftof": lambda d, result, x: (d,),
    **dict.fromkeys(("floor", "ceil", "ftoi", "cmpf", "cmpi")),
}


class Reversal(NamedTuple):
    """What a rule for a whole tile gets. `value` gives a value of the forward pass, in its type."""

    op: Op
    d: Term
    value: Callable[[Value], Term]
    may_be_masked: Callable[[Value, Op], bool]  # whether that factor may hold NaN where `d` is 0

    @property
    def shape(self) -> Shape:
        return self.op.inputs[0].type.shape

    @property
    def whole(self) -> Term:
        return self.d.spread(self.op.type.shape)


def _reshape(step: Reversal) -> Gradients:
    old, new = step.shape, step.op.type.shape
    if math.prod(step.d.shape) == 1:
        return [step.d.reshaped(())]
    if [n for n in old if n > 1] != [n for n in new if n > 1]:
        return [step.whole.reshaped(old)]
    padded = (1,) * (len(new) - len(step.d.shape)) + step.d.shape
    lengths = (length for length, n in zip(padded, new, strict=True) if n > 1)
    return [step.d.reshaped(tuple(next(lengths) if n > 1 else 1 for n in old))]


def _broadcast(step: Reversal) -> Gradients:
    d = step.d.ranked(len(step.shape))
    for axis, (old, new) in enumerate(zip(step.shape, step.op.type.shape, strict=True)):
        if old < new:
            d = d.summed(axis) if d.shape[axis] > 1 else d * new
    return [d]


def _permute(step: Reversal) -> Gradients:
    order = step.op.attrs["permutation"]
    return [step.d.permuted(tuple(map(order.index, range(len(order)))))]


def _cat(step: Reversal) -> Gradients:
    whole, axes = step.whole, range(len(step.shape))
    indices = (tuple(half * (axis == step.op.attrs["axis"]) for axis in axes) for half in (0, 1))
    return [whole.part(index, step.shape) for index in indices]


def _placed(part: Term, shape: Shape, tile: Term, whole: Shape, index: list[Term]) -> Term:
    """`tile`, of shape `whole`, with `part`, of that `shape`, inserted at `index`.

    Rows and columns are placed by a selection, which moves nothing between threads.
    """
    b, cut = part.b, [axis for axis, n in enumerate(shape) if n < whole[axis]]
    if not cut or any(shape[axis] > 1 for axis in cut):
        values = part.spread(shape), tile.spread(whole), *index
        return Term(b, b.op("insert", *(term.value for term in values)))
    tests = (lanes(b, whole, axis).compared("eq", index[axis].cast("i32")) for axis in cut)
    return reduce(lambda x, y: x.apply("andi", x, y), tests).where(part, tile)


def _extract(step: Reversal) -> Gradients:
    index, zero = [*map(step.value, step.op.inputs[1:])], constant(step.d.b, 0, step.d.element)
    return [_placed(step.d, step.op.type.shape, zero, step.shape, index)]


def _insert(step: Reversal) -> Gradients:
    index, zero = [*map(step.value, step.op.inputs[2:])], constant(step.d.b, 0, step.d.element)
    part = step.whole.part(tuple(i.value for i in index), step.shape)
    return part, _placed(zero, step.shape, step.d, step.op.type.shape, index)


def factor_type(element: str) -> str:
    """The type in which a gradient enters a product. In float16, small gradients would vanish."""
    return {"f64": "f64", "f32": "f32", "tf32": "tf32", "f16": "tf32"}.get(element, "bf16")


def _product(step: Reversal) -> Gradients:
    (x, y, _), b = step.op.inputs, step.d.b
    element, rank = factor_type(x.type.element), len(step.shape)

    def flipped(value: Value) -> Value:
        factor = step.value(value)
        if step.may_be_masked(value, step.op):
            number = factor.cast(step.d.element)
            factor = number.apply("absf").compared("lt", math.inf).where(number, 0)
        order = (*range(rank - 2), rank - 1, rank - 2)
        return factor.spread(value.type.shape).cast(element).permuted(order).value

    def product(left: Value, right: Value, like: Value) -> Term:
        return Term(b, b.op("mmaf", left, right, b.constant(0, step.d.element, like.type.shape)))

    d = step.whole.cast(element).value
    return product(d, flipped(y), x), product(flipped(x), d, y), step.d


def plain_fold(op: Op) -> Fold | None:
    """The op's fold if it has a gradient rule: a sum, or for a reduction a maximum or a minimum."""
    [region] = op.regions
    step, end = region.ops[0], region.ops[-1]
    alone = set(step.inputs) == set(region.parameters) and end.inputs == step.results
    known = (SUM, MAX, MIN) if op.kind is Kind.REDUCE else (SUM,)
    return step.info.fold if alone and step.info.fold in known else None


def _reduce(step: Reversal) -> Gradients:
    axis = step.op.attrs["axis"]

    def with_axis(term: Term) -> Term:
        shape = (1,) * (len(step.shape) - 1 - len(term.shape)) + term.shape
        return term.reshaped((*shape[:axis], 1, *shape[axis:])) if term.shape else term

    d = with_axis(step.d)
    if plain_fold(step.op) is SUM:
        return [d]
    x, result = step.value(step.op.inputs[0]), with_axis(step.value(step.op.results[0]))
    chosen = x.spread(step.shape).compared("eq", result)
    ties = chosen.where(constant(d.b, 1, d.element), 0).summed(axis)
    return [chosen.where(d / ties, 0)]


def _scan(step: Reversal) -> Gradients:
    b, given = step.d.b, step.op.attrs
    sums = b.fold("scan", step.whole.value, given["axis"], "addf", 0, reverse=not given["reverse"])
    return [Term(b, sums)]


# The rules for ops that aren't elementwise. A rule returns nothing for indices, which come last.
WHOLE: dict[str, Callable[[Reversal], Gradients]] = {
    "reshape": _reshape,
    "broadcast": _broadcast,
    "permute": _permute,
    "cat": _cat,
    "extract": _extract,
    "insert": _insert,
    "mmaf": _product,
    "reduce": _reduce,
    "scan": _scan,
}
