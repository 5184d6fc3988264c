"""Rules for arrays: their slices, the items of lists, and access by tiles."""

from typing import Any

from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.arrays import extent_count, extent_text
from gpulab.tileir.printer.literals import tuple_of
from gpulab.tileir.printer.specs import ArraySpec, ListSpec
from gpulab.tileir.printer.statements import Impact
from gpulab.tileir.printer.writer import POINTERS_AS_DATA, SourceWriter, call, refusal

_PADDINGS = {"0.0": "ZERO", "-0.0": "NEG_ZERO", "nan": "NAN", "inf": "POS_INF", "-inf": "NEG_INF"}
_SCOPES = {"block": "BLOCK", "device": "DEVICE", "system": "SYS"}
_UPDATES = {"addf": "add", "umax": "max", "umin": "min"}


def hints(op: Op) -> dict[str, Any]:
    by_target = op.attrs.get("hints", {})
    if set(by_target) - {"default"}:
        raise refusal(op, "cuTile's accesses take the same hints on every architecture")
    given = by_target.get("default", {})
    return {
        "latency": given.get("latency"),
        "allow_tma": None if given.get("allow_tma", True) else False,
    }


def ordering(op: Op, order: str = "weak", scope: str | None = None) -> dict[str, str]:
    """The keywords for a memory order and a scope other than these."""
    found = {}
    if op.attrs["order"] != order:
        found["memory_order"] = f"ct.MemoryOrder.{op.attrs['order'].upper()}"
    if op.attrs.get("scope") != scope:
        found["memory_scope"] = f"ct.MemoryScope.{_SCOPES[op.attrs['scope']]}"
    return found


def update_name(op: Op, spec: ArraySpec) -> str:
    mode = op.attrs["mode"]
    if mode.endswith(("max", "min")) and mode.startswith("u") != spec.dtype.startswith("u"):
        raise refusal(op, f"cuTile's atomics compare with the sign of the array's {spec.dtype}")
    return _UPDATES.get(mode, mode)


def offset(w: SourceWriter, op: Op) -> None:
    """A slice. If it is the address of one element instead, this statement is dead."""
    if op.type.shape:
        return
    array, spec = w.array(op.operand("x"))
    if cut := w.arrays.cut(op):
        start = w.index(cut.start)
        if cut.length is None:
            stop = extent_text(array, spec, cut.axis)
        elif end := w.arrays.stop(op, cut):
            stop = w.index(end)
        elif isinstance(cut.start, int) and isinstance(cut.length, int):
            stop = str(cut.start + cut.length)
        else:
            stop = f"{start} + {w.index(cut.length)}"
        text = call(f"{array}.slice", cut.axis, start, stop)
    else:
        step = w.index(op.operand("y"))
        moved = f"{_rebuilt(array, '(1,)', '(1,)')}.slice(0, {step}, {step})"
        text = _rebuilt(moved, f"{array}.shape", f"{array}.strides")
    w.let(op.results[0], text, "array", "part")


def _rebuilt(array: str, shape: str, strides: str) -> str:
    return call("ct.Array.from_foreign", f"{array}.foreign_pointer", shape, strides)


def pointer_from_integer(w: SourceWriter, op: Op) -> None:
    if not w.arrays.is_undefined(op.results[0]):
        raise refusal(op, POINTERS_AS_DATA)


def list_item(w: SourceWriter, load: Op, spec: ListSpec) -> tuple[Value | None, list[Value | None]]:
    """The pointer and the extents that are taken from this row of a list's table."""
    words: list[Value | None] = [None] * (1 + extent_count(spec.item))
    for extract in w.facts.users[load.results[0]]:
        scalar = w.facts.sole_user(extract.results[0], "reshape") if extract.results else None
        place = w.facts.number(extract.inputs[-1])
        if extract.kind is not Kind.SUBTILE or scalar is None or place is None:
            raise refusal(load, "it reads the table behind a list of arrays")
        narrow = spec.item.index_dtype == "int32"
        name = "int_to_ptr" if place == 0 else "trunci" if narrow else ""
        last = w.facts.sole_user(scalar.results[0], name) or scalar
        w.facts.absorbed |= {extract, scalar, last}
        words[place] = last.results[0]
    return words[0], words[1:]


def note_list_items(w: SourceWriter) -> None:
    """A loop may carry an item that is loaded further down, so they are all found first."""
    for op in w.facts.ops:
        spec = op.kind is Kind.LOAD and w.arrays.spec(op.operand("pointer"))
        if isinstance(spec, ListSpec):
            pointer, extents = list_item(w, op, spec)
            if pointer:
                w.arrays.add(pointer, spec.item, extents)


