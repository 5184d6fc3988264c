"""Rules for access by pointers. Where they come from indices, the indices are printed."""

from typing import Any, NamedTuple

import numpy as np

from gpulab.tileir.ir import Op, Value
from gpulab.tileir.printer.literals import tuple_of
from gpulab.tileir.printer.specs import ArraySpec
from gpulab.tileir.printer.statements import Impact
from gpulab.tileir.printer.views import hints, ordering, update_name
from gpulab.tileir.printer.writer import SourceWriter, call, refusal


class _Addressing(NamedTuple):
    """With no `indices`, the access is to raw memory. `mask` is what the bounds don't explain."""

    base: Value
    offset: Value | None
    indices: list[Value] | None
    checked: bool
    mask: Value | None


def _terms(w: SourceWriter, value: Value, name: str, count: int) -> list[Value] | None:
    """The operands of a chain such as `(a + b) + c`."""
    if count == 1:
        return [value]
    op = w.facts.made(value, name)
    rest = op and _terms(w, op.operand("x"), name, count - 1)
    return [*rest, op.operand("y")] if op and rest else None


def _indices(w: SourceWriter, base: Value, offset: Value | None, rank: int) -> list[Value] | None:
    if offset is None or rank == 0:
        return [] if offset is None and rank == 0 else None
    indices = []
    for axis, term in enumerate(_terms(w, offset, "addi", rank) or ()):
        product = w.facts.made(term, "muli")
        if not product or not w.arrays.has(base, rank + axis, product.operand("y")):
            return None
        indices.append(product.operand("x"))
    return indices if indices and offset.type.element == "i64" else None


def _is_bounds_check(w: SourceWriter, mask: Value, base: Value, indices: list[Value]) -> bool:
    tests = _terms(w, mask, "andi", len(indices))
    for axis, test in enumerate(tests or ()):
        found = {"index": indices[axis]}
        below = w.facts.match(("cmpi lt", "index", "length"), test, found)
        unsigned = below and not w.facts.producer[test].attrs["signed"]
        if not unsigned or not w.arrays.has(base, axis, found["length"]):
            return False
    return tests is not None


def _addressing(w: SourceWriter, op: Op) -> _Addressing:
    pointer, mask = op.operand("pointer"), next(iter(op.operands.get("mask", ())), None)
    base, offset = w.facts.unbroadcast(pointer), None
    if moved := w.facts.made(pointer, "offset"):
        base, offset = w.facts.unbroadcast(moved.operand("x")), moved.operand("y")
    elif pointer.type.shape:
        raise refusal(op, "its pointers are not offsets from one array")
    indices = _indices(w, base, offset, w.array(base)[1].rank)
    if indices and mask:
        if _is_bounds_check(w, mask, base, indices):
            return _Addressing(base, offset, indices, True, None)
        both = w.facts.made(mask, "andi")
        if both and _is_bounds_check(w, both.operand("x"), base, indices):
            return _Addressing(base, offset, indices, True, both.operand("y"))
    return _Addressing(base, offset, indices, indices == [], mask)


def _integers(w: SourceWriter, values: list[Value]) -> list[str]:
    """Indices or offsets, less the widening and the broadcasts that cuTile does by itself."""
    whole = np.broadcast_shapes(*map(w.loose_shape, values)) == values[0].type.shape
    texts = []
    for place, value in enumerate(values):
        value = w.facts.unbroadcast(value) if whole or place else value
        widened = w.facts.made(value, "exti")
        if widened and widened.operand("x").type.element != "i1":
            narrow = widened.operand("x")
            texts.append(w.tile(narrow, w.dtype(narrow, signed=widened.attrs["signed"])))
        elif w.facts.bits(value) is not None and (whole or place):
            texts.append(w.index(value))
        else:
            texts.append(
                w.tile(value, None if value.type.element == "i64" else w.dtype(value, signed=True))
            )
    return texts


def _access(w: SourceWriter, op: Op, names: tuple[str, str], *operands: str, **given: Any) -> str:
    """`names` are those of the function that takes indices, and of the method of raw memory."""
    base, offset, indices, checked, mask = _addressing(w, op)
    array, spec = w.array(base)
    values = [_value(w, op.operand(name), spec) for name in operands]
    if indices is not None and not (mask and names[0].startswith("atomic")):
        texts = _integers(w, indices) if indices else []
        index = texts[0] if len(texts) == 1 else tuple_of(texts)
        given = {"mask": mask and w.loose(mask, "bool_"), "check_bounds": checked and None} | given
        return call(f"ct.{names[0]}", array, index, *values, **given)
    masked = w.loose(op.operand("mask"), "bool_") if op.operands.get("mask") else None
    position = _integers(w, [offset])[0] if offset else 0
    return call(
        f"{array}.get_raw_memory().{names[1]}_offset", position, *values, mask=masked, **given
    )


def _value(w: SourceWriter, value: Value, spec: ArraySpec) -> str:
    """An atomic broadcasts a literal before it looks at its dtype, so that must be right."""
    if w.op.attrs.get("mode") and spec.dtype not in ("int32", "float32"):
        return w.tile(w.facts.unbroadcast(value), spec.dtype)
    return w.loose(value, spec.dtype)


def _spec(w: SourceWriter, op: Op) -> ArraySpec:
    return w.array(_addressing(w, op).base)[1]


def _latency(op: Op) -> int | None:
    if ordering(op):
        raise refusal(op, "cuTile's gather and scatter take no memory order")
    return hints(op)["latency"]


def gather(w: SourceWriter, op: Op) -> None:
    dtype = _spec(w, op).dtype
    paddings = (value for value in op.operands.get("padding", ()) if w.facts.bits(value) != 0)
    padding = next((w.loose(value, dtype) for value in paddings), None)
    text = _access(w, op, ("gather", "load"), padding_value=padding, latency=_latency(op))
    w.let(op.results[0], text, dtype, "tile", Impact.READS)


def scatter(w: SourceWriter, op: Op) -> None:
    w.do(_access(w, op, ("scatter", "store"), "value", latency=_latency(op)))


def atomic(w: SourceWriter, op: Op) -> None:
    spec = _spec(w, op)
    name = f"atomic_{update_name(op, spec) if 'mode' in op.attrs else 'cas'}"
    operands = [each for each in ("expected", "value") if each in op.operands]
    text = _access(w, op, (name, name), *operands, **ordering(op, "acq_rel", "device"))
    w.let(op.results[0], text, spec.dtype, "old", Impact.WRITES)
