"""Which thread holds which element of a tile.

A tile's lengths are powers of two, so an element's number, counted along the last axis first, is a
row of bits. A layout gives some of those bits to the thread's number, and the rest pick a register.
A reshape then costs nothing, and a transpose or a broadcast only renames bits.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpulab.backends.webgpu.threads.interface import RUN
from gpulab.backends.webgpu.threads.nodes import TRUE, ZERO, Expr, select

# 0, 1, or one bit of an integer that the shader computes, such as the thread's number.
Bit = int | tuple[Expr, int]
Index = tuple[Bit, ...]  # the lowest bit first
Elements = Callable[[Index], Expr]  # a tile, as one thread sees it


def log2(count: int) -> int:
    return count.bit_length() - 1


RUN_BITS = log2(RUN)


def axis_bits(shape: Sequence[int]) -> list[range]:
    """For each axis, the bits of an element's number that count along it."""
    ends = [*itertools.accumulate(map(log2, reversed(shape)), initial=0)]
    return [range(*pair) for pair in itertools.pairwise(ends)][::-1]


def bits_of(x: Expr | int, count: int) -> Index:
    if isinstance(x, Expr) and x.known is None:
        return tuple((x, place) for place in range(count))
    whole = x if isinstance(x, int) else x.known
    return tuple(whole >> place & 1 for place in range(count))


def picked(index: Index, places: Iterable[int]) -> Index:
    return tuple(index[place] for place in places)


def changed(index: Index, changes: Mapping[int, Bit]) -> Index:
    return tuple(changes.get(place, bit) for place, bit in enumerate(index))


def split_number(bits: Index, weights: Sequence[int] | None = None) -> tuple[Expr, int]:
    """The bits' weighted sum, as the part that varies and the part that is known."""
    weights = weights or [1 << place for place in range(len(bits))]
    known = 0
    fields: list[tuple[Expr, int, int, int]] = []  # source, first bit, count and weight
    for bit, weight in zip(bits, weights, strict=True):
        if isinstance(bit, int):
            known += bit * weight
            continue
        source, first, count, unit = fields[-1] if fields else (ZERO, 0, 0, 0)
        if (source, first + count) == bit and weight == unit << count:
            fields[-1] = source, first, count + 1, unit
        else:
            fields.append((*bit, 1, weight))
    terms = (((x >> first) & 2**count - 1) * unit for x, first, count, unit in fields)
    return sum(terms, ZERO), known


def number_of(bits: Index, weights: Sequence[int] | None = None) -> Expr:
    varying, known = split_number(bits, weights)
    return varying + known


def is_set(bit: Bit) -> Expr:
    return ~number_of((bit,)).eq(0)


def branching(index: Index, places: Sequence[int], get: Elements) -> Expr:
    """`get(index)`, for a `get` that needs the bits in `places` to be known.

    For a bit that only the shader knows, it gets both elements and selects one.
    """
    for place in places:
        if not isinstance(index[place], int):
            no, yes = (branching(changed(index, {place: bit}), places, get) for bit in (0, 1))
            return select(is_set(index[place]), yes, no)
    return get(index)


@dataclass(frozen=True)
class TileLayout:
    """Which thread holds which element.

    `threads` has, for each bit of a thread's number, the element's bit that it gives. Threads that
    differ only where it has None hold the same elements.
    """

    bits: int
    threads: tuple[int | None, ...]

    @classmethod
    def along(cls, order: Sequence[int], thread_bits: int, run_bits: int = 0) -> "TileLayout":
        """Neighbouring threads take neighbouring runs of the elements, whose bits are in `order`."""
        taken = (*order[run_bits:], *[None] * thread_bits)
        return cls(len(order), taken[:thread_bits])

    @classmethod
    def plain(cls, size: int, thread_bits: int) -> "TileLayout":
        bits = log2(size)
        return cls.along(range(bits), thread_bits, RUN_BITS * (bits >= thread_bits + RUN_BITS))

    @cached_property
    def registers(self) -> list[int]:
        return [place for place in range(self.bits) if place not in self.threads]

    def indices(self, thread: Expr) -> list[Index]:
        """Of the elements that a thread holds."""
        own: list[list[Bit]] = [
            [(thread, self.threads.index(place))] if place in self.threads else [0, 1]
            for place in reversed(range(self.bits))
        ]
        return [index[::-1] for index in itertools.product(*own)]

    def holds(self, index: Index, thread: Expr) -> bool:
        return all(p is None or index[p] == (thread, bit) for bit, p in enumerate(self.threads))

    def is_first(self, thread: Expr) -> Expr:
        """Whether the thread is the first of those that hold its elements."""
        spare = sum(1 << bit for bit, place in enumerate(self.threads) if place is None)
        return (thread & spare).eq(0) if spare else TRUE

    def moved(self, bits: int, places: Mapping[int, int]) -> "TileLayout":
        """For a tile with these `bits`, in whose `places` some of this tile's bits go."""
        return TileLayout(bits, tuple(None if p is None else places.get(p) for p in self.threads))

    def without(self, gone: Sequence[int]) -> "TileLayout":
        kept = [place for place in range(self.bits) if place not in gone]
        return self.moved(len(kept), {old: new for new, old in enumerate(kept)})

    def keeping(self, together: Sequence[int] = ()) -> "TileLayout":
        """A layout with the bits `together` in registers.

        Threads that would hold the same elements take over other bits from the registers.
        """
        free = [place for place in self.registers if place not in together]
        threads = [None if place in together else place for place in self.threads]
        return TileLayout(
            self.bits, tuple(free.pop() if p is None and free else p for p in threads)
        )
