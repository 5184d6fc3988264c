"""A graph in layers and, beside it, the timeline of a run: live, and then as a replay."""

from typing import Any

import numpy as np
import traitlets

from gpulab import events
from gpulab.errors import Error
from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.graph import Graph
from gpulab.graphs.launches.recording import LaunchDag
from gpulab.graphs.plan import Plan
from gpulab.graphs.runs import RunEnded, RunProgress, RunStarted
from gpulab.graphs.trace import NEVER, Trace
from gpulab.notebook import markup
from gpulab.notebook.outputs import Frame, show_static, show_view
from gpulab.notebook.views import graph_scenes as scenes
from gpulab.notebook.views.base import View, asset
from gpulab.notebook.views.graph_launches import LaunchDetails, fusion_notes
from gpulab.notebook.views.graph_picture import picture
from gpulab.notebook.views.graph_scenes import DagScene, Timeline, Times
from gpulab.results import clock_of

_WHOLE = (0.0, 1.0, 0.0, 1.0)


class GraphView(View):
    """The page sets `window`, `period` and `selected`, and gets scenes of a bounded size back."""

    _esm = asset("graph.js")
    _css = asset("graph.css")

    about = traitlets.Dict().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)
    shape = traitlets.Dict().tag(sync=True)
    marks = traitlets.Dict().tag(sync=True)
    states = traitlets.Dict().tag(sync=True)
    timeline = traitlets.Dict().tag(sync=True)
    window = traitlets.List(traitlets.Float(), list(_WHOLE), minlen=4, maxlen=4).tag(sync=True)
    period = traitlets.List(traitlets.Float(), [0.0, 1.0], minlen=2, maxlen=2).tag(sync=True)
    selected = traitlets.Int(NEVER).tag(sync=True)

    def __init__(self, dag: Dag, heading: str, phase: str) -> None:
        """`phase` is "graph" with no run, "live" during one, and "replay" after it."""
        self.dag, self._scene = dag, DagScene(dag, _WHOLE)
        self._overview = self._scene
        self._times: Times | None = None
        self._flags, self._path_before = np.zeros(len(dag), "u1"), np.full(len(dag), NEVER)
        about = {
            "heading": heading,
            "tasks": len(dag),
            "names": [name[:40] for name in dag.names],
            "colours": scenes.COLOURS,
            "pitch": self._scene.layout.pitch,
            "opens": isinstance(dag, LaunchDag),
            "notes": fusion_notes(dag) if isinstance(dag, LaunchDag) else [],
        }
        marks = self._scene.marks(self._flags, self._path_before)
        super().__init__(
            about=about, status={"phase": phase}, shape=self._scene.shape(), marks=marks
        )
        self.on_msg(lambda _, task, __: self.send(self.details(task)))

    def __repr__(self) -> str:
        return f"<GraphView: {self.dag}>"

    @property
    def text(self) -> str:
        unfinished = "It had not ended when this was saved." * (self.status["phase"] == "live")
        parts = [self.about["heading"], unfinished, *map(self.status.get, ("bound", "error"))]
        return " ".join(filter(None, parts))

    def saved_form(self) -> str:
        if self.status["phase"] == "live":  # a picture would hold up the run
            return markup.aside(self.text)
        timeline = Timeline(self._times, (0, self._times.now)) if self._times else None
        notes = "".join(map(markup.aside, self.about["notes"]))
        return markup.aside(self.text) + picture(self._overview, timeline) + notes

    def progress(self, trace: Trace, elapsed_ns: int) -> None:
        self._times = Times(trace, max(trace.span_ns, elapsed_ns, 1))
        with self.hold_sync():
            self._report(trace, "live")
            self._draw_run()

    def finish(self, trace: Trace | None, error: str | None) -> None:
        with self.hold_sync():
            if trace is None:
                self.status = self.status | {"phase": "replay" if self._times else "graph"}
            else:
                self._times = Times(trace, max(trace.span_ns, 1))
                self._report(trace, "replay")
                self.status = self.status | {"bound": trace.bound}
                path = np.array(trace.critical_tasks, int)
                self._flags[path] |= scenes.CRITICAL
                self._path_before[path[1:]] = path[:-1]
                if trace.failed is not None:
                    self._flags[trace.failed] |= scenes.FAILED
            self.status = self.status | {"error": error}
            self._draw()

    def details(self, task: int) -> dict[str, Any]:
        """What the page shows of a task under the pointer."""
        if not (isinstance(task, int) and 0 <= task < len(self.dag)):
            return {}
        found: dict[str, Any] = {"task": task, "key": brief(self.dag.keys[task])}
        if self.dag.arguments:
            found["launch"] = self.dag.arguments[task]
        if isinstance(self.dag, LaunchDag) and (merger := self.dag.mergers.get(task)):
            lines = [f"merged from {' + '.join(merger.kernels)}", merger.timed, found["launch"]]
            found["launch"] = "\n".join(filter(None, lines))
        if self._times and (trace := self._times.trace).start_ns[task] != NEVER:
            found["start"] = int(trace.start_ns[task])
            found["worker"] = f"{trace.worker_kind} {trace.worker[task]}"
            if trace.end_ns[task] != NEVER:
                found["end"] = int(trace.end_ns[task])
                found["value"] = trace.value_of and repr(trace.value_of(task))
        return found

    def _report(self, trace: Trace, phase: str) -> None:
        assert self._times is not None
        clock = clock_of(trace.device).title
        self.status = {"phase": phase, "now": self._times.now, "done": trace.done, "clock": clock}

    def _draw(self) -> None:
        self.marks = self._scene.marks(self._flags, self._path_before)
        self._draw_run()

    @traitlets.observe("period")
    def _draw_run(self, _: Any = None) -> None:
        if times := self._times:
            first, last = (share * times.now for share in self.period)
            self.states = self._scene.states(times)
            self.timeline = Timeline(times, (first, max(last, first + 1e-3))).scene(self._flags)

    @traitlets.observe("window")
    def _zoom(self, _: Any) -> None:
        self._scene = DagScene(self.dag, tuple(self.window))
        with self.hold_sync():
            self.shape = self._scene.shape()
            self._draw()

    @traitlets.observe("selected")
    def _select(self, _: Any) -> None:
        self._flags &= scenes.CRITICAL | scenes.FAILED
        selection = None
        if 0 <= self.selected < len(self.dag):
            marked = scenes.ancestors(self.dag, self.selected)
            self._flags[marked] |= scenes.ANCESTOR
            self._flags[self.selected] |= scenes.SELECTED
            count = int(marked.sum()) - 1
            selection = f"Selected {self.dag.describe(self.selected)} and its {count:,} ancestor"
            selection += "s." if count != 1 else "."
        with self.hold_sync():
            self.status = self.status | {"selection": selection}
            self._draw()


