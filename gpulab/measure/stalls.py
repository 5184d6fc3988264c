"""Says in plain words why a warp waits at an instruction, and for which line.

The GPU charges a wait to the instruction that needs a result, and only names its kind. The
instruction that is late is found in the machine code.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from gpulab.errors import Location
from gpulab.measure.sass import Instruction, awaited, nearest, reach
from gpulab.results import listed

_PRODUCT = r"[A-Z]*MMA\b"
_BULK_LOAD, _BULK_STORE = r"UTMALDG|UBLKCP\.S", r"UTMASTG|UTMAREDG|UBLKCP\.G|UBLKRED"
_STORE = rf"STG|ST\b|STL|REDG?\b|ATOMG?\b|{_BULK_STORE}"
_PHASE = r"SYNCS\.PHASECHK"
_BARRIER_OFFSET = re.compile(r"\[.*?(\+0x[0-9a-f]+)?\]")

# What is waited for, by the stall that it causes. The first that fits is the likeliest to be late.
_PRODUCERS = {
    "long_scoreboard": {
        rf"LDG|LD\b|TEX|TLD|SULD|{_BULK_LOAD}": "the load",
        r"ATOMG?\b|REDG?\b": "the atomic",
        rf"STG|ST\b|{_BULK_STORE}": "the store",
        r"LDL|STL": "local memory (a spill or the stack)",
        r"LDTM|STTM": "tensor memory",
    },
    "short_scoreboard": {
        r"LDS|STS|ATOMS": "shared memory",
        r"SHFL|REDUX|VOTE|MATCH": "the exchange between threads",
        r"MUFU": "the math function",
        _PRODUCT: "the matrix product",
        r"D(ADD|MUL|FMA|SETP)": "float64 arithmetic",
        r"[FI]2[FI]|FRND": "the conversion",
        r"LDC": "a constant or an argument",
        r"S2U?R": "the thread's or the block's index",
    },
}
_UNITS = {
    _PRODUCT: "the tensor cores",
    r"D(ADD|MUL|FMA|SETP)": "the float64 units",
    r"MUFU|[FI]2[FI]\b": "the math functions' units",
    r"LDS|STS|ATOMS|SHFL": "shared memory",
    r"LD|ST|RED|ATOM": "global memory",
}
_PLAIN = {
    "selected": "running",
    "not_selected": "ready, while other warps run",
    "wait": "waiting for the last instruction's result",
    "dispatch_stall": "waiting for its instruction to be sent out",
    "branch_resolving": "waiting for a branch",
    "no_instructions": "waiting for instructions to be fetched",
    "imc_miss": "waiting for a constant or an argument",
    "lg_throttle": "queueing for global memory",
    "tex_throttle": "queueing for the texture units",
    "math_pipe_throttle": "queueing for the arithmetic units",
    "mio_throttle": "queueing for shared memory or a math function",
    "long_scoreboard": "waiting for memory",
    "short_scoreboard": "waiting for shared memory or a math function",
    "barrier": "waiting for other warps",
    "membar": "waiting for its writes to be seen",
    "drain": "waiting for its stores to finish",
    "sleeping": "sleeping",
}
_MAX_NAMED = 4


class Reason(NamedTuple):
    """`culprits` are the lines that the words name."""

    words: str
    culprits: tuple[Location, ...] = ()


class Explainer:
    """Turns a kind of stall at an instruction into a `Reason`.

    A line that isn't in the file `home` is named with its file.
    """

    def __init__(self, instructions: dict[int, Instruction], home: str) -> None:
        self._by_offset, self._home = instructions, home

    def reason(self, offset: int, stall: str) -> Reason:
        at, found = self._by_offset[offset], None
        # A warp that has issued a barrier, a sleep or its exit is seen at the next instruction.
        previous = [self._by_offset.get(offset - 16, at)]
        if stall in _PRODUCERS:
            found = self._scoreboard(at, stall)
        elif stall == "sleeping" and previous[0].matches(r"NANOSLEEP\.SYNCS"):
            found = self._phase(nearest(previous, _PHASE))
        elif stall in ("barrier", "warpgroup_arrive", "gmma"):
            found = self._barrier(at, previous)
        elif stall == "drain" and (store := nearest(previous, _STORE)):
            found = self._naming("waiting for the store{} to finish", [store])
        elif stall in ("math_pipe_throttle", "mio_throttle"):
            units = (unit for pattern, unit in _UNITS.items() if at.matches(pattern))
            found = next((Reason(f"queueing for {unit}") for unit in units), None)
        return found or Reason(_PLAIN.get(stall, "waiting for something else"))

    def _scoreboard(self, at: Instruction, stall: str) -> Reason | None:
        if at.matches(r"NANOSLEEP\.SYNCS"):
            return self._phase(nearest([at], _PHASE))
        holders = awaited(at)
        results = [each for holder, whole in holders if whole for each in _work_of(holder)]
        # A store or an atomic also holds its operands until it has left the queue.
        operands = [each for holder, whole in holders if not whole for each in _work_of(holder)]
        for pattern, noun in _PRODUCERS[stall].items():
            if late := [each for each in results if each.matches(pattern)]:
                return self._naming(f"waiting for {noun}{{}}", late)
        if phase := next((each for each in results if each.matches(_PHASE)), None):
            return self._phase(phase)
        for pattern, noun in (pair for table in _PRODUCERS.values() for pair in table.items()):
            if late := [each for each in operands + results if each.matches(pattern)]:
                return self._naming(f"waiting for {noun}{{}}", late)
        return None

    def _barrier(self, at: Instruction, previous: list[Instruction]) -> Reason:
        # The wait for an asynchronous product counts as a barrier too.
        last = nearest(previous, r"BAR\b|UCGABAR_WAIT|WARPGROUP|[A-Z]GMMA")
        if at.matches(r"WARPGROUP|[A-Z]GMMA") or (last and last.matches(r"WARPGROUP|[A-Z]GMMA")):
            ahead = at.matches(r"WARPGROUP\.ARRIVE|[A-Z]GMMA")
            product = nearest([at], _PRODUCT, forwards=ahead)
            return self._naming("waiting for the matrix product{}", [product] if product else [])
        return self._naming("waiting for other warps at the barrier{}", [last] if last else [])

    def _phase(self, wait: Instruction | None) -> Reason | None:
        """Explains a wait on a barrier in shared memory, for its buffer to fill or come free."""
        if wait is None:
            return None
        if load := self._filled_by.get(_barrier_of(wait)):
            return self._naming("waiting for the load{}", [load])
        uses = rf"{_BULK_LOAD}|{_BULK_STORE}|LDTM|LDS|STS|{_PRODUCT}"
        if use := nearest(wait.after, uses, forwards=True):
            for pattern, words in (
                (_BULK_LOAD, "idle until the load{} has a free buffer"),
                (_BULK_STORE, "idle until the store{} has its tile"),
                ("LDTM", "waiting for the matrix product that is used{}"),
                ("STS", "waiting for a free buffer for the tile{}"),
            ):
                if use.matches(pattern):
                    return self._naming(words, [use])
        return self._naming("waiting for other warps at the barrier{}", [wait])

    @cached_property
    def _filled_by(self) -> dict[str | None, Instruction]:
        """For each barrier that is told to expect bytes, the bulk load that brings them."""
        loads = [each for each in self._by_offset.values() if each.matches(_BULK_LOAD)]
        return {
            _barrier_of(each): min(loads, key=lambda load: _apart(load, each))
            for each in self._by_offset.values()
            if loads and each.matches(r"SYNCS\.ARRIVE.*\], R\d")
        }

    def _naming(self, words: str, culprits: Sequence[Instruction]) -> Reason:
        """As "the load on line 11", "the loads on lines 11 and 12" or "line 4 (called on line 9)"."""
        chains = {each.origins for each in culprits if each.origins}
        lines = sorted({chain[0] for chain in chains}, key=lambda at: (at.file, at.line))
        callers = sorted({c[-1] for c in chains if c[-1] != c[0]}, key=lambda at: at.line)
        if len(lines) > 1:
            words = re.sub(r"(load|store|atomic|function|conversion)\{", r"\1s{", words)
        where = f" on {self._lines(lines)}" if lines else ""
        where += f" (called on {self._lines(callers)})" if callers else ""
        return Reason(words.format(where), tuple(lines))

    def _lines(self, lines: list[Location]) -> str:
        names = [f"{at.line}" + f" of {at.source}" * (at.file != self._home) for at in lines]
        names[_MAX_NAMED:] = ["others"] * (len(names) > _MAX_NAMED)
        return f"line{'s' * (len(lines) > 1)} {listed(names)}"


def _work_of(holder: Instruction) -> list[Instruction]:
    """The instructions whose work a scoreboard's holder stands for, which is mostly just itself.

    Asynchronous copies hold no scoreboard, and the instruction that closes their group holds one
    for them all.
    """
    for closer, copy in (("LDGDEPBAR", "LDGSTS"), ("UTMACMDFLUSH", _BULK_STORE)):
        if holder.matches(closer):
            group = reach(holder.before, lambda each, closer=closer: each.matches(closer))  # type: ignore[misc]
            return [each for each in group if each.matches(copy)]
    return [holder]


def _barrier_of(instruction: Instruction) -> str | None:
    """The constant part of the barrier's address. A register adds the pipeline's stage."""
    found = _BARRIER_OFFSET.search(instruction.text)
    return found and found[1]


def _apart(load: Instruction, arrival: Instruction) -> tuple[bool, int]:
    return load.origins != arrival.origins, abs(load.row - arrival.row)
