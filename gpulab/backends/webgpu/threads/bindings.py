"""How each memory op reaches its buffer, and what type the buffer is therefore bound with."""

from collections import defaultdict
from dataclasses import dataclass

from gpulab.backends.webgpu.capabilities import FLOAT_ATOMICS, INT64_ATOMICS, Capabilities
from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.code import Memory
from gpulab.backends.webgpu.threads.interface import RUN, Signature
from gpulab.backends.webgpu.threads.layouts import RUN_BITS, TileLayout, axis_bits
from gpulab.errors import CompileError
from gpulab.tileir import Kind, Op, Program, Value
from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.effects import accesses

# Whether the result is a multiple of a number if all its operands are, or if any one is.
_KEEPS_MULTIPLES = {
    **dict.fromkeys(("addi", "subi", "offset", "exti", "trunci", "mini", "maxi"), all),
    "muli": any,
}


@dataclass(frozen=True)
class MemoryRoute:
    """How one memory op reaches its `memory`.

    `order` has the bits of an element's number, from the nearest in memory to the farthest.
    Elements that differ only in the first `run_bits` form a run: it is aligned, and lies wholly
    inside or outside the array.
    """

    memory: Memory
    element: str
    order: tuple[int, ...]
    run_bits: int

    def layout(self, thread_bits: int) -> TileLayout:
        return TileLayout.along(self.order, thread_bits, self.run_bits)

    def suits(self, nearest: list[int]) -> bool:
        """Whether neighbouring threads stay close in memory.

        `nearest` has the element's bits that the lowest bits of the thread's number give.
        """
        return len(nearest) < 2 or any(self.order.index(place) <= RUN_BITS for place in nearest)


def element_of(op: Op) -> str:
    return op.type.element if op.kind is Kind.LOAD else op.operand("value").type.element


def is_atomic(op: Op) -> bool:
    return op.attrs["order"] != "weak"


def routes_of(
    program: Program, signature: Signature, capabilities: Capabilities, threads: int
) -> tuple[list[Memory], dict[Op, MemoryRoute]]:
    """Each binding's memory, and each op's route."""
    aligned, known = _multiples(program, signature), accesses(program)
    by_binding: dict[int, list[Op]] = defaultdict(list)
    for op, access in known.items():
        binding = signature.parameters[access.parameters[0]].binding
        assert binding is not None
        by_binding[binding].append(op)
    memories, routes = [], {}
    for binding, ops in sorted(by_binding.items()):
        name = next(each.name for each in signature.parameters if each.binding == binding)
        in_runs = {op for op in ops if _moves_runs(op, aligned, threads)}
        memories.append(memory := _memory(name, ops, in_runs, capabilities))
        for op in ops:
            element = element_of(op)
            # Word by word, it is better that neighbouring threads take neighbouring elements.
            runs = op in in_runs and (memory.width > 1 or narrow.bytes_of(element) < 4)
            routes[op] = MemoryRoute(memory, element, _order(op, known[op].tile), RUN_BITS * runs)
    return memories, routes


def _memory(name: str, ops: list[Op], in_runs: set[Op], capabilities: Capabilities) -> Memory:
    """The type of a binding, which must serve all its `ops`. WGSL gives a buffer only one."""
    sizes = {op: narrow.bytes_of(element_of(op)) * (RUN if op in in_runs else 1) for op in ops}
    atomics = [op for op in ops if is_atomic(op)]
    writable = bool(atomics) or any(op.kind is not Kind.LOAD for op in ops)
    if wide := [op for op in atomics if sizes[op] == 8]:
        if INT64_ATOMICS not in capabilities.features:
            raise CompileError(
                f"An atomic on 64 bits needs the feature {INT64_ATOMICS}, which this adapter "
                "lacks. Use a 32-bit array.",
                wide[0].location,
            )
        if any(narrow.bytes_of(element_of(op)) != 8 for op in ops):
            raise CompileError(
                "WGSL can't make 64-bit atomics on a buffer that also holds a narrower array. "
                "Pass fewer arrays, each with memory of its own.",
                wide[0].location,
            )
        return Memory(name, "i64", atomic=True)
    # A store of less than a word must not undo its neighbours'.
    atomic = bool(atomics) or any(op.kind is Kind.STORE and sizes[op] < 4 for op in ops)
    floats = all(element_of(op) == "f32" for op in ops)
    if atomic:
        adds = all(op.is_atomic_float_add for op in ops if op.kind is Kind.UPDATE)
        floats = floats and adds and FLOAT_ATOMICS in capabilities.features
    width = 1 if atomic else max(min(sizes.values()) // 4, 1)
    return Memory(name, "f32" if floats else "i32", width, writable, atomic)


def _unit_axis(op: Op) -> int | None:
    """The axis of the tile along which elements are neighbours in memory."""
    if not (view := op.attrs.get("view")):
        return None
    axes = reversed(range(len(view.tile)))
    return next((a for a in axes if view.strides[view.order[a]] == 1 and view.tile[a] > 1), None)


def _order(op: Op, tile: tuple[int, ...]) -> tuple[int, ...]:
    bits, unit = axis_bits(tile), _unit_axis(op)
    axes = sorted(range(len(tile)), key=lambda axis: (axis != unit, -axis))
    return tuple(place for axis in axes for place in bits[axis])


def _moves_runs(op: Op, aligned: set[Value], threads: int) -> bool:
    """Whether the op can move `RUN` neighbouring elements at once."""
    axis, size = _unit_axis(op), narrow.bytes_of(element_of(op))
    if axis is None or size > 4 or is_atomic(op):
        return False
    view = op.attrs["view"]
    if view.tile[axis] % RUN or view.steps[axis] % RUN or axis == view.sparse_axis:
        return False
    tile = op.type if op.kind is Kind.LOAD else op.operand("value").type
    along = view.order[axis]
    strides = [x for number, x in enumerate(op.operands["strides"]) if number != along]
    needed = op.operand("pointer"), op.operands["shape"][along], *strides
    return aligned.issuperset(needed) and (size < 4 or tile.size >= RUN * threads)


def _multiples(program: Program, signature: Signature) -> set[Value]:
    """The scalars that are known to be multiples of RUN."""
    pairs = zip(program.body.parameters, signature.parameters, strict=True)
    found = {value for value, parameter in pairs if parameter.aligned}
    for op in Dataflow(program).ops:
        if op.kind is Kind.CONSTANT and not op.type.shape:
            holds = op.attrs["value"][0] % RUN == 0
        else:
            keeps = _KEEPS_MULTIPLES.get(op.name)
            holds = keeps is not None and keeps(value in found for value in op.inputs)
        found.update(op.results if holds else ())
    return found
