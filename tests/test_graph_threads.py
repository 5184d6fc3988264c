"""The cpu engine on several threads. They are asked for here, however many cores there are."""

import _thread
import threading
from operator import add

import cuda.tile as ct
import dask
import graph_shapes as shapes
import numpy as np
import pytest
from test_graph_engines import picky, spin
from test_graph_guards import descend, look

import gpulab as gl
from gpulab import cores
from gpulab.graphs.functions.engines import cpu
from gpulab.graphs.launches import on_cpu


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(cores, "count", lambda: 4)


@pytest.fixture
def always_shared(monkeypatch):
    for name in ("_SHARED_BATCH_NS", "_SHARED_RUN_NS", "_SHARED_SWEEP_NS"):
        monkeypatch.setattr(cpu, name, 0)


def assert_in_order(trace):
    dag = trace.dag
    assert (trace.end_ns[dag.sources] <= trace.start_ns[dag.targets]).all()
    for worker in set(trace.worker.tolist()):
        own = np.flatnonzero(trace.worker == worker)
        own = own[np.argsort(trace.start_ns[own], kind="stable")]
        assert (trace.end_ns[own[:-1]] <= trace.start_ns[own[1:]]).all()


def test_long_tasks_take_several_lanes_and_short_ones_one():
    tasks = {"turns": 3} | {("t", n): (shapes.churn, n + 0.25, "turns") for n in range(24)}
    tasks["total"] = (sum, list(tasks)[1:])
    plan = gl.Graph(tasks).compile("total", inputs=["turns"], engine="cpu")
    long = {"turns": 2_000_000}
    total = plan.run(long, trace=True)
    assert plan.trace.capacity == 4
    assert len(set(plan.trace.worker.tolist())) > 1
    assert_in_order(plan.trace)
    capacities = []
    for _ in range(4):  # each follows from the one before, which the system may have held up
        assert plan.run(trace=True) == pytest.approx(dask.get(tasks, "total"))
        capacities.append(plan.trace.capacity)
    assert (capacities[0], min(capacities)) == (4, 1)
    assert plan.run(long) == total  # on one thread, which finds that they are long again
    assert plan.run(long, trace=True) == total
    assert plan.trace.capacity == 4