def _show(view: GraphView) -> Frame:
    if not isinstance(view.dag, LaunchDag):
        return show_view(view, view.text)
    frame = show_view(view, view.text, [details := LaunchDetails(view.dag)])
    details.save = lambda: frame.save(view.text)
    view.observe(lambda change: details.select(change["new"]), "selected")
    return frame


def show_graph(graph: Graph) -> None:
    try:
        dag = graph.dag
    except Error as error:
        show_static(text := f"{graph}. {error}", markup.aside(text))
    else:
        _show(GraphView(dag, f"Graph of {dag}.", "graph"))


def show_plan(plan: Plan) -> None:
    _show(GraphView(plan.dag, plan.summary, "graph"))


def _run_view(dag: Dag, engine: str) -> GraphView:
    return GraphView(dag, f"Run of {dag}, on the {engine} engine.", "live")


def show_trace(trace: Trace) -> None:
    view = _run_view(trace.dag, trace.engine)
    view.finish(trace, trace.error)
    _show(view)


def follow_run(started: RunStarted) -> None:
    view = _run_view(started.dag, started.engine)
    frame = _show(view)

    def listen(event: events.Event) -> None:
        if event.job != started.job:
            return
        if isinstance(event, RunProgress):
            view.progress(event.trace, event.elapsed_ns)
        elif isinstance(event, RunEnded):
            unsubscribe()
            view.finish(event.trace, event.error)
            frame.save(view.text)

    unsubscribe = events.subscribe(listen)
