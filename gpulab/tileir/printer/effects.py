"""Rules for what a kernel assumes, asserts, prints and waits for."""

import re

from gpulab.tileir.ir import Op
from gpulab.tileir.printer.writer import Rule, SourceWriter, call

_FORMAT = re.compile(r"%(?:%|(?P<flags>[0 #+-]*)(?P<size>[\d.]*)(?P<long>[hl]*)(?P<type>[a-zA-Z]))")


def assumption(w: SourceWriter, op: Op) -> None:
    """Later ops use the call's result. cuTile works out by itself what it can assume of arrays."""
    [value] = op.inputs
    if value.type.element.startswith("i") and not value.type.shape:
        dtype = w.dtype(value)
        text = call("ct.assume_divisible_by", w.tile(value), op.attrs["divisor"])
        w.let(value, text, dtype).targets[0].name = w.user_names.at(op.location)


def assertion(w: SourceWriter, op: Op) -> None:
    message = [repr(op.attrs["text"])] if op.attrs["text"] else []
    w.do(call("ct.assert_", w.tile(op.inputs[0]), *message))


def printing(w: SourceWriter, op: Op) -> None:
    text = op.attrs["text"]
    if all(len(found["flags"] or "") <= 1 for found in _FORMAT.finditer(text)):
        w.do(call("ct.printf", repr(text), *map(w.tile, op.inputs)))
        return
    # ct.printf takes one flag in a format, and an f-string several.
    parts, values, end = [], iter(op.inputs), 0
    for found in filter(lambda found: found["type"], _FORMAT.finditer(text)):
        value, kind = next(values), found["type"]
        tile = w.tile(value, w.dtype(value, signed=kind != "u"))
        spec = found["flags"].replace("-", "<") + found["size"] + ("" if found["long"] else kind)
        parts += [repr(text[end : found.start()].replace("%%", "%")), f"f'{{{tile}:{spec}}}'"]
        end = found.end()
    parts.append(repr(text[end:].replace("%%", "%")))
    w.do(call("ct.print", *(part for part in parts if part != "''"), sep="''", end="''"))


def statement(text: str) -> Rule:
    return lambda w, op: w.do(text)
