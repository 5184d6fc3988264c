"""Rules for the ops that make, rearrange and multiply whole tiles."""

from gpulab.tileir.ir import Op
from gpulab.tileir.printer import literals
from gpulab.tileir.printer.literals import tuple_of
from gpulab.tileir.printer.writer import Rule, SourceWriter, call


def constant(w: SourceWriter, op: Op) -> None:
    [result] = op.results
    dtype, bits = w.dtype_wanted(result), literals.elements(op.attrs["value"], op.type)
    text = literals.constant(bits, dtype, op.type.shape)
    if len(bits) > 1:
        w.let(result, text, dtype, "table")
    elif op.type.shape:
        w.let_if_named(result, text, dtype)
    else:
        w.spell(result, text, dtype)


def iota(w: SourceWriter, op: Op) -> None:
    dtype = w.dtype_wanted(op.results[0])
    w.let(op.results[0], f"ct.arange({op.type.size}, dtype=ct.{dtype})", dtype, "lanes")


def of_grid(function: str) -> Rule:
    def rule(w: SourceWriter, op: Op) -> None:
        for axis, result in enumerate(op.results):
            w.let_if_named(result, f"ct.{function}({axis})", "int32")

    return rule


def reshape(w: SourceWriter, op: Op) -> None:
    if op.type.element == "ptr":  # the access that uses it looks through it
        return
    [x], new = op.inputs, op.type.shape
    left, items = list(x.type.shape), []
    for length in new:
        items.append(":" if left[:1] == [length] and left.pop(0) else "None")
    only_adds_axes = x.type.shape and not left
    suffix = f"[{', '.join(items)}]" if only_adds_axes else f".reshape({new})"
    w.let(op.results[0], w.tile(x) + suffix, w.dtype(x))


def broadcast(w: SourceWriter, op: Op) -> None:
    if op.type.element != "ptr":
        source = w.facts.unbroadcast(op.results[0])
        w.let(op.results[0], f"ct.broadcast_to({w.tile(source)}, {op.type.shape})", w.dtype(source))


def permute(w: SourceWriter, op: Op) -> None:
    [x], axes = op.inputs, tuple(op.attrs["permutation"])
    suffix = ".transpose()" if axes == (1, 0) else f".permute({axes})"
    w.let(op.results[0], w.tile(x) + suffix, w.dtype(x))


def cat(w: SourceWriter, op: Op) -> None:
    dtype = w.dtype(*op.inputs)
    parts = tuple_of(w.tile(value, dtype) for value in op.inputs)
    w.let(op.results[0], call("ct.cat", parts, op.attrs["axis"]), dtype)


def extract(w: SourceWriter, op: Op) -> None:
    (x, *index), [result] = op.inputs, op.results
    if op.type.size == 1:
        result = w.absorb_reshape(result, ()) or result
    text = call("ct.extract", w.tile(x), tuple_of(map(w.index, index)), result.type.shape)
    w.let(result, text, w.dtype(x))


def insert(w: SourceWriter, op: Op) -> None:
    part, x, *index = op.inputs
    dtype = w.dtype(x, part)
    text = call("ct.insert", w.tile(x, dtype), tuple_of(map(w.index, index)), w.tile(part, dtype))
    w.let(op.results[0], text, dtype)


def pack(w: SourceWriter, op: Op) -> None:
    w.let(op.results[0], f"ct.pack_to_bytes({w.tile(op.operand('x'))})", "uint8")


def unpack(w: SourceWriter, op: Op) -> None:
    dtype = w.dtype_wanted(op.results[0])
    text = call("ct.unpack_from_bytes", w.tile(op.operand("x"), "uint8"), f"ct.{dtype}")
    w.let(op.results[0], text, dtype)


def product(w: SourceWriter, op: Op) -> None:
    x, y, total = op.inputs
    signs = op.attrs.get("signed", True), op.attrs.get("signed_rhs", True), True
    texts = [w.tile(v, w.dtype(v, signed=s)) for v, s in zip((x, y, total), signs, strict=True)]
    text = call("ct.mma", *texts, use_fast_acc=op.attrs.get("fast") or None)
    w.let(op.results[0], text, w.dtype(total, signed=True), "acc")


def scaled_product(w: SourceWriter, op: Op) -> None:
    texts = (w.tile(op.operand(name)) for name in ("x", "x_scale", "y", "y_scale", "acc"))
    w.let(op.results[0], call("ct.mma_scaled", *texts), w.dtype(op.operand("acc")), "acc")
