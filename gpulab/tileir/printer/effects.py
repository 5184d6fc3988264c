"""Rules for what a kernel assumes, asserts, prints and waits for."""

import re

from gpulab.tileir.ir import Op
from gpulab.tileir.printer.writer import Rule, SourceWriter, call, refusal

_SEVERAL_FLAGS = re.compile(r"%[0 #+-]{2}")


def assumption(w: SourceWriter, op: Op) -> None:
    """What follows uses the result. cuTile works out by itself what it can assume of arrays."""
    [value] = op.inputs
    if value.type.element.startswith("i") and not value.type.shape:
        dtype = w.dtype(value)
        text = call("ct.assume_divisible_by", w.tile(value), op.attrs["divisor"])
        w.let(value, text, dtype).targets[0].name = w.user_names.at(op.location)


def assertion(w: SourceWriter, op: Op) -> None:
    message = [repr(op.attrs["text"])] if op.attrs["text"] else []
    w.do(call("ct.assert_", w.tile(op.inputs[0]), *message))


def printing(w: SourceWriter, op: Op) -> None:
    if _SEVERAL_FLAGS.search(op.attrs["text"].replace("%%", "")):
        raise refusal(op, "ct.printf takes at most one flag in a format")
    w.do(call("ct.printf", repr(op.attrs["text"]), *map(w.tile, op.inputs)))


def statement(text: str) -> Rule:
    return lambda w, op: w.do(text)
