"""The steps of one block. A value that wasn't kept is computed when it is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpulab.backends.cpu.debugger.journal import Journal, Turn, Window
from gpulab.backends.cpu.debugger.recording import Reading, Tap
from gpulab.backends.cpu.dtypes import unsigned
from gpulab.errors import Location
from gpulab.frontend.probing import RETURNED
from gpulab.measure.debugger import Block, Debugger


class History:
    """One run of a block. Its steps are the assignments, and the values returned or stored."""

    def __init__(self, debugger: Debugger, block: Block) -> None:
        self.debugger, self.block = debugger, block
        self.journal = Journal(debugger.recording)
        self.stopped = debugger.play(block, self.journal)
        self._window: dict[int, list[Reading]] = {}

    def tap(self, index: int) -> Tap:
        return self.debugger.recording.taps[self.journal.taps[index]]

    def readings(self, index: int) -> list[Reading]:
        if (found := self.journal.kept.get(index, self._window.get(index))) is None:
            self._window, window = {}, Window(self.journal, index)
            self.debugger.play(self.block, window)
            self._window, found = window.kept, window.kept[index]
        return found

    def among(self, taps: Sequence[int]) -> np.ndarray:
        """The steps that those taps gave."""
        return np.flatnonzero(np.isin(self.journal.taps, taps)).astype("i4")

    @cached_property
    def series(self) -> dict[tuple[Location, str], np.ndarray]:
        """The steps of each name on each line, if it has any."""
        taps: dict[tuple[Location, str], list[int]] = {}
        for number, (probe, *_) in enumerate(self.debugger.recording.taps):
            taps.setdefault((probe.spot.location, probe.name), []).append(number)
        found = {key: self.among(numbers) for key, numbers in taps.items()}
        return {key: steps for key, steps in found.items() if steps.size}


def _is_assignment(tap: Tap) -> bool:
    return tap.probe.spot.name.isidentifier() and tap.probe.spot.name != RETURNED


@dataclass(frozen=True, repr=False)
class Step:
    """One value that a line gave to a variable, among the `steps` of `gl.debug`'s result.

    Attributes:
        name, function: The names of the variable, and of the function that assigned it.
        location: The source line. `line` is its number.
        turns: One number for each loop around it, outermost first and from 0.
        value: A NumPy array.
        undefined: True for the elements of `value` that come from padding with no defined value.
        padding: True for those of a loaded tile that lie past the array's edge, whatever they were
            given.
        history, index: The block's record, and this step's place in it.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> step = gl.debug(softmax.bind(x, gl.xp.empty_like(x))).steps[1]
        >>> step.name, step.value.shape, int(step.padding.sum())
        ('row', (1, 128), 28)
    """

    history: History
    index: int

    @property
    def name(self) -> str:
        return self.history.tap(self.index).probe.name

    @property
    def variable(self) -> str:
        """The name, without the way into a tuple or a dataclass."""
        return self.history.tap(self.index).probe.spot.name

    @property
    def is_assignment(self) -> bool:
        return _is_assignment(self.history.tap(self.index))

    @property
    def function(self) -> str:
        return self.history.tap(self.index).probe.spot.function

    @property
    def location(self) -> Location:
        return self.history.tap(self.index).probe.spot.location

    @property
    def line(self) -> int:
        return self.location.line

    @property
    def path(self) -> tuple[Turn, ...]:
        journal = self.history.journal
        return journal.turns.path(journal.nodes[self.index])

    @property
    def turns(self) -> tuple[int, ...]:
        return tuple(turn.number for turn in self.path)

    def when(self, lead: str = "") -> str:
        caller = self.history.tap(self.index).call_site
        return self.history.debugger.when(self.path, self.location, caller, lead)

    def beside(self, steps: np.ndarray) -> tuple["Step", bool]:
        """The one of `steps` to show beside this step, and whether it is from another turn.

        Of the two that are nearest in time, it is the one that shares more of this step's turns.
        """
        path, after = self.path, int(np.searchsorted(steps, self.index, "right"))
        near = [Step(self.history, int(i)) for i in steps[max(after - 1, 0) : after + 1]]
        caller = lambda step: self.history.tap(step.index).call_site
        shared = lambda step: sum(a == b for a, b in zip(step.path, path, strict=False))
        step = max(near, key=lambda step: (shared(step), caller(step) == caller(self)))
        rest = zip(step.path[shared(step) :], path[shared(step) :], strict=False)
        return step, any(a.loop == b.loop for a, b in rest)

    @property
    def value(self) -> np.ndarray:
        def typed(reading: Reading, dtype: str) -> np.ndarray:
            return unsigned(reading.value) if dtype.startswith("uint") else reading.value

        return self._gathered(typed, lambda constant: constant)

    @property
    def undefined(self) -> np.ndarray:
        pick = lambda reading, _: reading.undefined is not None and reading.undefined != 0
        return self._gathered(pick, lambda _: False)

    @property
    def padding(self) -> np.ndarray:
        pick = lambda reading, _: reading.within is not None and ~reading.within
        return self._gathered(pick, lambda _: False)

    def _gathered(self, of_tile: Any, of_constant: Any) -> np.ndarray:
        """An array of `of_tile` for each of the step's tiles, and `of_constant` for other parts."""
        probe, values, _ = self.history.tap(self.index)
        tiles, parts = zip(self.history.readings(self.index), values, strict=True), []
        for part in probe.parts:
            if isinstance(part, str):
                reading, value = next(tiles)
                whole = np.broadcast_to(of_tile(reading, part), (1, 1, 1, *value.type.shape))
                parts.append(whole[0, 0, 0, ...])
            else:
                parts.append(of_constant(part))
        return np.array(parts if probe.is_tuple else parts[0])

    @property
    def type(self) -> str:
        """As in "float32 64×128". It is empty for a constant, or a tuple."""
        probe, values, _ = self.history.tap(self.index)
        if probe.is_tuple or not values:
            return ""
        return (
            f"{str(probe.parts[0]).rstrip('_')} {'×'.join(map(str, values[0].type.shape))}".strip()
        )

    @property
    def range(self) -> str:
        """The least and the greatest finite values, and how many are not."""
        value, undefined = self.value, self.undefined
        if self.history.tap(self.index).probe.is_tuple:
            texts = ["undefined" if u else brief(x) for x, u in zip(value, undefined, strict=True)]
            return f"({', '.join(texts)}{',' * (len(texts) == 1)})"
        defined = as_numbers(value[~undefined])
        finite = defined[np.isfinite(defined)]
        ends = dict.fromkeys(map(brief, (finite.min(), finite.max()) if finite.size else ()))
        odd = {"NaN": np.isnan(defined), "inf": defined == np.inf, "-inf": defined == -np.inf}
        counts = {word: int(x.sum()) for word, x in (odd | {"undefined": undefined}).items()}
        counted = [word if value.size == 1 else f"{n:,}× {word}" for word, n in counts.items() if n]
        return ", ".join(filter(None, [" to ".join(ends), *counted]))

    def __repr__(self) -> str:
        turns = f", turns {self.turns}" if self.turns else ""
        return (
            f"<Step {self.name} at {self.location}{turns}: {f'{self.type} {self.range}'.strip()}>"
        )


def as_numbers(x: np.ndarray) -> np.ndarray:
    """Floats of any width become float64, and so does an integer that no type holds."""
    with np.errstate(invalid="ignore"):  # NumPy warns when it casts a signalling NaN
        return x if x.dtype.kind in "biu" else x.astype("f8")


def brief(x: Any) -> str:
    return str(x) if np.asarray(x).dtype.kind in "biu" else f"{float(x):.4g}".replace("nan", "NaN")


class Steps(Sequence[Step]):
    """The assignments, in order."""

    def __init__(self, history: History) -> None:
        taps = history.debugger.recording.taps
        self._history = history
        self._indices = history.among([n for n, tap in enumerate(taps) if _is_assignment(tap)])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [Step(self._history, index) for index in self._indices[place].tolist()]
        return Step(self._history, int(self._indices[place]))

    def __repr__(self) -> str:
        shown = (
            [*map(repr, self[:10]), "...", *map(repr, self[-10:])]
            if len(self) > 40
            else map(repr, self)
        )
        return "[{}]".format(",\n ".join(shown))
