"""`gl.debug`: every value of one block, at its line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from gpulab.backends.cpu.debugger.origins import Rank, rank_of
from gpulab.errors import LaunchError
from gpulab.measure.debugger import Block, Debugger, Origin, require_block
from gpulab.measure.origins import first_odd_writer
from gpulab.measure.steps import History, Step, Steps
from gpulab.results import Result, listed, percent, table
from gpulab.runtime.call import Call
from gpulab.runtime.tile_call import require_tiled


class UnknownVariable(LaunchError, KeyError):
    """The block has no value under that name."""


class BlockRun(Result):
    """What one block did. `gl.debug` returns it.

    `run["p"]` is a variable's last value, as a NumPy array, and `list(run)` gives the names. The
    kernel's own variable hides a helper's, which is then `run["helper.p"]`.

    Attributes:
        block: The block that ran, as its `ct.bid` for each axis.
        steps: A `Step` for each assignment, in order.
        first_nan: The step that first makes a NaN from operands with none, or None.
        origin: An `Origin` that says where the block's NaN or infinity starts, or None.
        stopped: The failed assertion or the hang that ended the block early, or None.
        debugger, history: What keeps the values, and runs the block again for those not kept.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> run = gl.debug(softmax.bind(x, gl.xp.empty_like(x)), block=2)
        >>> run.block, list(run), run["e"].shape
        ((2,), ['index', 'row', 'e'], (1, 128))
    """

    def __init__(self, debugger: Debugger, block: Block, note: str = "") -> None:
        self._note = note
        self.debugger, self.block = debugger, require_block(block, debugger.grid)
        self.history = History(debugger, self.block)
        self.stopped = self.history.stopped
        self.steps: Sequence[Step] = Steps(self.history)

    @cached_property
    def first_nan(self) -> Step | None:
        """The step that first makes a NaN from operands with none. One that is loaded isn't made."""
        found = self.history.journal.first_nan
        return None if found is None else Step(self.history, found[0])

    @cached_property
    def origin(self) -> Origin | None:
        """The origin of the first NaN stored, else of `first_nan`, else of a stored overflow."""
        journal = self.history.journal
        mark = journal.gravest
        if journal.first_nan and (not mark or rank_of(mark) < Rank.GIVEN_NAN):
            found = self.debugger.origin(self.block, journal.first_nan[1])
            return replace(found, message=f"{found} The block stores no NaN in any array.")
        if mark and rank_of(mark) is not Rank.GIVEN_INFINITY:
            return self.debugger.origin(self.block, mark)
        return None

    @cached_property
    def _last(self) -> list[Step]:
        """The last step of each variable on each line, in the order in which they ran."""
        lasts = (Step(self.history, int(each[-1])) for each in self.history.series.values())
        return sorted((step for step in lasts if step.is_assignment), key=lambda step: step.index)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(step.name for step in self._last))

    def __contains__(self, name: object) -> bool:
        return bool(self._named(name))

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def _named(self, name: object) -> list[Step]:
        """The kernel's own variable hides a helper's."""
        found = [s for s in self._last if name in (s.name, s.variable, f"{s.function}.{s.name}")]
        return [step for step in found if step.function == self.debugger.name] or found

    def __getitem__(self, name: str) -> Any:
        if not (found := self._named(name)):
            raise UnknownVariable(self._why_none(name))
        if name == (last := found[-1]).variable != last.name:  # it has several parts
            return tuple(step.value for step in found if step.location == last.location)
        return last.value

    def _why_none(self, name: object) -> str:
        names, probed = list(self), self.debugger.probed
        has = f"It has {listed([f'`{each}`' for each in names])}." if names else "It has none."
        spots = [spot for spot in probed.spots if spot.name == name and spot.name.isidentifier()]
        if any(tap.probe.spot in spots for tap in self.debugger.recording.taps):
            missed = (
                f"Block {self.block} never reaches {spots[0].location}, which assigns `{name}`."
            )
            return f"{missed} Choose another `block`. {has}"
        if spots:
            return (
                f"`{name}` ({spots[0].location}) has no tile or number in block {self.block}: it is "
                f"something else, or is inside a reduction or a branch that is never taken. {has}"
            )
        near = "".join(f" Did you mean `{x}`?" for x in get_close_matches(str(name), names, 1))
        return f"{self.debugger.name} never assigns `{name}`.{near} {has}"

    @property
    def title(self) -> str:
        return f"{self.debugger.name}, block {self.block} of a grid of {self.debugger.grid}"

    @property
    def remarks(self) -> list[str]:
        return [str(each) for each in (self.origin, self.stopped, self._note) if each]

    def __str__(self) -> str:
        steps, which = self._last, "The last values:"
        if self.origin and self.origin.shown:
            start = Step(self.history, self.origin.shown[0])
            near = (start.beside(each) for each in self.history.series.values())
            steps = sorted((step for step, stale in near if not stale), key=lambda step: step.index)
            which = "The values around that:"
        rows = [[str(s.location), s.name, s.type, s.range] for s in steps]
        lines = [f"{self.title}: {len(self.steps):,} steps", *self.remarks]
        return "\n".join([*lines, which, table(rows)] if rows else lines)


def debug(call: Call, *, block: int | Sequence[int] | None = None) -> BlockRun:
    """Runs one block on the CPU, on copies, and keeps every variable at every assignment and turn.

    Args:
        call: A Call of a tile kernel, from `kernel[grid].bind(...)`, on any device.
        block: The block's `ct.bid` for each axis. By default it is the first block that makes a NaN,
            an infinity or a finding, and else the first.

    Returns:
        A `BlockRun`. `run["p"]` is a variable's last value, as a NumPy array. Each of `run.steps`
        has `name`, `function`, `location`, `line`, `turns`, `value` and `undefined`.
        `run.first_nan` is the step that first makes a NaN, or None.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> x[2] = -np.inf
        >>> run = gl.debug(softmax.bind(x, gl.xp.empty_like(x)))
        >>> run.block, run.first_nan.name
        ((2,), 'e')
    """
    tiled = require_tiled(call, "debug")
    chosen = require_block((0,) * len(call.grid) if block is None else block, call.grid)
    tiled.program()  # so that a mistake in the kernel is reported as a launch reports it
    debugger = Debugger(tiled)
    if block is not None:
        return BlockRun(debugger, chosen)
    suspect, coverage = debugger.first_suspect()
    if suspect or coverage == 1 or (suspect := first_odd_writer(tiled)):
        return BlockRun(debugger, suspect or chosen)
    searched = f"{percent(coverage)} of the blocks were searched for findings, and none had any."
    return BlockRun(
        debugger, chosen, f"{searched} No block was seen to store a NaN or an infinity."
    )
