"""The form of each integer op's result. None stands for a value that has no form.

A value equals its form but for a multiple of 2**bits. So sums and products need no proviso. An op
that depends on the sign adds the proviso that its operands haven't wrapped.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice

from gpulab.tileir.ir import INTEGER_BITS, Op, TileType
from gpulab.tileir.touches.forms import Form, call, constant, lane, symbol

ZERO, ONE = constant(0), constant(1)
MAX_BLOCKS = 2**31 - 1
_MAX_ATOMS = 200  # in one form, so that a long chain of ops can't make it explode


def limits(element: str, signed: bool = True) -> tuple[int, int]:
    bits = INTEGER_BITS.get(element, 64)
    low = -(2 ** (bits - 1)) if signed else 0
    return low, low + 2**bits - 1


def read(x: Form, element: str, signed: bool = True) -> Form:
    """The number that a value of form `x` stands for, with the proviso that it hasn't wrapped."""
    low, high = limits(element, signed)
    if x.number is not None:
        return constant((x.number - low) % (high - low + 1) + low).provided(x)
    return x * -1 if element == "i1" and signed else x.within(low, high)


def lanes(type: TileType) -> tuple[Form, ...]:
    return tuple(lane(axis, length) for axis, length in enumerate(type.shape))


def moved(x: Form, places: Sequence[Form]) -> Form:
    """The element of `x` at `places`."""
    return x.replaced(lambda atom: places[atom.number] if atom.name == "lane" else None)


def small(x: Form | None) -> Form | None:
    return None if x is None or any(islice(x.atoms(), _MAX_ATOMS, None)) else x


def negated(x: Form) -> Form:
    return ONE - x


def ceiling(x: Form, y: Form) -> Form:
    return (x + y - 1) // y


def result_of(op: Op, given: Sequence[Form | None]) -> Form | None:
    """The form of an op's one result, from those of its operands."""
    operands = [x for x in given if x is not None]
    if op.name not in _RULES or len(operands) < len(given):
        return None
    if op.type.element not in INTEGER_BITS and op.type.element != "ptr":
        return None
    if "signed" in op.attrs:
        operands = [read(x, op.inputs[0].type.element, op.attrs["signed"]) for x in operands]
    result = small(_RULES[op.name](op, *operands))
    if result and op.type.element == "i1" and not 0 <= result.bounds[0] <= result.bounds[1] <= 1:
        result %= 2
    return result and result.provided(*operands)


def _constant(op: Op) -> Form | None:
    data, bits = op.attrs["value"], INTEGER_BITS[op.type.element]
    if bits == 1:
        return {b"\x00": ZERO, b"\xff": ONE}.get(data)
    return constant(int.from_bytes(data, "little", signed=True)) if 8 * len(data) == bits else None


def _quotient(op: Op, x: Form, y: Form) -> Form:
    if op.attrs["rounding"] == "up":
        return ceiling(x, y)
    return x // y if op.attrs["rounding"] == "down" else (x - call("rem", x, y)) // y


def _compared(predicate: str, x: Form, y: Form) -> Form:
    if predicate in ("eq", "ne"):
        test = call("zero", x - y)
    else:
        test = call("negative", x - y if predicate in ("lt", "ge") else y - x)
    return test if predicate in ("eq", "lt", "gt") else negated(test)


def _selected(op: Op, condition: Form, x: Form, y: Form) -> Form:
    if y.atom and y.atom.name in ("rem", "mod"):  # is it how cuTile makes Python's %?
        dividend, divisor = y.atom.arguments
        signs_differ = _differ(call("negative", y), call("negative", divisor))
        fix_up = call("where", signs_differ, _compared("ne", y, ZERO), ZERO)
        if (condition, x) == (fix_up, y + divisor):
            return dividend % divisor
    return call("where", condition, x, y)


def _differ(x: Form, y: Form) -> Form:
    return call("where", x, negated(y), y)


def _both(op: Op, x: Form, y: Form) -> Form | None:
    if op.type.element == "i1":
        return call("where", x, y, ZERO)
    for bits, mask in ((x, y.number), (y, x.number)):
        if mask is not None and mask >= 0 and mask & (mask + 1) == 0:
            return bits % (mask + 1)
    return None


def _shift(by: Callable[[Form, int], Form]) -> Callable[..., Form | None]:
    def rule(op: Op, x: Form, count: Form) -> Form | None:
        known = count.number is not None and 0 <= count.number < INTEGER_BITS[op.type.element]
        return by(x, 1 << (count.number or 0)) if known else None

    return rule


def _reshaped(op: Op, x: Form) -> Form:
    source, target = op.inputs[0].type.shape, op.type.shape
    flat = sum((i * math.prod(target[a + 1 :]) for a, i in enumerate(lanes(op.type))), ZERO)
    return moved(x, [flat // math.prod(source[a + 1 :]) % n for a, n in enumerate(source)])


def _permuted(op: Op, x: Form) -> Form:
    order = op.attrs["permutation"]
    return moved(x, [lanes(op.type)[order.index(axis)] for axis in range(len(order))])


def _extracted(op: Op, x: Form, *index: Form) -> Form:
    axes = zip(index, lanes(op.type), op.type.shape, op.inputs[0].type.shape, strict=True)
    places = [i.within(0, whole // part - 1) * part + place for i, place, part, whole in axes]
    return moved(x, places).provided(*places)


# An op that isn't here has no form.
_RULES: dict[str, Callable[..., Form | None]] = {
    **dict.fromkeys(("exti", "trunci", "bitcast", "broadcast"), lambda op, x: x),
    "constant": _constant,
    "iota": lambda op: lane(0, op.type.size),
    "addi": lambda op, x, y: x + y,
    "offset": lambda op, x, y: x + read(y, op.inputs[1].type.element),
    "subi": lambda op, x, y: x - y,
    "muli": lambda op, x, y: x * y,
    "negi": lambda op, x: x * -1,
    "absi": lambda op, x: call("max", (y := read(x, op.type.element)), y * -1),
    "divi": _quotient,
    "remi": lambda op, x, y: call("rem", x, y),
    "mini": lambda op, x, y: call("min", x, y),
    "maxi": lambda op, x, y: call("max", x, y),
    "shli": _shift(Form.__mul__),
    "shri": _shift(Form.__floordiv__),
    "cmpi": lambda op, x, y: _compared(op.attrs["predicate"], x, y),
    "select": _selected,
    "andi": _both,
    "ori": lambda op, x, y: call("where", x, ONE, y) if op.type.element == "i1" else None,
    "xori": lambda op, x, y: _differ(x, y) if op.type.element == "i1" else None,
    "reshape": _reshaped,
    "permute": _permuted,
    "extract": _extracted,
}

# The form along each axis of the grid.
GRID: dict[str, Callable[[int], Form]] = {
    "get_tile_block_id": lambda axis: symbol("block", axis, 0, MAX_BLOCKS - 1),
    "get_num_tile_blocks": lambda axis: symbol("blocks", axis, 1, MAX_BLOCKS),
}
