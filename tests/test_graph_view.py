"""What the kernel sends to the graph view. test_graph_browser.py tests what the page does with it."""

import base64
import io
import re
import time
from itertools import combinations

import graph_shapes as shapes
import numpy as np
import pytest
import support
from PIL import Image

import gpulab as gl
from gpulab import events
from gpulab.graphs.dag import Dag
from gpulab.graphs.trace import Trace, packed
from gpulab.notebook.views import graph_scenes as scenes
from gpulab.notebook.views.graph import GraphView
from gpulab.notebook.views.graph_layout import layout_of


def array(sent):
    return np.frombuffer(sent["bytes"], sent["dtype"])


def sent_bytes(value):
    if isinstance(value, dict):
        return sum(map(sent_bytes, value.values()))
    return len(value if isinstance(value, bytes) else repr(value))


def crossings(dag):
    y, edges = layout_of(dag).y, list(zip(dag.sources, dag.targets, strict=True))
    return sum(
        dag.levels[a] == dag.levels[c] and (y[a] - y[c]) * (y[b] - y[d]) < 0
        for (a, b), (c, d) in combinations(edges, 2)
    )


@pytest.mark.parametrize("shape", [shapes.tree(6), shapes.wavefront(10)])
def test_planar_graphs_are_drawn_with_no_crossing(shape):
    dag = gl.Graph(shape[0]).compile().dag
    assert crossings(dag) == 0
    assert (np.diff(layout_of(dag).x[np.column_stack([dag.sources, dag.targets])]) > 0).all()


def test_a_long_chain_is_folded():
    layout = layout_of(gl.Graph(shapes.chain(1000)[0]).dag)
    assert len(set(zip(layout.x, layout.y, strict=True))) == 1001
    assert np.hypot(np.diff(layout.x), np.diff(layout.y)).max() < 0.06


def made_up(waits, starts, ends, capacity):
    dag = Dag.of(range(len(waits)), ["f"] * len(waits), waits)
    columns = np.array([starts, ends, np.zeros(len(waits), int)])
    return Trace(dag, "persistent", "card", "SM", capacity, *columns)


@pytest.mark.parametrize(
    ("trace", "bound", "path"),
    [
        (made_up([[], [], [0, 1]], [0, 0, 90], [10, 90, 100], 8), "path", [1, 2]),
        (made_up([[], [], [], []], [0, 0, 40, 50], [40, 50, 100, 100], 2), "width", [2]),
        (made_up([[], [0]], [0, 90], [10, 100], 8), "scheduler", [0, 1]),
    ],
)
def test_what_bounds_a_run(trace, bound, path):
    assert trace.bound.startswith(f"The {bound} bounds this run")
    assert trace.critical_path == path


def test_tasks_that_share_an_sm_get_rows_and_add_up_to_its_utilisation():
    trace = made_up([[], [], [0, 1]], [0, 0, 60], [60, 30, 120], 8)
    timeline = scenes.Timeline(scenes.Times(trace, 120), (0, 120))
    assert [row.tolist() for row in timeline.rows] == [[0, 0.5, 0], [0.5] * 3]
    np.testing.assert_allclose(timeline.busy[0], [2] * 60 + [1] * 180, atol=1e-9)
    assert timeline.times.ready.tolist() == [0, 0, 60]


def test_intervals_take_the_lowest_free_lane():
    starts, ends = np.array([[5, 0, 1, 2, 4, 9], [9, 4, 3, 8, 6, 9]])
    assert packed(starts, ends).tolist() == [1, 0, 1, 2, 0, 0]
    assert packed(starts[:0], ends[:0]).tolist() == []


def test_a_live_view_ends_on_the_trace(shell, xp):
    shell.ns |= {"gl": gl, "shapes": shapes}
    shell.ns["engine"] = "cpu" if xp is np else "persistent"
    listeners = list(events._listeners)
    shell.ok("plan = gl.Graph(shapes.wavefront(8)[0]).compile(engine=engine)")
    outcome = shell.ok("plan.run(live=True)")
    [view], trace = outcome.widgets, shell.ns["plan"].trace
    tasks = array(view.shape["task"])
    assert view.status["phase"] == "replay"
    assert (array(view.states["start"]) == trace.start_ns[tasks]).all()
    assert (array(view.states["end"]) == trace.end_ns[tasks]).all()
    assert (array(view.states["ready"]) <= array(view.states["start"])).all()
    assert view.details(63)["value"] == repr(outcome.value[0])
    assert view.details("63") == view.details(64) == {}
    assert trace.bound in outcome.text
    assert events._listeners == listeners

    view.selected = trace.keys.index((2, 3))
    marked = {trace.keys[task] for task in tasks[array(view.marks["flags"]) & scenes.ANCESTOR > 0]}
    assert marked == {(i, j) for i in range(3) for j in range(4)}
    assert np.count_nonzero(array(view.timeline["flags"]) & scenes.ANCESTOR) == 12
    view.selected = -1
    assert not (array(view.marks["flags"]) & scenes.ANCESTOR).any()


