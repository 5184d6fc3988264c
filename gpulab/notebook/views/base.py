"""What the views are built from."""

import re
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display

from gpulab.errors import Error
from gpulab.notebook import markup
from gpulab.notebook.bokeh_source import bokeh_source


def asset(*names: str) -> str:
    """Files of notebook/static, joined: a widget's module can't import its neighbours.

    Each widget's state holds a copy, so indents and lines of comment are left out.
    """
    texts = ((files("gpulab.notebook") / "static" / name).read_text("utf-8") for name in names)
    return re.sub(r"(?m)^ *(//.*\n|\n)?", "", "\n".join(texts))


def show_static(text: str, html: str, **options: Any) -> Any:
    html = f'<div class="mathjax_ignore tex2jax_ignore">{html}</div>'  # a dollar sign is just that
    return display({"text/plain": text, "text/html": html}, raw=True, **options)


def note(text: str) -> ipywidgets.HTML:
    return ipywidgets.HTML(markup.aside(text))


class Charts(anywidget.AnyWidget):
    """A row of Bokeh plots. charts.js describes a chart's form.

    A page with no other way to Bokeh asks for it once, by message, so that it isn't saved.
    """

    _esm = asset("dom.js", "charts.js")
    charts = traitlets.List[dict]().tag(sync=True)

    def __init__(self, charts: list[dict]) -> None:
        super().__init__(charts=charts)
        self.on_msg(lambda *_: self.send("bokeh", [bokeh_source()]))

    def __repr__(self) -> str:
        return f"<Charts: {', '.join(chart['title'] for chart in self.charts)}>"


class Tabs(ipywidgets.Tab):
    def _repr_keys(self) -> list[str]:
        return ["titles"]


def tabs(pages: dict[str, Callable[[], ipywidgets.Widget]]) -> Tabs:
    """Each page is made when it is first opened."""
    boxes = [ipywidgets.VBox([note("Working…")]) for _ in pages]
    widget, unopened = (
        Tabs(boxes, titles=list(pages), layout={"margin": "4px 0"}),
        dict(enumerate(pages.values())),
    )
    widget.add_class("gpulab-tabs")

    def open_page(_: Any = None) -> None:
        if make := unopened.pop(widget.selected_index, None):
            box = boxes[widget.selected_index]
            [waiting] = box.children
            try:
                box.children = [make()]
            except Error as error:
                box.children = [note(str(error))]
            close_all(waiting)

    widget.observe(open_page, "selected_index")
    open_page()
    return widget


def close_all(widget: ipywidgets.Widget) -> None:
    parts = [
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ]
    widget.close()
    for part in filter(None, parts):
        close_all(part)
