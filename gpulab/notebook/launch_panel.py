"""The panel that opens under a graph when one of its recorded launches is clicked."""

import linecache
from typing import Any

import ipywidgets

from gpulab.frontend.freezing import own_lines
from gpulab.graphs.launches.recording import Merger
from gpulab.measure.resources import inspect
from gpulab.measure.timing import Timing
from gpulab.notebook import markup
from gpulab.notebook.attempts import Attempt, answer, attempt
from gpulab.notebook.launches import Launch
from gpulab.notebook.panel import Panel
from gpulab.notebook.views.base import Box, close_all, note
from gpulab.notebook.views.tabs import Tabs

_ON_COPIES = "The tabs work on copies of its arrays, as they were at the click."


class PanelBox(Box):
    """`view` has the tabs. `save` is called when what it shows has changed."""

    view: Tabs
    save: Any


class LaunchPanel(Panel):
    """A click launches nothing, since the arrays may not yet hold what the launch expects.

    So the source comes first, and the launch is timed when that tab is opened.
    """

    def __init__(self, launch: Launch, merger: Merger | None, save: Any) -> None:
        super().__init__(launch, None, quiet=False)
        self._merger, self._head = merger, ipywidgets.HTML()
        self._save = save
        tabs = Tabs({"Source": self._source} | self.pages())
        tabs.open_page()
        tabs.observe(lambda _: tabs.open_page() and save(), "selected_index")
        self.box = PanelBox([self._head, tabs])
        self.box.view, self.box.save = tabs, save
        self._values.join(self.box)
        self.show_summary()

    def inspect(self) -> None:
        """Adds the compiler's figures. They may take a compile, so the panel is first shown without."""

        def give(found: Attempt) -> None:
            self.resources = found
            self.show_summary()

        answer("Inspecting", lambda: inspect(self.launch.call), give)

    def show_summary(self) -> None:
        merged = self._merger and f"Merged from {', '.join(self._merger.kernels)}."
        timed = self._merger and self._merger.timed and f"It took {self._merger.timed}."
        remarks = filter(None, [merged, timed, self.launch.no_data or _ON_COPIES])
        self._head.value = self._summary()[1] + markup.aside(" ".join(remarks))

    def close(self) -> None:
        super().close()
        close_all(self.box)

    def _timing(self) -> ipywidgets.Widget:
        self.timing: Attempt[Timing] = attempt("Timing", self._time)
        self.show_summary()
        return super()._timing()

    def _source(self) -> ipywidgets.Widget:
        code = self.launch.call.code()
        if self._merger or not code.functions:  # a whole module
            text = "".join(linecache.getlines(code.origin.file))
        else:
            text = "\n\n".join("".join(own_lines(function)) for function in code.functions)
        return ipywidgets.HTML(markup.code(text)) if text else note("Its source can't be found.")
