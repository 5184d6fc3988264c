"""Turns each gather or scatter of a whole tile into a load or a store, which fusion can follow."""

import math
from collections.abc import Sequence

from gpulab.derive.fusion.places import Survey
from gpulab.derive.fusion.stages import LaunchStage
from gpulab.derive.fusion.tiles import reshaped
from gpulab.tileir.builder import ArrayParameter
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.rewriting import Rewriter, rewrite
from gpulab.tileir.touches import Form, Touch
from gpulab.tileir.touches.forms import call, constant

_PADDINGS = ("0.0", "-0.0", "nan", "inf", "-inf")  # those that a load can have


def raised(stage: LaunchStage) -> LaunchStage:
    gathers = [op for op in stage.program.body.find(Kind.LOAD | Kind.STORE) if _by_pointers(op)]
    if not gathers:
        return stage
    survey, facts = Survey(stage), Facts(stage.program)
    counters = {
        loop.regions[0].parameters[0].number: loop.regions[0].parameters[0]
        for loop in stage.program.body.find(Kind.FOR)
    }

    def index_value(b: Rewriter, form: Form) -> Value:
        if form.atom is None:
            return b.constant(form.number or 0, "i32")
        if form.atom.name == "counter":
            return b.new[counters[form.atom.number]]
        return b.emit("get_tile_block_id")[form.atom.number]

    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if op not in gathers or not (found := _tile_of(survey, op)):
            return None
        numbers = [facts.number(value) for value in op.operands.get("padding", ())]
        if any(n is None or repr(float(n)) not in _PADDINGS for n in numbers):
            return None
        (forms, tile), rank = found, len(found[1])
        given = stage.parameters[stage.arrays[stage.targets[op]]]
        pointer, *extents = (b.new[value] for value in given)
        element = (op.results or op.operands["value"])[0].type.element
        array = ArrayParameter(element, pointer, tuple(extents[:rank]), tuple(extents[rank:]))
        index = [index_value(b, form) for form in forms]
        if op.kind is Kind.STORE:
            b.store(array, index, reshaped(b, b.new[op.operand("value")], tile))
        else:
            loaded = b.load(array, index, tile, float(numbers[0]) if numbers else None)
        hints = op.attrs.get("hints", {}).get("default", {})
        b.last.attrs["hints"] = {"default": hints | {"allow_tma": False}}
        return [reshaped(b, loaded, op.type.shape)] if op.results else []

    return stage.with_program(rewrite(stage.program, rule))


def _by_pointers(op: Op) -> bool:
    return "view" not in op.attrs and op.attrs["order"] == "weak"


def _tile_of(survey: Survey, op: Op) -> tuple[Sequence[Form], tuple[int, ...]] | None:
    """Its index and its shape, if only the array's own bounds mask the op."""
    stage, general = survey.stage, survey.touches[op]
    extent = stage.targets[op]
    if not isinstance(general, Touch) or general.origin.terms or not general.axes:
        return None
    touch, index, box = general.at(*stage.numbers), general.tile_index(), general.box()
    if not (isinstance(touch, Touch) and touch.exact and index and box):
        return None
    tile = tuple(length for _, length in box)
    if len(tile) != len(extent.shape) or math.prod(tile) != op.operand("pointer").type.size:
        return None
    lanes = [a.number for axis in touch.axes for a in axis.position.atoms() if a.name == "lane"]
    plain = (i.atom.name in ("block", "counter") if i.atom else i.number is not None for i in index)
    if lanes != sorted(lanes) or not all(plain):
        return None
    harmless = {constant(1)}
    for axis, length, size, stride in zip(touch.axes, tile, *extent[1:3], strict=True):
        (low, high), edge = axis.position.bounds, call("negative", axis.position - size)
        harmless.add(edge)
        checked = axis.size == constant(size) or (axis.size is None and edge in touch.when)
        whole = axis.size in (None, constant(size)) and high < size
        if low < 0 or high - length + 1 >= size or axis.stride != constant(stride):
            return None
        if not (checked or whole):
            return None
    return (index, tile) if harmless.issuperset(touch.when) else None
