"""Atomic updates. What the memory's type can't do in one step is a loop of compare and swap."""

from collections.abc import Callable
from functools import cache, lru_cache

from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.addresses import addresses
from gpulab.backends.webgpu.threads.bindings import MemoryRoute
from gpulab.backends.webgpu.threads.code import (
    Assign,
    Body,
    Jump,
    Let,
    Memory,
    Repeat,
    Subroutine,
    When,
    declare,
    guarded,
    load,
    pinned,
    read,
)
from gpulab.backends.webgpu.threads.exchange import Held
from gpulab.backends.webgpu.threads.nodes import Expr, apply, constant, select
from gpulab.backends.webgpu.threads.tiles import TileValues
from gpulab.tileir import Op

# Each takes the old bits and the operands' bits, and gives the new ones.
_CHANGES: dict[str, Callable[..., Expr]] = {
    "xchg": lambda old, new: new,
    "cas": lambda old, expected, new: select(old.eq(expected), new, old),
    "umax": lambda old, x: apply("umax", old, x),
    "umin": lambda old, x: apply("umin", old, x),
}
_NATIVE = {"and", "or", "xor", "add", "max", "min", "xchg"}


def part_of_word(address: Expr, size: int) -> tuple[Expr, Expr]:
    """The word that holds an element of that many bytes, and the element's first bit in it."""
    count = max(4 // size, 1)
    return address >> count.bit_length() - 1, (address & count - 1) * (8 * size)


def store_part(memory: Memory, size: int, address: Expr, bits: Expr) -> Let:
    swap = _swapping(memory, "xchg", f"i{8 * size}")
    return Let(Expr("call", memory.type, address, bits, value=swap), acts=True)


@lru_cache(maxsize=256)
def _swapping(memory: Memory, mode: str, element: str) -> Subroutine:
    """A function of the shader that updates one element with a loop of compare and swap.

    It takes the element's address and the operands' bits, and returns the bits that it found.
    """
    size = narrow.bytes_of(element)
    names = ("expected", "value")[mode != "cas" :]
    address = Expr("parameter", "i32", value="address")
    operands = [Expr("parameter", memory.type, value=name) for name in names]
    word, shift = part_of_word(address, size)
    mask = constant(2 ** (8 * size) - 1, memory.type)
    body: Body = []
    turn: Body = []
    seen = declare(body, "seen", load(body, memory, word))
    old = read(turn, seen)
    bits = (old >> shift) & mask
    if mode == "addf":
        total = narrow.decoded(bits, element) + narrow.decoded(operands[0], element)
        changed = narrow.encoded(narrow.rounded(total, element), element)
    else:
        changed = _CHANGES[mode](bits, *operands)
    new = (old & ~(mask << shift)) | (changed << shift)
    turn.append(When(new.eq(old), [Jump("break")]))
    tried = pinned(turn, Expr("try_swap", memory.type, word, old, new, value=memory), "tried")
    turn.append(Assign(seen, apply("found", tried)))
    turn.append(When(apply("swapped", tried, type="bool"), [Jump("break")]))
    body.append(Repeat(turn))
    result = (read(body, seen) >> shift) & mask
    return Subroutine(f"{mode}_{element}_{memory.name}", [address, *operands], body, result)


def lower_update(tiles: TileValues, op: Op, route: MemoryRoute, result_used: bool) -> None:
    memory, element, mode = route.memory, route.element, op.attrs.get("mode", "cas")
    operands = [op.operand(name) for name in ("expected", "value") if name in op.operands]
    given = operands if "view" in op.attrs else op.inputs
    layout = tiles.preferences.of(*given) or route.layout(tiles.group.thread_bits)
    address_of, found = cache(addresses(tiles, op, route)), []
    for index in layout.indices(tiles.thread):
        address, active = address_of(index)
        values = [tiles[each](index) for each in operands]
        if memory.type == "f32":
            old = step = Expr("atomic_add", "f32", address, *values, value=memory)
        else:
            bits = [narrow.encoded(value, element) for value in values]
            if mode in _NATIVE and narrow.bytes_of(element) >= 4:
                step = Expr(f"atomic_{mode}", memory.type, address, *bits, value=memory)
            else:
                step = Expr(
                    "call", memory.type, address, *bits, value=_swapping(memory, mode, element)
                )
            old = narrow.decoded(step, element)
        then: Body = [Let(step, acts=True)]
        if result_used:
            # Like the CPU's, a masked lane finds what it expected, or else zero.
            result = declare(tiles.body, "found", values[0] if mode == "cas" else old.like(0))
            then.append(Assign(result, old))
        tiles.body += guarded(layout.is_first(tiles.thread) & active, then)
        if result_used:
            found.append(read(tiles.body, result))
    if result_used:
        tiles.give(op.results[0], Held(tiles.group, tiles.body, layout, found, first_only=True))
