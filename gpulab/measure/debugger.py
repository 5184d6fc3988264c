"""Runs the blocks of one launch again and again, from a copy of its arrays on the host."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cpu.checker import check_launch
from gpulab.backends.cpu.checker.findings import line_of
from gpulab.backends.cpu.debugger.causes import Cause, Inquiry
from gpulab.backends.cpu.debugger.journal import OneElement, Turn
from gpulab.backends.cpu.debugger.origins import Rank, rank_of
from gpulab.backends.cpu.debugger.recording import Listener, Recording
from gpulab.errors import LaunchError, Location
from gpulab.frontend.grids import padded
from gpulab.frontend.probes import Probed, probed
from gpulab.measure.copies import Copy
from gpulab.results import listed
from gpulab.runtime.arrays import Argument
from gpulab.runtime.devices import host
from gpulab.runtime.tile_call import TileCall

Block = tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an infinity starts. It is `origin` of `gl.debug`, and in `origins` of `gl.check`.

    Attributes:
        value: The NaN or the infinity.
        location: The source line, or None. `line` is its number.
        block: The block, as its `ct.bid` for each axis.
        turns: One number for each loop around the line.
        message: All that as text, with the cause.
        is_given: Whether it comes from memory or from an argument, or is an infinity in the source.
        shown: The step and the lane that a view opens at, or None.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.full((4, 100), -np.inf, "float32")
        >>> origin = gl.debug(softmax.bind(x, gl.xp.empty_like(x))).origin
        >>> origin.location.text
        'e = ct.exp(row - ct.max(row))'
    """

    value: float
    location: Location | None
    block: Block
    turns: tuple[int, ...]
    message: str
    is_given: bool
    shown: tuple[int, int] | None = field(repr=False, compare=False)  # a journal's step, and lane

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    def __str__(self) -> str:
        return self.message