def tangle(count):
    """An irregular graph in which every third task has a loop."""
    tasks, _ = shapes.irregular(count, 40)
    for n in range(0, count, 3):
        tasks["r", n] = (shapes.churn, tasks["r", n], n % 7 * 30 + 1)
    return tasks | {"z": 0.0, "next": (shapes.blend, ("r", count // 2), "z")}


@pytest.mark.usefixtures("always_shared")
def test_threads_give_one_threads_answers(monkeypatch):
    tasks, keys = tangle(600), ["total", "next"]
    shared, alone = (gl.Graph(tasks).compile(keys, inputs=["x", "z"], engine="cpu") for _ in "ab")
    options = {"feed": {"x": "next"}, "streams": {"z": np.linspace(0, 1, 300)}}
    xs = {"x": np.linspace(0, 1, 101)}

    def answers(plan):
        found = *plan.iterate(300, **options), *plan.iterate(3, xs, **options), *plan.map(xs)
        return [each.tolist() for each in found], plan.run(trace=True)

    found = answers(shared)
    assert shared.trace.capacity == 4
    assert_in_order(shared.trace)
    monkeypatch.setattr(cores, "count", lambda: 1)
    assert answers(alone) == found
    assert alone.trace.capacity == 1


@pytest.mark.usefixtures("always_shared")
@pytest.mark.parametrize(
    ("task", "good", "bad", "words"),
    [
        ((picky, "in"), 1.0, 3.0, r"\(picky\).*too large"),
        ((spin, "in"), -1.0, 1.0, r"watchdog.*\(spin\)"),
        ((look, 0, "in"), 1, 10**11, r"\(look\).*IndexError"),
        ((descend, "in", -1), 5, -5, r"\(descend\): its recursion has filled"),
    ],
)
def test_a_task_that_fails_on_any_thread_is_the_one_named(task, good, bad, words):
    tasks = {"in": good, "x": 0.5} | {("t", n): (shapes.churn, "x", 300_000) for n in range(6)}
    late = (add, "in", (int, (add, ("t", 0), -1.0)))  # it waits for a long task, and equals "in"
    tasks["bad"] = tuple(late if each == "in" else each for each in task)
    plan = gl.Graph(tasks).compile(list(tasks)[2:], inputs=["in"], engine="cpu", timeout_s=0.2)
    expected = plan.run()
    for attempt in (
        lambda: plan.run({"in": bad}),
        lambda: plan.run({"in": bad}, trace=True),
        lambda: plan.iterate(4, streams={"in": [good, good, bad, good]}),
        lambda: plan.map({"in": [good] * 7 + [bad]}),
    ):
        with pytest.raises(gl.GraphError, match=words):
            attempt()
        assert plan.run() == expected
    assert plan.trace.keys[plan.trace.failed] == "bad"


@pytest.mark.usefixtures("always_shared")
def test_a_failure_or_an_interrupt_stops_the_other_threads():
    tasks = {"x": -1.0, "y": 0.0} | {("t", n): (spin, "x") for n in range(3)}
    tasks["bad"] = (picky, (shapes.churn, "y", 2))
    plan = gl.Graph(tasks).compile(inputs=["x", "y"], engine="cpu", timeout_s=60)
    expected = plan.run(trace=True)
    with pytest.raises(gl.GraphError, match="too large"):
        plan.run({"x": 1.0, "y": 9.0}, trace=True)
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        plan.run({"x": 1.0}, trace=True)
    assert (plan.trace.error, plan.trace.failed) == ("Interrupted.", None)
    assert plan.run() == expected


@gl.kernel
def mix(a, b, out):
    index = (ct.bid(0),)
    ct.store(out, index, ct.load(a, index, (256,)) * 0.5 + ct.load(b, index, (256,)) + 1)


def recorded_tangle():
    rows, rng = np.zeros((8, 2**15), "f4"), np.random.default_rng(0)
    with gl.Graph.record() as graph:
        for a, b, out in (rng.choice(8, 3, replace=False) for _ in range(30)):
            mix[128](rows[a], rows[b], rows[out])
    return rows, graph


def test_long_launches_are_tried_side_by_side(monkeypatch):
    monkeypatch.setattr(on_cpu, "_SHORTEST_NS", 0)
    rows, graph = recorded_tangle()
    plan, answers, threads = graph.compile(), [], []
    for _ in range(3):
        rows[:] = 0
        plan.run(trace=True)
        assert_in_order(plan.trace)
        answers.append(rows.copy())
        threads.append(plan.trace.capacity)
    assert threads == [1, min(4, plan.dag.width), 1]
    assert threads[1] > 1
    assert np.array_equal(answers[1], answers[0])


def test_short_launches_keep_one_thread(monkeypatch):
    monkeypatch.setattr(on_cpu, "_SHORTEST_NS", 1e12)
    plan = recorded_tangle()[1].compile()
    plan.run()
    plan.run(trace=True)
    assert plan.trace.capacity == 1


def test_a_launch_that_fails_beside_others_ends_the_run(monkeypatch):
    @gl.kernel
    def checked(x):
        ct.assert_(ct.load(x, (0,), (16,)) < 5)

    monkeypatch.setattr(on_cpu, "_SHORTEST_NS", 0)
    rows = np.zeros((4, 16), "f4")
    with gl.Graph.record() as graph:
        for n in range(4):
            mix[1](rows[n], rows[n], np.zeros(16, "f4"))
        checked[1](rows[2])
    plan = graph.compile()
    plan.run()
    rows[2] = 9
    with pytest.raises(gl.GraphError, match=r"ended at task 4 \(checked\)"):
        plan.run()
    rows[2] = 0
    plan.run(trace=True)
    assert (plan.trace.capacity, plan.trace.done) == (4, 5)
