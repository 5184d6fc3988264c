"""The ops that move elements. Each only says which element of its operands it wants."""

from collections.abc import Callable

from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.layouts import (
    Elements,
    Index,
    axis_bits,
    bits_of,
    branching,
    changed,
    log2,
    number_of,
    picked,
)
from gpulab.backends.webgpu.threads.nodes import TRUE, Expr, constant, low, select
from gpulab.tileir import Op, TileType


def _aligned(source: TileType, target: TileType) -> dict[int, int]:
    """Axis by axis, the bits that both tiles have."""
    axes = zip(axis_bits(source.shape), axis_bits(target.shape), strict=True)
    return {old: new for olds, news in axes for old, new in zip(olds, news, strict=False)}


def _permuted(op: Op) -> dict[int, int]:
    source, target = axis_bits(op.inputs[0].type.shape), axis_bits(op.type.shape)
    axes = zip(op.attrs["permutation"], target, strict=True)
    return {old: new for axis, news in axes for old, new in zip(source[axis], news, strict=True)}


def _shifted(op: Op) -> dict[int, int]:
    """The last bits stay the last: a repacked element gains or loses its lowest."""
    old, new = log2(op.inputs[0].type.size), log2(op.type.size)
    return {place: place + new - old for place in range(max(old - new, 0), old)}


# For each op, the place in its result of each bit of its first operand that has one.
PLACES: dict[str, Callable[[Op], dict[int, int]]] = {
    "permute": _permuted,
    **dict.fromkeys(("reshape", "pack", "unpack"), _shifted),
    **dict.fromkeys(
        ("broadcast", "cat", "extract", "insert"), lambda op: _aligned(op.inputs[0].type, op.type)
    ),
}


def _sources(op: Op) -> list[int]:
    return [new for _, new in sorted(PLACES[op.name](op).items())]


def _rename(op: Op, x: Elements) -> Elements:
    places = _sources(op)
    return lambda index: x(picked(index, places))


def _cat(op: Op, *halves: Elements) -> Elements:
    places, side = _sources(op), axis_bits(op.type.shape)[op.attrs["axis"]][-1]

    def half(index: Index) -> Expr:
        return halves[index[side] == 1](picked(index, places))

    return lambda index: branching(index, [side], half)


def _position(whole: TileType, part: TileType, numbers: tuple[Elements, ...]) -> dict:
    """The bits that say which part of the whole is meant. Like the CPU's, the numbers wrap."""
    found: dict = {}
    for bits, length, number in zip(axis_bits(whole.shape), part.shape, numbers, strict=True):
        places = bits[log2(length) :]
        found.update(zip(places, bits_of(low(number(())), len(places)), strict=True))
    return found


def _extract(op: Op, x: Elements, *numbers: Elements) -> Elements:
    whole, places = op.inputs[0].type, PLACES[op.name](op)
    start = changed(bits_of(0, log2(whole.size)), _position(whole, op.type, numbers))
    return lambda index: x(changed(start, {old: index[new] for old, new in places.items()}))


def _insert(op: Op, part: Elements, whole: Elements, *numbers: Elements) -> Elements:
    places, position = _sources(op), _position(op.type, op.inputs[0].type, numbers)

    def element(index: Index) -> Expr:
        inside = TRUE
        for place, bit in position.items():
            inside &= number_of((index[place],)).eq(number_of((bit,)))
        if inside.known is not None:
            return part(picked(index, places)) if inside.known else whole(index)
        return select(inside, part(picked(index, places)), whole(index))

    return element


def _pack(op: Op, x: Elements) -> Elements:
    source = op.inputs[0].type.element
    count = log2(narrow.bytes_of(source))

    def element(index: Index) -> Expr:
        words = narrow.words_of(narrow.encoded(x(index[count:]), source))
        word = branching(index[2:count], range(count - 2), lambda bits: words[bits == (1,)])
        return narrow.wrapped(word >> number_of(index[: min(count, 2)]) * 8, "i8")

    return element


def _unpack(op: Op, x: Elements) -> Elements:
    size = narrow.bytes_of(op.type.element)

    def element(index: Index) -> Expr:
        words = [constant(0)] * -(-size // 4)
        for n in range(size):
            words[n // 4] |= (x(bits_of(n, log2(size)) + index) & 255) << n % 4 * 8
        bits = narrow.from_words(words, f"i{32 * len(words)}")
        return narrow.decoded(bits, op.type.element)

    return element


MOVES: dict[str, Callable[..., Elements]] = {
    "reshape": _rename,
    "broadcast": _rename,
    "permute": _rename,
    "cat": _cat,
    "extract": _extract,
    "insert": _insert,
    "pack": _pack,
    "unpack": _unpack,
}