def test_recorded_launches_are_shown_and_watched(shell, xp):
    shell.ok("""
import gpulab as gl, support
with gl.Graph.record() as graph:
    for _ in range(3): support.add_call()()""")
    assert "3 tasks, depth 1, width 3" in shell.ok("graph").text
    [view] = shell.ok("graph.compile().run(live=True)").widgets
    assert view.status["done"] == 3
    assert view.timeline["lanes"][0] == ("thread 0" if xp is np else "stream 0")


def test_a_launch_tells_its_arguments_and_which_arrays_it_shares(xp):
    call = support.add_call()
    with gl.Graph.record() as graph:
        call()
        call.replace(a=call.args["b"], T=128)()
    first, second = map(GraphView(graph.compile().dag, "", "graph").details, (0, 1))
    assert "grid (4,)\na = array 1, float32[1000]\nb = array 2," in first["launch"]
    assert "a = array 2," in second["launch"]
    assert second["launch"].endswith("T = 128")


def endless(x):
    while x > 0:
        x = 0.5 * x + 1
    return x


def test_a_run_that_is_stopped_lasts_until_then_and_its_last_task_has_a_bar(xp):
    engine = "cpu" if xp is np else "persistent"
    plan = gl.Graph({"x": 1.0, "y": (endless, "x")}).compile(
        "y", inputs=["x"], engine=engine, timeout_s=0.2
    )
    began = time.perf_counter_ns()
    with pytest.raises(gl.GraphError, match="watchdog"):
        plan.run(trace=True)
    assert 0.1e9 < plan.trace.span_ns < time.perf_counter_ns() - began
    view = GraphView(plan.dag, "", "live")
    view.finish(plan.trace, plan.trace.error)
    assert array(view.timeline["start"]).tolist() == [0]
    assert array(view.timeline["end"]).tolist() == [view.status["now"]] == [plan.trace.span_ns]


def test_each_thing_shows_a_picture_in_which_names_stay_text(shell):
    shell.ok("""
import gpulab as gl
def f(x): return x + 1
f.__name__ = "<script>f"
graph = gl.Graph({"<b>key": (f, 1.0), "": (f, "<b>key")})
plan = graph.compile(); plan.run(trace=True)""")
    for name in ("graph", "plan", "plan.trace"):
        outcome = shell.ok(name)
        assert "depth 2, width 1, parallelism 1.0" in outcome.text
        assert "&lt;script&gt;f" in outcome.html
        assert "<script" not in outcome.html
        data = base64.b64decode(re.search(r'base64,([^"]+)', outcome.html)[1])
        assert Image.open(io.BytesIO(data)).getbbox()
    assert "cycle" in shell.ok("gl.Graph({'a': 'b', 'b': 'a'})").text
    assert "0 tasks" in shell.ok("gl.Graph({})").text
    assert "0 tasks" in shell.ok("gl.Graph({'a': 1.0}).compile().run(live=True)").text


def test_the_view_stays_small_and_zooming_gives_the_tasks_back():
    plan = gl.Graph(shapes.irregular(60_000, 2000)[0]).compile("total")
    plan.run(trace=True)
    view = GraphView(plan.dag, "", "live")
    view.finish(plan.trace, None)
    assert view.shape["grouped"]
    assert array(view.shape["count"]).sum() == len(plan.dag)
    assert array(view.timeline["done"])[-1] == len(plan.dag)
    for side in (1.0, 0.3, 0.15, 0.1):
        view.window, view.period = [0.5 - side / 2, 0.5 + side / 2] * 2, [0.0, side**4]
        state = {name: getattr(view, name) for name in ("shape", "marks", "states", "timeline")}
        assert sent_bytes(state) * 4 / 3 + len(view.saved_form()) < 900_000
    assert not view.shape["grouped"]
    assert not view.timeline["grouped"]
    assert view.shape["keys"][0] == repr(plan.dag.keys[array(view.shape["task"])[0]])
