"""Tabs, each of which does its work when it is first opened."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets

from gpulab.notebook import markup
from gpulab.notebook.attempts import Attempt, answer
from gpulab.notebook.outputs import Frame, show_view
from gpulab.notebook.views.base import Box, close_all, note, saved_form

Pages = dict[str, Callable[[], ipywidgets.Widget]]

_WORKING = "Working…"


class Tabs(ipywidgets.Tab):
    layout = None  # it would be saved with every panel

    def __init__(self, pages: Pages) -> None:
        self._unopened = dict(pages)
        boxes = [Box([note(_WORKING)]) for _ in pages]
        super().__init__(boxes, titles=list(pages))
        self.add_class("gpulab-tabs")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(titles={self.titles!r})"

    def open_page(self) -> bool:
        """Makes the chosen page, and says whether it is new."""
        if (index := self.selected_index) is None or self.titles[index] not in self._unopened:
            return False
        title, box = self.titles[index], self.children[index]

        def give(page: Attempt[ipywidgets.Widget]) -> None:
            [old], box.children = box.children, [page.value or note(page.problem)]
            close_all(old)

        box.children[0].value = markup.aside(_WORKING)  # it may tell of an earlier interrupt
        answer(f"The {title} tab", self._unopened[title], give)
        del self._unopened[title]
        return True

    def saved_form(self) -> str:
        pages = zip(self.titles, self.children, strict=True)
        forms = {title: saved_form(box) for title, box in pages if title not in self._unopened}
        return "".join(
            f'<div style="margin:8px 0 2px"><b>{escape(title)}</b></div>{form}'
            for title, form in forms.items()
            if form
        )


def show_tabs(pages: Pages, *below: ipywidgets.Widget) -> Frame:
    tabs = Tabs(pages)
    frame = show_view(tabs, below=below)

    def open_page(_: Any = None) -> None:
        if tabs.open_page():
            frame.save()

    tabs.observe(open_page, "selected_index")
    open_page()
    return frame
