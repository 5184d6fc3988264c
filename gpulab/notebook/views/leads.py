"""Makes a report's findings open Values when they are clicked, wherever their HTML stands."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol
from uuid import uuid4

import traitlets

from gpulab.measure.checking import Report
from gpulab.measure.debugger import Debugger
from gpulab.notebook.attempts import Attempt, answer
from gpulab.notebook.outputs import show_view
from gpulab.notebook.views.base import Box, View, asset, note
from gpulab.notebook.views.values import Lead, ValuesView
from gpulab.runtime.tile_call import TileCall


def leads_of(report: Report) -> list[Lead]:
    """One for each finding, and then for each note that has an origin."""
    traced = {text: Lead(o.block, o.location, o.shown) for text, o in report.origins.items()}
    found = [
        traced.get(each.message, Lead(each.blocks[0] if each.blocks else (), each.location))
        for each in report.findings
    ]
    return found + [traced[text] for text in report.traced_notes]


class Opener(View):
    """Listens for clicks on the HTML that has its `token`. `clicked` is a lead's number and a time."""

    _esm = asset("opener.js")
    token = traitlets.Unicode().tag(sync=True)
    clicked = traitlets.List[Any]().tag(sync=True)

    def __init__(self, leads: Sequence[Lead], follow: Callable[[Lead], None]) -> None:
        super().__init__(token=uuid4().hex)
        self.observe(lambda _: follow(leads[self.clicked[0]]), "clicked")


class TabsHolder(Protocol):
    """A box whose `view` has a panel's tabs."""

    view: Any
    children: Any

    def save(self) -> None: ...


class ValuesTab:
    """A panel's Values tab. A click on a finding opens it, if the finding's HTML has its `token`."""

    def __init__(self) -> None:
        self.token = ""
        self._frame: TabsHolder | None = None
        self._openers: tuple[Opener, ...] = ()
        self._debugger: Debugger | None = None
        self._view: ValuesView | None = None
        self._lead = Lead()

    def listen(self, report: Report | None) -> None:
        if report is not None and (leads := leads_of(report)):
            self._openers, self._lead = (Opener(leads, self._follow),), leads[0]
            self.token, self._debugger = self._openers[0].token, report.debugger
            if self._frame:
                self.join(self._frame)

    def join(self, frame: TabsHolder) -> None:
        self._frame = frame
        frame.children += self._openers

    def page(self, call: TileCall) -> ValuesView:
        self._view = ValuesView(self._debugger or Debugger(call), self._lead)
        return self._view

    def _follow(self, lead: Lead) -> None:
        assert self._frame
        tabs, self._lead = self._frame.view, lead
        if self._view:
            self._view.go_to(lead)
            self._frame.save()
        tabs.selected_index = tabs.titles.index("Values")


def show_with_values(report: Report | None, show: Callable[[str], object]) -> None:
    """`show` takes the token for the report's HTML. The first click puts Values under it."""
    if report is None or (debugger := report.debugger) is None:
        show("")
        return

    def give(made: Attempt[ValuesView]) -> None:
        box.children = [opener, made.value or note(made.problem)]

    def follow(lead: Lead) -> None:
        if isinstance(view := box.children[-1], ValuesView):
            view.go_to(lead)
        else:
            answer("Running the block", lambda: ValuesView(debugger, lead), give)
        frame.save()

    box = Box([opener := Opener(leads_of(report), follow)])
    show(opener.token)
    frame = show_view(box)
