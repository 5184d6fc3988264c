"""What the views are built from."""

import json
from functools import cache
from importlib.resources import files
from typing import Any
from uuid import uuid4

import anywidget
import ipywidgets
import traitlets

from gpulab.notebook import markup
from gpulab.notebook.bokeh_source import bokeh_source
from gpulab.notebook.views.chart_axes import with_axes
from gpulab.notebook.views.chart_picture import chart_picture


@cache
def asset(name: str) -> str:
    """A bundle that `make extension` built. Each widget's state holds a copy, so it is minified."""
    return (files("gpulab.notebook") / "static" / name).read_text("utf-8")


def as_text(value: Any, widget: Any) -> str:
    """For a trait that only Python sets. A notebook would save each of its numbers on a line of its own."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, separators=(",", ":"))


class Box(ipywidgets.VBox):
    """Like the others here it has no layout: each is a widget more to send, and 1.5 KB to save."""

    layout = None


class PlainHTML(ipywidgets.HTML):
    layout = style = None


def note(text: str) -> ipywidgets.HTML:
    return PlainHTML(markup.aside(text))


class View(anywidget.AnyWidget):
    """A widget that is drawn by a module of extension/src/widgets."""

    layout = None
    _own_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        own_id = uuid4().hex
        super().__init__(model_id=own_id, _own_id=own_id, **traits)

    def saved_form(self) -> str:
        """HTML that needs no kernel and no script."""
        return ""


class Charts(View):
    """A row of Bokeh plots. extension/src/widgets/charts/chart.ts describes a chart's form.

    A page with no other way to Bokeh asks for it once, by message, so that it isn't saved.
    """

    _esm = asset("charts.js")
    charts = traitlets.List[dict]().tag(sync=True, to_json=as_text)

    def __init__(self, charts: list[dict]) -> None:
        super().__init__(charts=charts)
        self.on_msg(lambda *_: self.send("bokeh", [bokeh_source()]))

    @traitlets.validate("charts")
    def _with_axes(self, proposal: Any) -> list[dict]:
        return list(map(with_axes, proposal["value"]))

    def saved_form(self) -> str:
        width = 560 if len(self.charts) == 1 else 290
        return f"<div>{''.join(chart_picture(chart, width) for chart in self.charts)}</div>"

    def __repr__(self) -> str:
        return f"<Charts: {', '.join(chart['title'] for chart in self.charts)}>"


def saved_form(widget: ipywidgets.Widget) -> str:
    """What a widget shows now, as static HTML."""
    if hasattr(widget, "saved_form"):
        return widget.saved_form()
    if isinstance(widget, ipywidgets.HTML):
        return widget.value
    return "".join(map(saved_form, getattr(widget, "children", ())))


def close_all(widget: ipywidgets.Widget) -> None:
    parts = [
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ]
    widget.close()
    for part in filter(None, parts):
        close_all(part)
