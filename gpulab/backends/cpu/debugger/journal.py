"""What one block did, in bounded memory: every step, and the values of each tap's first and last."""

from array import array
from collections import deque
from typing import NamedTuple

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.checker.undefined import Mark
from gpulab.backends.cpu.debugger.origins import Rank, rank_of
from gpulab.backends.cpu.debugger.recording import Done, Listener, Reading, Recording, Tap
from gpulab.backends.cpu.sites import Site
from gpulab.errors import LaunchError
from gpulab.frontend.probes import LoopEvent
from gpulab.tileir.ir import BITS

KEPT_BYTES = 64 << 20  # of first and last turns; a window of others takes half as much again
MAX_STEPS = 2**22
_OVERHEAD_BYTES = 512  # of Python's objects, for each value


def bytes_of(tap: Tap) -> int:
    """The most memory that one step of the tap takes: each element, and the marks beside it."""
    sizes = (value.type.size * (max(BITS[value.type.element] // 8, 1) + 3) for value in tap.values)
    return _OVERHEAD_BYTES * max(len(tap.values), 1) + sum(sizes)


class Turn(NamedTuple):
    """`loop` is the number of the loop's spot. `serial` is the turn's own, in its block."""

    loop: int
    number: int
    serial: int


class Turns:
    """A tree of the loops' turns, whose root is 0."""

    def __init__(self) -> None:
        self.current = 0
        self._nodes = array("i", (0, 0, 0))  # for each: its parent, its loop and its number
        self._open: list[list[int]] = []  # for each loop: the turn around it, and its own so far

    def follow(self, event: LoopEvent) -> None:
        if event.kind == "enter":
            self._open.append([self.current, 0])
        elif event.kind == "turn":
            parent, number = self._open[-1]
            self._open[-1][1] += 1
            self.current = len(self._nodes) // 3
            self._nodes.extend((parent, event.number, number))
        else:
            self.current = self._open[-event.number][0]
            del self._open[-event.number :]

    def path(self, node: int) -> tuple[Turn, ...]:
        """From the outermost loop inwards."""
        if not node:
            return ()
        parent, loop, number = self._nodes[3 * node : 3 * node + 3]
        return *self.path(parent), Turn(loop, number, node)


class Journal(Listener):
    """`taps` and `nodes` have each step's tap and turn.

    `first_nan` is the first step that has a NaN of the block's making, with that NaN's mark.
    `gravest` is the mark of the gravest value that it stores.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.taps, self.nodes, self.turns = array("i"), array("i"), Turns()
        self.first_nan: tuple[int, int] | None = None
        self.first_undefined: dict[int, int] = {}  # for each tap
        self.gravest = 0
        each = max(KEPT_BYTES // max(2 * sum(map(bytes_of, recording.taps)), 1), 1)
        self._room = [each] * len(recording.taps)
        self._last = [deque[int](maxlen=each) for _ in recording.taps]
        self.kept: dict[int, list[Reading]] = {}

    def loop(self, event: LoopEvent) -> None:
        self.turns.follow(event)
        if self.turns.current >= MAX_STEPS:
            raise _too_long()

    def shown(self, index: int, tap: int, batch: Batch) -> None:
        if index >= MAX_STEPS:
            raise _too_long()
        self.taps.append(tap)
        self.nodes.append(self.turns.current)
        self.kept[index] = readings = self.recording.read(tap, batch)
        if self._room[tap]:
            self._room[tap] -= 1
        else:
            if len(last := self._last[tap]) == last.maxlen:
                del self.kept[last[0]]
            last.append(index)
        if any(each.undefined is not None for each in readings):
            self.first_undefined.setdefault(tap, index)
        for value in self.recording.taps[tap].values if self.first_nan is None else ():
            marks = batch.values[self.recording.origin(value)]
            if marks is not None and (mark := _gravest(marks)) and rank_of(mark) is Rank.MADE_NAN:
                self.first_nan = index, mark

    def stored(self, batch: Batch, site: Site, origins: Mark) -> None:
        if origins is not None:
            self.gravest = max(self.gravest, _gravest(site.elements.lanes(origins)[1]))


class OneElement(Listener):
    """`gravest` is the mark of the last value that isn't finite, of those written to one element."""

    def __init__(self, name: str, offset: int) -> None:
        self._name, self._offset, self.gravest = name, offset, 0

    def stored(self, batch: Batch, site: Site, origins: Mark) -> None:
        if origins is not None and site.buffer.name == self._name:
            offsets, marks = site.elements.lanes(origins)
            self.gravest = _gravest(marks[offsets == self._offset]) or self.gravest


def _gravest(marks: np.ndarray) -> int:
    return int(marks.max(initial=0))


def _too_long() -> LaunchError:
    return LaunchError(f"The block takes more than {MAX_STEPS:,} steps, and only those are shown.")


class Window(Listener):
    """The values of the steps around one, from another run."""

    follows_origins = False

    def __init__(self, journal: Journal, around: int) -> None:
        self.recording, self.kept = journal.recording, dict[int, list[Reading]]()
        sizes = list(map(bytes_of, self.recording.taps))

        def reach(steps: range, room: int) -> int:
            for index in steps:
                if (room := room - sizes[journal.taps[index]]) < 0:
                    break
            return index

        self._start = reach(range(around, -1, -1), KEPT_BYTES // 8)
        self._end = reach(range(around, len(journal.taps)), KEPT_BYTES * 3 // 8)

    def shown(self, index: int, tap: int, batch: Batch) -> None:
        if index >= self._start:
            self.kept[index] = self.recording.read(tap, batch)
        if index == self._end:
            raise Done
