"""Rules for branches and loops. Values that join become variables."""

from collections.abc import Container, Sequence
from functools import partial
from typing import Literal, NamedTuple

from gpulab.tileir.dataflow import carried, exits_of, initial
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import literals
from gpulab.tileir.printer.arrays import EXTENT_TYPES, extent_count, extent_text
from gpulab.tileir.printer.jumps import Jumps, jumps_of
from gpulab.tileir.printer.statements import Impact, Statement, Variable, parsed
from gpulab.tileir.printer.writer import SourceWriter, call, refusal


class _Slot(NamedTuple):
    """The variable for the value at `place` among those that a path hands on."""

    place: int
    variable: Variable
    dtype: str


def _extent_of_array(w: SourceWriter, value: Value) -> tuple[Value, int] | None:
    """The pointer and the slot of an array that always has this value as a length or a stride.

    Only arrays that join at the same place count. Such a value needs no variable of its own.
    """
    if value.type in EXTENT_TYPES:
        for pointer in w.facts.joined[value]:
            if pointer.type.element == "ptr":
                for slot in range(extent_count(w.spec(pointer))):
                    if w.arrays.has(pointer, slot, value):
                        return pointer, slot
    return None


def _dtype(w: SourceWriter, value: Value) -> str:
    if value.type.element == "ptr":
        return "array"
    known = [each for each in w.facts.incoming[value] if each in w.spellings]
    variables = [each for each in known if w.facts.bits(each) is None]
    return w.dtype(*variables) if variables else w.dtype_wanted(value)


def _slots(
    w: SourceWriter, op: Op, values: Sequence[Value], omitted: Container[Value]
) -> list[_Slot]:
    """Makes variables for values that join, but for `omitted` and the extents of arrays."""
    extents = {value: found for value in values if (found := _extent_of_array(w, value))}
    own = [value for value in values if value not in extents and value not in omitted]
    names = {value: w.user_names.of_join(value) for value in own}
    if op.kind is Kind.IF and len(own) == 1:  # it may be an expression: `a and b`
        names[own[0]] = w.user_names.of_result(own[0]) or names[own[0]]
    unnamed = [value for value in own if not names[value]]
    if len(spare := w.user_names.unclaimed(op)) == len(unnamed) == 1:
        names[unnamed[0]] = spare[0]
    slots = []
    for value in own:
        dtype = _dtype(w, value)
        variable = w.variable_for(value, dtype, names[value], "flag" if dtype == "bool_" else "v")
        variable.joins = True
        slots.append(_Slot(values.index(value), variable, dtype))
    for value, (pointer, slot) in extents.items():
        text = extent_text(w.spellings[pointer].text, w.spec(pointer), slot)
        w.spell(value, text, w.dtype(value, signed=True))
    return slots


def _hand_on(
    w: SourceWriter,
    slots: list[_Slot],
    values: Sequence[Value],
    jump: Literal["break", "continue"] | None = None,
) -> None:
    """Writes the end of a path: it copies its values to the variables, and then may jump."""
    copy = Statement("copy")
    for place, variable, dtype in slots:
        value = values[place]
        if dtype == "array":
            if w.arrays.is_undefined(value):
                continue
            text = w.spellings[value].text
        elif (bits := w.facts.bits(value)) is not None:
            bare = dtype in literals.OF_LITERALS and not value.type.shape
            text = (
                w.loose(value, dtype)
                if bare
                else literals.constant([bits], dtype, value.type.shape)
            )
        else:
            text = w.tile(value, dtype)
        copy.targets.append(variable)
        copy.values.append(parsed(text))
    w.statements += [copy, Statement(jump)] if jump else [copy]


def leave(w: SourceWriter, op: Op) -> None:
    """Writes an exit, as the rule for its branch, loop or fold has laid down in `w.exits`."""
    w.exits[op]()


def finish(w: SourceWriter, op: Op) -> None:
    w.statements.append(Statement("return"))


def branch(w: SourceWriter, op: Op) -> None:
    same = {r: paths[0] for r in op.results if len(set(paths := w.facts.incoming[r])) == 1}
    same = {result: value for result, value in same.items() if value in w.spellings}
    w.spellings |= {result: w.spellings[value] for result, value in same.items()}
    slots = _slots(w, op, op.results, same)
    for exit in exits_of(op):
        w.exits[exit] = partial(_hand_on, w, slots, exit.inputs)
    blocks = [w.block(region) for region in op.regions]
    w.statements.append(Statement("if", [], [parsed(w.tile(op.inputs[0]))], blocks))


def _exits(w: SourceWriter, loop: Op, jumps: Jumps, turns: list[_Slot], ends: list[_Slot]) -> None:
    """Writes the loop's first values, and lays down what each of its exits is to write.

    A `continue` assigns to `turns`, and a `break` to `ends`.
    """
    _hand_on(w, turns, initial(loop))
    for exit in exits_of(loop):
        if exit in jumps.returns:
            w.exits[exit] = partial(finish, w, exit)
        elif exit in jumps.breaks:
            w.exits[exit] = partial(_hand_on, w, ends, exit.inputs, "break")
        else:
            w.exits[exit] = partial(_hand_on, w, turns, exit.inputs, "continue")


def counted_loop(w: SourceWriter, op: Op) -> None:
    if op.attrs["unsigned"]:
        raise refusal(op, "cuTile's ranges are signed")
    [region], jumps = op.regions, jumps_of(w.facts, op)
    dtype = w.dtype(region.parameters[0], signed=True)
    start, stop, step = (w.loose(value, dtype) for value in op.inputs[:3])
    if dtype != "int32":
        stop = w.tile(op.inputs[1], dtype)
    bounds = [start, stop, step] if step != "(1)" else [start, stop] if start != "(0)" else [stop]
    slots = _slots(w, op, carried(op), jumps.flags)
    _exits(w, op, jumps, slots, slots)
    counter = w.variable_for(region.parameters[0], dtype, w.user_names.of_counter(op), "i")
    counter.joins = True
    turns = parsed(call("range", *bounds))
    kept = [slot.variable for slot in slots]
    w.statements.append(Statement("for", [counter], [turns], [w.block(region)], carried=kept))
    for result, value in zip(op.results, carried(op), strict=True):
        if value not in jumps.flags:
            w.spellings[result] = w.spellings[value]


def open_loop(w: SourceWriter, op: Op) -> None:
    jumps = jumps_of(w.facts, op)
    turns = _slots(w, op, carried(op), jumps.flags)
    _exits(w, op, jumps, turns, _slots(w, op, op.results, jumps.flags))
    blocks, kept = [w.block(op.regions[0])], [slot.variable for slot in turns]
    w.statements.append(Statement("while", blocks=blocks, impact=Impact.WRITES, carried=kept))