def _load_item(w: SourceWriter, op: Op, spec: ListSpec) -> None:
    pointer, extents = list_item(w, op, spec)
    item = f"{w.spellings[op.operand('pointer')].text}[{w.index(op.operand('index'))}]"
    if pointer:
        w.let(pointer, item, "array", "item")
        item = w.spellings[pointer].text
    for slot, extent in enumerate(extents):
        if extent:
            w.spell(extent, extent_text(item, spec.item, slot), w.dtype(extent, signed=True))


def _viewed(w: SourceWriter, op: Op) -> tuple[str, ArraySpec]:
    """The array with the shape and strides that the op has."""
    pointer, shape, strides = op.operand("pointer"), op.operands["shape"], op.operands["strides"]
    array, spec = w.array(pointer)
    # cuTile makes up a stride for an axis of length 1.
    if len(shape) == spec.rank and all(
        w.arrays.has(pointer, axis, length)
        and (w.facts.plain(length) == 1 or w.arrays.has(pointer, spec.rank + axis, stride))
        for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
    ):
        return array, spec
    return _rebuilt(array, tuple_of(map(w.index, shape)), tuple_of(map(w.index, strides))), spec


def _order(op: Op) -> tuple[int, ...] | None:
    order = op.attrs["view"].order
    return None if order == tuple(sorted(order)) else order


def _tiled_view(op: Op, array: str, padding: str | None = None) -> str:
    view = op.attrs["view"]
    if _order(op) or view.sparse_axis is not None:
        raise refusal(op, "cuTile's tiled views keep an array's axes in order, and are dense")
    steps = None if view.steps == view.tile else view.steps
    return call(f"{array}.tiled_view", view.tile, padding_mode=padding, traversal_steps=steps)


def _index(w: SourceWriter, op: Op) -> str:
    view, texts = op.attrs["view"], []
    for axis, value in enumerate(op.operands["index"]):
        if view.sparse_axis is None:
            texts.append(w.index(value))
        elif axis == view.sparse_axis:
            texts.append(w.tile(value))
        else:
            texts.append(f"ct.Slice({w.index(value)}, {view.tile[axis]})")
    return tuple_of(texts)


def _access(w: SourceWriter, op: Op, verb: str, array: str, last: object) -> str:
    """A load, whose last argument is the shape, or a store, whose last is the tile."""
    view, index = op.attrs["view"], _index(w, op)
    padding = None if view.padding is None else f"ct.PaddingMode.{_PADDINGS[repr(view.padding)]}"
    checked = {"check_bounds": False} if op.attrs["inbounds"] and all(op.attrs["inbounds"]) else {}
    value = [last] if verb == "store" else []
    if view.sparse_axis is None and view.steps == view.tile:
        given = checked | hints(op) | ordering(op)
        return call(
            f"ct.{verb}", array, index, last, order=_order(op), padding_mode=padding, **given
        )
    if ordering(op):
        raise refusal(op, "cuTile orders only accesses to tiles that partition an array")
    if view.sparse_axis is None:
        method = f"{_tiled_view(op, array, padding)}.{verb}"
        return call(method, index, *value, **checked, **hints(op))
    function = f"ct.{verb}_advanced_indexing"
    return call(function, array, index, *value, padding_mode=padding, **hints(op))


def load(w: SourceWriter, op: Op) -> None:
    if isinstance(table := w.spec(op.operand("pointer")), ListSpec):
        _load_item(w, op, table)
        return
    (array, spec), [result], view = _viewed(w, op), op.results, op.attrs["view"]
    if op.type.size == 1 and view.sparse_axis is None and view.steps == view.tile:
        result = w.absorb_reshape(result, ()) or result
    impact = Impact.READS if op.attrs["order"] == "weak" else Impact.WRITES
    w.let(result, _access(w, op, "load", array, result.type.shape), spec.dtype, "tile", impact)


def store(w: SourceWriter, op: Op) -> None:
    (array, spec), value = _viewed(w, op), op.operand("value")
    if value.type.size == 1 and not w.loose_shape(value) and op.attrs["view"].sparse_axis is None:
        w.do(_access(w, op, "store", array, w.loose(value, spec.dtype)))
    else:
        w.do(_access(w, op, "store", array, w.tile(value, spec.dtype)))


def update(w: SourceWriter, op: Op) -> None:
    array, spec = _viewed(w, op)
    if ordering(op, "relaxed", "device") or op.attrs["mode"] == "xchg":
        raise refusal(op, "cuTile's updates of a tile are relaxed, device-wide and never exchanges")
    method = f"{_tiled_view(op, array)}.atomic_store_{update_name(op, spec)}"
    w.do(call(method, _index(w, op), w.tile(op.operand("value"), spec.dtype)))


def tile_counts(w: SourceWriter, op: Op) -> None:
    (array, _), view = _viewed(w, op), op.attrs["view"]
    for axis, result in enumerate(op.results):
        if view.steps == view.tile:
            text = call("ct.num_tiles", array, axis, view.tile, order=_order(op))
        else:
            text = f"{_tiled_view(op, array)}.num_tiles({axis})"
        w.let(result, text, "int32", "count")
