"""Loads and stores. Memory is read and written in words of 32 bits, or in vectors of them."""

from collections import defaultdict
from functools import cache

from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.addresses import Address, addresses
from gpulab.backends.webgpu.threads.atomics import part_of_word, store_part
from gpulab.backends.webgpu.threads.bindings import MemoryRoute, is_atomic
from gpulab.backends.webgpu.threads.code import Body, Section, Write, guarded, load
from gpulab.backends.webgpu.threads.exchange import Held
from gpulab.backends.webgpu.threads.layouts import (
    Elements,
    Index,
    bits_of,
    branching,
    changed,
    log2,
    number_of,
    picked,
)
from gpulab.backends.webgpu.threads.nodes import ZERO, Expr, constant, part, select, vector
from gpulab.backends.webgpu.threads.tiles import TileValues
from gpulab.tileir import Op


def lower_load(tiles: TileValues, op: Op, route: MemoryRoute) -> None:
    [value], group = op.results, tiles.group
    tiles.body += [loads := Section(), later := Section()]
    direct, layout = _loader(tiles, op, route, loads.body), tiles.preferences.layout(value)
    if is_atomic(op):  # two threads that read one element might find different values
        nodes = list(map(direct, layout.indices(tiles.thread)))
        tiles.give(value, Held(group, later.body, layout, nodes, first_only=True))
        return

    @cache
    def held() -> Held:
        return Held(group, later.body, layout, list(map(direct, layout.indices(tiles.thread))))

    def element(index: Index) -> Expr:
        nearest = [index.index(bit) for bit in bits_of(tiles.thread, 2) if bit in index]
        return direct(index) if "view" not in op.attrs or route.suits(nearest) else held()(index)

    tiles.define(op, element)


def _loader(tiles: TileValues, op: Op, route: MemoryRoute, body: Body) -> Elements:
    memory, size = route.memory, narrow.bytes_of(route.element)
    address_of, run = cache(addresses(tiles, op, route)), route.order[: route.run_bits]
    item_bits = log2(memory.item_bytes // 4)
    type, view = narrow.TYPES[route.element], op.attrs.get("view")
    fill = constant(view.padding if view and view.padding is not None else 0, type)
    padding = tiles[op.operand("padding")] if "padding" in op.operands else lambda index: fill

    @cache
    def item(number: Expr, active: Expr) -> Expr:
        return load(body, memory, select(active, number, 0))

    def word(first: Expr, which: Index, active: Expr) -> Expr:
        """One of the words of a run, whose number is `first`."""
        number = first * 2 ** len(which[item_bits:]) + number_of(which[item_bits:])
        whole = item(number, active)
        words = [w for n in range(memory.width) for w in narrow.words_of(part(whole, n))]
        return branching(which[:item_bits], range(item_bits), lambda b: words[number_of(b).value])

    def element(index: Index) -> Expr:
        first, active = address_of(changed(index, dict.fromkeys(run, 0)))
        within, in_word = picked(index, run), log2(max(4 // size, 1))
        if size == 8:
            bits = narrow.from_words([word(first, (n,), active) for n in (0, 1)], "i64")
        elif run:
            shift = number_of(within[:in_word]) * (8 * size)
            bits = word(first, within[in_word:], active) >> shift
        else:
            number, shift = part_of_word(first, size)
            bits = word(number, (), active) >> shift
        return select(active, narrow.decoded(bits, route.element), padding(index))

    return element


def lower_store(tiles: TileValues, op: Op, route: MemoryRoute) -> None:
    value, run = op.operand("value"), route.order[: route.run_bits]
    given = op.inputs if "view" not in op.attrs else (value,)
    layout = tiles.preferences.of(*given)
    nearest = [place for place in layout.threads[:2] if place is not None] if layout else []
    scattered = "view" in op.attrs and not route.suits(nearest)
    if layout is None or scattered or set(run) & set(layout.threads):
        layout = route.layout(tiles.group.thread_bits)
    address_of = addresses(tiles, op, route)
    writes: dict[Expr, Body] = defaultdict(list)
    for index in layout.indices(tiles.thread):
        if 1 not in picked(index, run):
            places = (
                dict(zip(run, bits_of(n, len(run)), strict=True)) for n in range(2 ** len(run))
            )
            elements = [tiles[value](changed(index, each)) for each in places]
            address = address_of(index)
            writes[address.active] += _writes(route, address, elements)
    for active, body in writes.items():
        tiles.body += guarded(layout.is_first(tiles.thread) & active, body)


def _writes(route: MemoryRoute, address: Address, elements: list[Expr]) -> Body:
    memory, size = route.memory, narrow.bytes_of(route.element)
    codes = [narrow.encoded(x, route.element) for x in elements]
    if size * len(codes) < 4:
        return [store_part(memory, size, address.run, codes[0])]
    if memory.type == "i64":
        return [Write(memory, address.run, codes[0])]
    if size < 4:
        words = [ZERO] * (size * len(codes) // 4)
        for n, code in enumerate(codes):
            words[n * size // 4] |= code << n * size % 4 * 8
    else:
        words = [word.bitcast(memory.type) for code in codes for word in narrow.words_of(code)]
    items = [vector(words[n : n + memory.width]) for n in range(0, len(words), memory.width)]
    return [Write(memory, address.run * len(items) + n, x) for n, x in enumerate(items)]
