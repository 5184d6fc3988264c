"""Tiles that are held in registers, and the workgroup memory through which threads share them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.code import (
    Barrier,
    Body,
    Memory,
    Section,
    Write,
    guarded,
    load,
    pinned,
)
from gpulab.backends.webgpu.threads.layouts import (
    Index,
    TileLayout,
    branching,
    log2,
    number_of,
    picked,
)
from gpulab.backends.webgpu.threads.nodes import WIDTHS, ZERO, Expr

_BANK_BITS = 5


class Workgroup:
    """A block's threads and their shared memory.

    Each use of that memory starts with a barrier, so all uses can share it. A round of an exchange
    passes up to `2**exchange_bits` words, and `stage_bytes` is the room for the operands of the
    products of each type.
    """

    def __init__(self, threads: int, room_bytes: int, product_types: int) -> None:
        self.thread, self.thread_bits = Expr("thread", "i32"), log2(threads)
        spare = room_bytes - 16
        # One word for each thread must fit, with its padding.
        exchange_bytes = max(spare // 4, threads * 5) if product_types else spare
        self.stage_bytes = (spare - exchange_bytes) // max(product_types, 1) - 16
        self.exchange_bits = log2(exchange_bytes // 4 * 15 // 16)
        self.memories: dict[str, Memory] = {}

    def memory(self, name: str, type: str, length: int, width: int = 1) -> Memory:
        memory = self.memories.setdefault(name, Memory(name, type, width))
        memory.length = max(memory.length, length)
        return memory

    def agreed(self, body: Body, x: Expr) -> Expr:
        """The first thread's `x`, read in a way that a compiler can see is the same for all."""
        cell, words = self.memory("agreed", "i32", 1), []
        for word in narrow.words_of(x):
            body += guarded(self.thread.eq(0), [Write(cell, ZERO, word)])
            words.append(pinned(body, Expr("uniform_load", "i32", ZERO, value=cell), acts=True))
        return narrow.from_words(words, x.type)


@dataclass
class _Round:
    """As much of a tile as fits in the memory at once. Only what is read gets written."""

    writes: Body = field(default_factory=list)
    reads: Body = field(default_factory=list)
    written: set[Index] = field(default_factory=set)
    found: dict[Index, Expr] = field(default_factory=dict)


class Held:
    """A tile whose elements have been computed in one layout. Call it for any element.

    An element that another thread holds is read through workgroup memory. With `first_only`, of the
    threads that would hold the same elements only the first has them.
    """

    def __init__(
        self,
        group: Workgroup,
        body: Body,
        layout: TileLayout,
        nodes: Sequence[Expr],
        name: str | None = None,
        first_only: bool = False,
    ) -> None:
        self.group, self.layout, self.type = group, layout, nodes[0].type
        self.own = dict(zip(layout.indices(group.thread), nodes, strict=True))
        self.shares = first_only and None in layout.threads
        for node in nodes:
            pinned(body, node, name)
        body.append(section := Section())
        self.body = section.body
        order = [place for place in layout.threads if place is not None] + layout.registers
        self.inner, self.outer = order[: group.exchange_bits], order[group.exchange_bits :]
        # A word of padding after each 32 puts a column of a tile in different banks.
        self.weights = [
            sum((1 << bit) >> shift for shift in (0, _BANK_BITS, 2 * _BANK_BITS))
            for bit in range(len(self.inner))
        ]
        self.rounds: dict[tuple, _Round] = {}

    def __call__(self, index: Index) -> Expr:
        if self.layout.holds(index, self.group.thread) and not self.shares:
            return branching(index, self.layout.registers, self.own.__getitem__)
        planes = range(-(-WIDTHS[self.type] // 32))
        words = [branching(index, self.outer, partial(self._word, plane)) for plane in planes]
        return narrow.from_words(words, self.type)

    def _word(self, plane: int, index: Index) -> Expr:
        if (key := (plane, picked(index, self.outer))) not in self.rounds:
            self.rounds[key] = new = _Round()
            # A section holds the list itself, to which writes are added later.
            writes = guarded(self.layout.is_first(self.group.thread), [Section(None, new.writes)])
            self.body += [Barrier(), *writes, Barrier(), Section(None, new.reads)]
        round = self.rounds[key]
        if index not in round.found:
            memory = self.group.memory("exchange", "i32", sum(self.weights) + 1)
            for own in self._may_be(index):
                if own not in round.written:
                    round.written.add(own)
                    word = narrow.words_of(self.own[own])[plane]
                    round.writes.append(Write(memory, self._address(own), word))
            round.found[index] = load(round.reads, memory, self._address(index))
        return round.found[index]

    def _may_be(self, index: Index) -> Iterator[Index]:
        """The elements that a thread must write, so that all can read the one at `index`."""
        choices = [
            [own] if not isinstance(own, int) else [bit] if isinstance(bit, int) else [0, 1]
            for own, bit in zip(next(iter(self.own)), index, strict=True)
        ]
        return itertools.product(*choices)

    def _address(self, index: Index) -> Expr:
        return number_of(picked(index, self.inner), self.weights)
