"""The button under a panel that searches as `--auto` does."""

from collections.abc import Callable, Sequence

import ipywidgets

from gpulab.measure.tuning import Tuning
from gpulab.notebook.attempts import Attempt, answer
from gpulab.notebook.cell_runs import cell_runs
from gpulab.notebook.views.base import Box, close_all, note
from gpulab.notebook.views.tuning import shown_in, winner_html


class _PlainButton(ipywidgets.Button):
    layout = style = None  # each would be saved with every panel


class TuneButton(Box):
    """A click has no cell to display in, so the search and its winner are shown in this box."""

    children: Sequence[ipywidgets.Widget]

    def __init__(self, search: Callable[[], Tuning]) -> None:
        self.search, self.run = search, cell_runs().current
        self.button = _PlainButton(
            description="Tune automatically",
            tooltip='Searches the tile sizes and the hints, as gl.tune(call, "auto") does',
        )
        self.button.on_click(lambda _: self.tune())
        self.when_done: Callable[[], None] = lambda: None
        super().__init__([self.button])

    def tune(self) -> None:
        for old in self.children[1:]:
            close_all(old)
        self.children, self.button.disabled = [self.button], True

        def give(outcome: Attempt[Tuning]) -> None:
            result = note(outcome.problem)
            if outcome.value:
                edit = self.children[-1].edit
                result.value = winner_html(outcome.value, edit and edit.launch)
            self.children, self.button.disabled = [*self.children, result], False
            self.when_done()

        with shown_in(self, self.run):
            answer("Tuning", self.search, give)
