"""Puts things under a cell: static HTML, and widgets with the form in which they are saved."""

from collections.abc import Sequence
from uuid import uuid4

import ipywidgets
import traitlets
from IPython.display import display

from gpulab.notebook import markup
from gpulab.notebook.attempts import attempt
from gpulab.notebook.cell_runs import cell_runs
from gpulab.notebook.records import Record
from gpulab.notebook.views.base import Box, View, asset, close_all, saved_form

_AGAIN = "This is the saved form. Run the cell again for the live view."


class Static:
    """An output that is saved with the notebook. The first `show` adds it, and the rest replace it."""

    def __init__(self) -> None:
        self.display_id, self._shown = uuid4().hex, False

    def show(self, text: str, html: str, record: Record | None = None) -> None:
        # The classes keep a dollar sign from starting a formula.
        bundle = {"text/html": html and f'<div class="mathjax_ignore tex2jax_ignore">{html}</div>'}
        display(
            bundle | ({"text/plain": text} if text else {}),
            raw=True,
            metadata=(record or Record()).metadata(self.display_id),
            display_id=self.display_id,
            update=self._shown,
        )
        self._shown = True


def show_static(text: str, html: str, record: Record | None = None) -> Static:
    static = Static()
    static.show(text, html, record)
    return static


class _Pulse(View):
    """Hides the saved form of this class for as long as the kernel that made it is there."""

    _esm = asset("pulse.js")
    _css = ".gpulab-frame:not(:has(.gpulab-live)) { display: none }"
    saved_class = traitlets.Unicode().tag(sync=True)
    view_id = traitlets.Unicode().tag(sync=True)


class Frame(Box):
    """A view, followed by its saved form. The page shows one of the two.

    The saved form shows unless the page knows that the view is alive. So it is what is left after a
    restart, in a reopened notebook and in an export, with the extension or without.
    """

    def __init__(self, view: ipywidgets.Widget, *below: ipywidgets.Widget) -> None:
        self.view, self._saved = view, Static()
        self._saved_class = f"gpulab-saved-{self._saved.display_id}"
        pulse = _Pulse(saved_class=self._saved_class, view_id=view.model_id)
        super().__init__([pulse, view, *below])
        self.add_class("gpulab-frame")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def save(self, text: str = "") -> None:
        """Brings the saved form up to date with the view."""
        form = attempt("Saving this view", lambda: "".join(map(saved_form, self.children)))
        again = f'<div class="gpulab-again">{markup.aside(_AGAIN)}</div>'
        shown = form.value or (form.problem and markup.aside(form.problem))
        self._saved.show(
            text,
            f'<div class="gpulab-saved {self._saved_class}"><style>{asset("saved.css")}</style>'
            f"{shown and again + shown}</div>",
        )


def show_view(
    view: ipywidgets.Widget, text: str = "", below: Sequence[ipywidgets.Widget] = ()
) -> Frame:
    """`text` stands for the view where there is no HTML. It is closed when its cell runs again."""
    frame = Frame(view, *below)
    cell_runs().when_replaced(lambda: close_all(frame))
    # Where widgets aren't drawn, the empty HTML is shown in place of a repr.
    bundle = frame._repr_mimebundle_() | {"text/plain": repr(view), "text/html": ""}
    display(bundle, raw=True, metadata=Record().metadata(""))
    frame.save(text)
    return frame
