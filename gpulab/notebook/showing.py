"""Displays a result: a static form that is saved with the notebook, and then its widget."""

from collections.abc import Callable
from functools import partial, singledispatch

import ipywidgets

from gpulab.graphs.graph import Graph
from gpulab.graphs.plan import Plan
from gpulab.graphs.runs import RunStarted
from gpulab.graphs.trace import Trace
from gpulab.measure.checking import Report
from gpulab.measure.comparing import Comparison
from gpulab.measure.debugging import BlockRun
from gpulab.measure.profiling import Profile
from gpulab.measure.resources import Resources
from gpulab.measure.size_trials import Sweep
from gpulab.measure.timing import Timing
from gpulab.measure.tuning import Tuning
from gpulab.notebook import markup
from gpulab.notebook.attempts import attempt
from gpulab.notebook.outputs import show_static, show_view
from gpulab.notebook.records import report_record
from gpulab.notebook.views.checks import findings_html
from gpulab.notebook.views.code import CodeView
from gpulab.notebook.views.comparison import comparison_view
from gpulab.notebook.views.graph import follow_run, show_graph, show_plan, show_trace
from gpulab.notebook.views.leads import show_with_values
from gpulab.notebook.views.occupancy import occupancy_view
from gpulab.notebook.views.sweep import sweep_html
from gpulab.notebook.views.tabs import show_tabs
from gpulab.notebook.views.timing import timing_view
from gpulab.notebook.views.tuning import show_tuning
from gpulab.notebook.views.values import ValuesView


def _show_if_possible(what: str, make: Callable[[], ipywidgets.Widget]) -> None:
    view = attempt(what, make)
    if view.value is None:
        show_static(view.problem, markup.aside(view.problem))
    else:
        show_view(view.value)


@singledispatch
def show(result: object) -> None:
    print(result)


@show.register
def _(timing: Timing) -> None:
    show_static(str(timing), markup.figures(markup.timing_figures(timing)))
    _show_if_possible("The charts", lambda: timing_view(timing, []))


@show.register
def _(found: Resources) -> None:
    figures = markup.figures(markup.resource_figures(found))
    summary = show_static(found.text_with(found.causes), figures + markup.bullets(found.causes))
    show_tabs({"Occupancy": lambda: occupancy_view(found), "Code": lambda: CodeView(found)})
    summary.show(str(found), figures + markup.bullets(found.advice))


@show.register
def _(profile: Profile) -> None:
    show_static(str(profile), markup.title(profile.kernel, "") + markup.figures(profile.figures))
    _show_if_possible("The heat", lambda: CodeView(profile))


@show.register
def _(report: Report) -> None:
    html, record = partial(findings_html, report, False), report_record(report)
    show_with_values(report, lambda token: show_static(str(report), html(token), record))


@show.register
def _(run: BlockRun) -> None:
    show_view(ValuesView(run.debugger, run), str(run))


@show.register
def _(sweep: Sweep) -> None:
    report = sweep.failure.report if sweep.failure else None
    record = None if report is None else report_record(report)
    show_with_values(
        report, lambda token: show_static(str(sweep), sweep_html(sweep, token), record)
    )


@show.register
def _(comparison: Comparison) -> None:
    _show_if_possible("The chart", lambda: comparison_view(comparison))
    show_static(str(comparison), markup.table(comparison.rows()) + markup.aside(comparison.clock))


show.register(Tuning, show_tuning)
show.register(Graph, show_graph)
show.register(Plan, show_plan)
show.register(Trace, show_trace)
show.register(RunStarted, follow_run)
