"""What the graph view adds for recorded launches: notes on their fusion, and a panel for each."""

from collections.abc import Callable, Sequence
from functools import partial

import ipywidgets

from gpulab.graphs.dag import brief
from gpulab.graphs.launches.recording import LaunchDag
from gpulab.measure.copies import without_data
from gpulab.notebook.attempts import Attempt, answer, attempt
from gpulab.notebook.launch_panel import LaunchPanel
from gpulab.notebook.launches import Launch
from gpulab.notebook.views.base import Box, close_all, note

_MAX_NOTES = 8
_MAX_LAYOUTS = 256
_GONE = "Its plan and its arrays are gone. Keep the plan in a variable to time or check it."


def fusion_notes(dag: LaunchDag) -> list[str]:
    """A sentence for each merged launch, and for each edge that stays. Many are cut short."""

    def called(task: int) -> str:
        keys = brief(dag.keys[task]).strip("()")
        return f"{dag.name(task)} (launch{'es' * (task in dag.mergers)} {keys})"

    merged = [
        f"{called(task)} was merged from {' + '.join(merger.kernels)}."
        + f" It took {merger.timed}." * bool(merger.timed)
        for task, merger in dag.mergers.items()
    ]
    apart = list(dag.refusal_sentences(called))

    def some(notes: list[str], where: str) -> list[str]:
        more = len(notes) - _MAX_NOTES
        return notes[:_MAX_NOTES] + [f"And {more:,} more: hover over {where}."] * (more > 0)

    return some(merged, "a launch") + some(apart, "an edge")


class LaunchDetails(Box):
    """Stands under the graph, and holds the selected launch's panel.

    It keeps no plan's arrays alive. For when they are gone, it has the first launches' layouts.
    """

    def __init__(self, dag: LaunchDag) -> None:
        super().__init__([])
        self.dag = dag
        self.save: Callable[[], None] = lambda: None
        self._panel: LaunchPanel | None = None
        calls = {task: dag.calls.get(task) for task in range(min(len(dag), _MAX_LAYOUTS))}
        self._layouts = {
            task: attempt("", partial(without_data, call)).value
            for task, call in calls.items()
            if call
        }

    def select(self, task: int) -> None:
        """Any number but a task's closes the panel."""
        self._clear()
        if 0 <= task < len(self.dag):
            answer("Opening the launch", partial(self._open, task), self._give)
        if self._panel:
            self._panel.inspect()
        self.save()

    def close(self) -> None:
        self._clear()
        super().close()

    def _clear(self) -> None:
        if panel := getattr(self, "_panel", None):
            panel.close()
        self._panel = None
        self._replace()

    def _replace(self, *children: ipywidgets.Widget) -> None:
        old: Sequence[ipywidgets.Widget] = getattr(self, "children", ())
        self.children = children
        for each in old:
            close_all(each)

    def _open(self, task: int) -> LaunchPanel | None:
        if call := self.dag.calls.get(task):
            launch = Launch(call)
        elif layout := self._layouts.get(task):
            launch = Launch(layout, no_data=_GONE)
        else:
            return None
        return LaunchPanel(launch, self.dag.mergers.get(task), lambda: self.save())

    def _give(self, opened: Attempt[LaunchPanel | None]) -> None:
        self._panel = opened.value
        self._replace(self._panel.box if self._panel else note(opened.problem or _GONE))