class Debugger:
    """Replays any block of one launch on the CPU, with probes at its assignments.

    Later changes to the call's arrays, or to its kernel's globals, don't reach it. A block's
    `place` is its number in the grid, with axis 0 fastest. A `mark` says which op gave a NaN or an
    infinity, as backends/cpu/debugger/origins.py describes.
    """

    def __init__(self, call: TileCall) -> None:
        self.name: str = call.kernel.__name__
        self.grid = call.grid
        self._first = Copy(call, everything=True, to=host()).call
        self._playing = forking.Lock()

    @cached_property
    def probed(self) -> Probed:
        return probed(self._first.kernel.build(), self._first.binding)

    @cached_property
    def _copy(self) -> Copy[TileCall]:
        return Copy(self._first)

    @cached_property
    def recording(self) -> Recording:
        return Recording(self.probed, padded(self.grid), self._copy.call.binding.arguments)

    def release(self) -> None:
        """Frees the working copy of the arrays and the recording. Both come back on demand."""
        for name in ("_copy", "recording"):
            vars(self).pop(name, None)

    def _fresh(self) -> Sequence[Argument]:
        self._copy.reset()
        return self._copy.call.binding.arguments

    def block_at(self, place: int) -> Block:
        return tuple(map(int, np.unravel_index(place, self.grid, order="F")))

    def place_of(self, block: Block) -> int:
        return int(np.ravel_multi_index(require_block(block, self.grid), self.grid, order="F"))

    def first_suspect(self, max_work: float = math.inf) -> tuple[Block | None, float]:
        """The block that is most worth seeing, if any, and the share of the blocks searched.

        That is the first with a finding or a stored NaN, else the first that stores an infinity,
        else the first that makes a NaN.
        """
        program, count = self.probed.program, math.prod(self.grid)
        if count == 1:
            return None, 1
        try:
            with self._playing:
                checked = check_launch(
                    program, padded(self.grid), self._fresh, True, max_work, True
                )
        except LaunchError as error:  # an assertion
            return require_block(error.block, self.grid), 1
        stored = sorted(checked.not_finite.values())
        places = [self.place_of(each.blocks[0]) for each in checked.findings if each.blocks]
        places += [each.block for each in stored if not each.is_infinity]
        place = min(places or [each.block for each in stored], default=checked.first_nan)
        return self.block_at(place) if place < count else None, checked.coverage

    def play(self, block: Block, listener: Listener) -> LaunchError | None:
        """Runs the block from the original arrays. Returns the error that stopped it, if any."""
        with self._playing:
            self._fresh()
            try:
                self.recording.play(self.place_of(block), listener)
            except LaunchError as error:
                return error.with_traceback(None)
        return None

    def origin_in(self, block: Block, name: str, element: tuple[int, ...]) -> Origin | None:
        """The origin of what the block writes to that element, or None if that is finite."""
        [array] = (each for each in self._first.arrays if each.name == name)
        offset = sum(map(operator.mul, element, array.strides))
        self.play(block, journal := OneElement(name, offset))
        return (
            self.origin(require_block(block, self.grid), journal.gravest)
            if journal.gravest
            else None
        )

    def origin(self, block: Block, mark: int) -> Origin:
        """Runs the block again to find the op that `mark` names, and puts the cause in words."""
        inquiry, cause = self._inquire(block, mark)
        kind = "NaN" if math.isnan(cause.value) else str(cause.value)
        message = (
            f"The {kind} starts at {cause.location}: " if cause.location else f"The {kind} is "
        )
        message += cause.what
        if cause.turns or rank_of(mark) is not Rank.GIVEN_INFINITY:
            message += f", in {cause.where and cause.where + ' of '}block {block}"
        message += f"{self.when(cause.turns, cause.location, cause.call_site, ', ')}."
        earlier = (self._inquire(block, each)[1] for each in dict.fromkeys(cause.infinities))
        if sources := dict.fromkeys(_source_in_words(each, cause.location) for each in earlier):
            message += f" It gets {listed(list(sources))}."
        is_given = rank_of(mark) in (Rank.GIVEN_INFINITY, Rank.GIVEN_NAN)
        turns = tuple(turn.number for turn in cause.turns)
        shown = None if inquiry.step is None else (inquiry.step, inquiry.lane)
        return Origin(cause.value, cause.location, block, turns, message, is_given, shown)

    def _inquire(self, block: Block, mark: int) -> tuple[Inquiry, Cause]:
        self.play(block, inquiry := Inquiry(self.recording, mark))
        assert inquiry.cause  # each run of a block is the same
        return inquiry, inquiry.cause

    def when(
        self, turns: Sequence[Turn], here: Location | None, caller: Location | None, lead: str = ""
    ) -> str:
        """The turns of the loops around a line, and the kernel's line that calls it if it is a helper's."""
        loops = (line_of(self.probed.spots[turn.loop].location, here) for turn in turns)
        phrases = [
            f"turn {t.number:,} of the loop on {at}" for t, at in zip(turns, loops, strict=True)
        ]
        if caller and here and len({*map(self.probed.functions.get, (caller, here))}) > 1:
            phrases.append(f"called from {line_of(caller, here)}")
        return lead * bool(phrases) + ", ".join(phrases)


def _source_in_words(cause: Cause, here: Location | None) -> str:
    source = line_of(cause.location, here) if cause.location else "an argument"
    return f"{cause.value} from {source}" + f" ({cause.what})" * (not cause.is_constant)


def require_block(block: Any, grid: tuple[int, ...]) -> Block:
    """The user's `block`, checked, with one index for each of the grid's axes.

    The user may leave out the last axes if they have only one block.
    """
    if 0 in grid:
        raise LaunchError(f"The grid {grid} has no blocks.")
    fits = f"from {(0,) * len(grid)} to {tuple(size - 1 for size in grid)}"
    try:
        index = tuple(map(operator.index, block if isinstance(block, tuple | list) else [block]))
    except TypeError:
        raise LaunchError(f"`block` is {block!r}. Give its ct.bid for each axis, {fits}.") from None
    if not 0 < len(index) <= 3 or math.prod(grid[len(index) :]) > 1:
        raise LaunchError(f"The grid is {grid}, so {block!r} names no block. Give one {fits}.")
    if not all(0 <= i < size for i, size in zip(index, padded(grid), strict=False)):
        raise LaunchError(f"Block {index} is outside the grid {grid}. Give one {fits}.")
    return (*index, 0, 0)[: len(grid)]
