"""The source with each variable's range beside it, and one value as a heat map."""

from collections.abc import Callable
from html import escape
from typing import Any, NamedTuple

import numpy as np
import traitlets

from gpulab.errors import Location
from gpulab.measure.debugger import Block, Debugger
from gpulab.measure.debugging import BlockRun
from gpulab.measure.steps import Step, brief
from gpulab.notebook import markup
from gpulab.notebook.attempts import Attempt, answer
from gpulab.notebook.views.base import View, as_text, asset
from gpulab.notebook.views.heat_map import RAMP, HeatMap

_SEARCH_WORK = 2**24  # elements that are computed in looking for a block to begin with
_MAX_SAVED_ROWS = 24


class Lead(NamedTuple):
    """What to open: a block, a line, and if they are known, a step there and its lane."""

    block: Block = ()
    location: Location | None = None
    shown: tuple[int, int] | None = None


class ValuesView(View):
    """The page sends one question at a time, and gets `shown` back by message, so that it isn't saved.

    extension/src/widgets/values/state.ts has their fields. A variable is a name on a line.
    """

    _esm = asset("values.js")
    _css = asset("values.css")
    grid = traitlets.List[int]().tag(sync=True)
    source = traitlets.List[dict]().tag(sync=True, to_json=as_text)

    def __init__(self, debugger: Debugger, start: Lead | BlockRun) -> None:
        probes = (tap.probe for tap in debugger.recording.taps)
        self._variables = list(dict.fromkeys((each.spot.location, each.name) for each in probes))
        self._debugger, self._lane = debugger, 0
        self._step: Step | None = None
        self._marked: Location | None = None
        if isinstance(start, BlockRun):
            self._run, start = start, Lead(start.block)
        else:
            block = start.block or debugger.first_suspect(_SEARCH_WORK)[0]
            self._run = BlockRun(debugger, block or debugger.block_at(0))
        self._follow(start)
        super().__init__(grid=list(debugger.grid), source=self._source())
        self.shown = self._scene()
        self.on_msg(lambda _, question, buffers: self.ask(**question))

    def _source(self) -> list[dict]:
        rows, last = [], None
        for place, text in self._debugger.probed.source.items():
            names = [[n, name] for n, (at, name) in enumerate(self._variables) if at == place]
            follows = last == Location(place.file, place.line - 1)
            head = place.source if last and not follows else ""
            rows.append({"line": place.line, "text": text, "head": head, "variables": names})
            last = place
        return rows

    def go_to(self, lead: Lead) -> None:
        self._answer(lambda: self._follow(lead))

    def ask(self, **question: Any) -> None:
        """A page that has just drawn the view asks nothing."""
        if question:
            self._answer(lambda: self._move(**question))
        else:
            self.send(self.shown)

    def _answer(self, move: Callable[[], None]) -> None:
        def work() -> dict:
            move()
            return self._scene()

        def give(scene: Attempt[dict]) -> None:
            self.shown = scene.value or self.shown | {"remarks": [scene.problem]}
            self.send(self.shown)

        answer("Running the block", work, give)

    def _follow(self, lead: Lead) -> None:
        self._choose(lead.block or self._run.block)
        origin, history = self._run.origin, self._run.history
        self._marked = lead.location or (origin.location if origin else None)
        shown = lead.shown or (origin.shown if origin and origin.location == self._marked else None)
        if shown:
            self._step, self._lane = Step(history, shown[0]), shown[1]
        elif self._marked and (steps := self._steps_near(self._marked)).size:
            odd = np.intersect1d(steps, [*history.journal.first_undefined.values()])
            self._select(int((odd if odd.size else steps)[0]))
        else:
            self._select(len(history.journal.taps) - 1)

    def _steps_near(self, place: Location) -> np.ndarray:
        """Of the last line up to this one that has any: a statement may take several."""
        series = self._run.history.series
        lines = [at.line for at, _ in series if at.file == place.file and at.line <= place.line]
        nearest = Location(place.file, max(lines, default=0))
        found = [steps for (at, _), steps in series.items() if at == nearest]
        return np.sort(np.concatenate(found)) if found else np.empty(0, int)

    def _choose(self, block: Block) -> None:
        if self._debugger.place_of(block) != self._debugger.place_of(self._run.block):
            self._run = BlockRun(self._debugger, block)
            self._marked = self._run.origin.location if self._run.origin else None

    def _select(self, index: int) -> None:
        self._step = Step(self._run.history, index) if index >= 0 else None
        self._lane = HeatMap(self._step).first_odd() if self._step else 0

    def _select_beside(self, steps: np.ndarray) -> None:
        """If the new value has as many rows as the old, the row stays chosen."""
        assert self._step
        rows, columns = HeatMap(self._step).kinds.shape
        row, column = divmod(self._lane, columns)
        self._select(self._step.beside(steps)[0].index)
        if (shape := HeatMap(self._step).kinds.shape)[0] == rows > 1:
            self._lane = row * shape[1] + min(column, shape[1] - 1)

    def _move(
        self,
        block: list[int] | None = None,
        variable: int | None = None,
        turn: int | None = None,
        lane: int | None = None,
        origin: bool = False,
    ) -> None:
        """In another block, the same variable stays chosen, in the same turn if it has that."""
        old = self._step and (self._step.location, self._step.name)
        if block is not None:
            pairs = zip([*block, 0, 0, 0], self.grid, strict=False)
            turn = self._turn() if turn is None and self._step else turn
            self._choose(tuple(min(max(i, 0), size - 1) for i, size in pairs))
        series = self._run.history.series
        if origin or (block is not None and old not in series):
            self._follow(Lead())
        elif turn is not None and old:
            self._step = Step(self._run.history, int(series[old][min(turn, len(series[old]) - 1)]))
        if variable is not None and self._variables[variable] in series:
            self._select_beside(series[self._variables[variable]])
        self._lane = self._lane if lane is None else lane

    def _turn(self) -> int:
        """How often the chosen variable had a value before."""
        assert self._step
        steps = self._run.history.series[self._step.location, self._step.name]
        return int(np.searchsorted(steps, self._step.index))

    def _beside_each(self) -> dict[int, tuple[Step, bool]]:
        series = self._run.history.series
        numbered = enumerate(self._variables)
        step = self._step
        return {n: step.beside(series[key]) for n, key in numbered if step and key in series}

    def _scene(self) -> dict:
        run, step, places = self._run, self._step, list(self._debugger.probed.source)
        scene = {
            "block": run.block,
            "remarks": run.remarks,
            "hasOrigin": run.origin is not None,
            "marked": places.index(self._marked) if self._marked in places else -1,
            "variables": {
                n: {"type": each.type, "range": each.range, "stale": stale}
                for n, (each, stale) in self._beside_each().items()
            },
        }
        if step is None:
            return scene | {"value": None}
        heat = HeatMap(step)
        cell = divmod(min(max(self._lane, 0), heat.kinds.size - 1), heat.kinds.shape[1])
        value = {
            "variable": self._variables.index((step.location, step.name)),
            "title": f"{step.name}, line {step.line}",
            "turn": self._turn(),
            "turns": len(run.history.series[step.location, step.name]),
            "when": step.when(),
            "shape": heat.kinds.shape,
            "size": heat.size_px(300, 200),
            "picture": heat.picture(256),
            "ends": [*map(brief, heat.ends)],
            "ramp": RAMP,
            "legend": heat.legend,
            "cell": cell,
        }
        return scene | {"value": value | heat.around(*cell)}

    def saved_form(self) -> str:
        remarks = "".join(f"<div>{markup.prose(each)}</div>" for each in self._run.remarks)
        if (step := self._step) is None:
            return markup.aside(self._run.title) + remarks
        steps = [each for each, stale in self._beside_each().values() if not stale]
        nearest = sorted(steps, key=lambda each: abs(each.index - step.index))[:_MAX_SAVED_ROWS]
        rows = [[str(s.line), s.name, s.type, s.range] for s in steps if s in nearest]
        heat, when = HeatMap(step), step.when(", ")
        width, height = heat.size_px(200, 120)
        return (
            f"{markup.aside(self._run.title + when)}{remarks}"
            f"{markup.listing([['line', 'name', '', 'range'], *rows])}"
            f'<img alt="{escape(step.name)} on line {step.line}" width="{width}" height="{height}" '
            f'style="image-rendering:pixelated;height:{height}px" src="{heat.picture(48)}">'
            f"{markup.aside(f'`{step.name}` on line {step.line}: {step.range}')}"
        )
