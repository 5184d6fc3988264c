"""Graphs of functions on the cpu engine, and on each scheme of the persistent one."""

import _thread
import json
import math
import operator
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from operator import add, getitem, mul

import dask
import graph_shapes as shapes
import numpy as np
import pytest
from support import assert_equal

import gpulab as gl
from gpulab import events
from gpulab.backends.cuda.architectures import architecture
from gpulab.graphs import runs
from gpulab.graphs.functions import costs
from gpulab.graphs.functions.costs import Scheme
from gpulab.graphs.functions.engines import elements, persistent, placement, tables

SCHEMES = {
    "thread": Scheme("levels", 1, True),
    "warp": Scheme("levels", 4, True),
    "block": Scheme("levels", 128, True),
    "global": Scheme("levels", 1024, False),
    "dataflow": costs.DATAFLOW,
}


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in SCHEMES)])
def engine(request, monkeypatch):
    if request.param == "cpu":
        return "cpu"
    monkeypatch.setattr(costs, "schemes", lambda *_: [(1.0, SCHEMES[request.param])])
    return "persistent"


def split(x):
    return x - math.floor(x), math.floor(x * 100)


def step(n, m):
    return (31 * n + m) % 1009


def choose(flag, x, n):
    return x if flag else n / 1009


def random_graph(seed, count=300):
    """Floats, ints, bools and tuples, with inner tasks and lists."""
    rng = random.Random(seed)
    tasks, floats, ints = {"x": 0.5, "n": 7}, ["x"], ["n"]
    for number in range(count):
        key, (x, y, z) = f"k{number}", rng.choices(floats[-40:], k=3)
        n, m = rng.choices(ints[-40:], k=2)
        tasks[key], kind = rng.choice([
            ((shapes.damp, x, rng.random()), floats),
            ((shapes.damp, (max, [x, y, z]), y), floats),
            ((choose, (operator.lt, x, y), z, n), floats),
            ((getitem, (split, x), 0), floats),
            ((getitem, (split, x), 1), ints),
            ((step, n, m), ints),
        ])  # fmt: skip
        kind.append(key)
    return tasks, rng.sample(list(tasks), 60)


@pytest.mark.parametrize("seed", range(2))
def test_random_graphs_give_dasks_answers(engine, seed):
    tasks, keys = random_graph(seed)
    plan = gl.Graph(tasks).compile(keys, inputs=["x", "n"], engine=engine)
    assert plan.engine == engine
    for inputs in ({"x": -3.25, "n": 99}, {"x": 2.0}, {}):
        assert repr(plan.run(inputs)) == repr(list(dask.get(tasks | inputs, keys)))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_thousand_repeats_with_changing_inputs(scheme, monkeypatch):
    monkeypatch.setattr(costs, "schemes", lambda *_: [(1.0, SCHEMES[scheme])])
    tasks, keys = random_graph(2, 2000)
    gpu, cpu = (
        gl.Graph(tasks).compile(keys, inputs=["x", "n"], engine=name)
        for name in ("persistent", "cpu")
    )
    gpu.engines.persistent._epoch = 2**32 - 500  # the numbers of the runs start over on the way
    for repeat in range(1000):
        inputs = {"x": repeat / 7, "n": repeat}
        expected = cpu.run(inputs) if repeat % 250 else list(dask.get(tasks | inputs, keys))
        assert gpu.run(inputs) == expected


@pytest.mark.gpu
def test_more_tasks_in_a_level_than_the_card_has_threads():
    graph = gl.Graph(shapes.layers(300_000, 2)[0])
    plan = graph.compile("total")
    assert plan.engine == "persistent"
    assert "dataflow" in plan.reason
    assert plan.run() == plan.engines.cpu.run(plan.engines.program.defaults).view("f8")[0]


def extremes(x, n):
    return (
        (x / 0.0, 0.0 * x / 0.0, x // 0.0, x % 0.0, math.sqrt(-x), math.log(x - x), x**2000),
        (n // 0, n % 0, n * 2**62, 2 ** (-n), n << 16 * n, -n >> 16 * n),
        (int(1e30 * x), math.floor(-1e30 * x), round(0.0 * x / 0.0)),
    )


def test_where_a_machine_differs_from_python(engine):
    inf, nan = math.inf, math.nan
    assert repr(gl.get({"k": (extremes, 2.0, 6)}, "k", engine=engine)) == repr((
        (inf, nan, inf, nan, nan, -inf, inf), (0, 0, -(2**63), 0, 0, -1), (2**63 - 1, -(2**63), 0)
    ))  # fmt: skip


def roundings(x):
    return (
        int(x),
        math.floor(x),
        math.ceil(x),
        round(x),
        min(x, 0.5),
        max(x, 0.5),
        x % 0.75,
        x // 0.75,
    )


def test_roundings_are_pythons(xp):
    xs = [-2.5, -1.5, -0.5, -0.25, 0.49999999999999994, 0.5, 1.5, 2.5, 2.75, 2.0**50 + 0.5, -7.0]
    plan = gl.Graph({"x": 0.0, "k": (roundings, "x")}).compile("k", inputs=["x"])
    found = zip(*(column.tolist() for column in plan.map({"x": xp.asarray(xs)})), strict=True)
    assert list(found) == list(map(roundings, xs))


def test_inputs_last_for_one_run_and_keep_their_types(engine):
    tasks = {"x": 1.0, "t": (2, True), "unused": 0.5, "y": (add, "x", 1.0)}
    plan = gl.Graph(tasks).compile(["y", "x", "t"], inputs=["x", "t", "unused"], engine=engine)
    assert (
        repr(plan.run({"x": 2, "t": (np.int8(5), False), "unused": 1})) == "[3.0, 2.0, (5, False)]"
    )
    assert repr(plan.run()) == "[2.0, 1.0, (2, True)]"


@pytest.mark.parametrize("count", [30, 4000])
def test_map(xp, count):
    tasks, keys = random_graph(3, max(count, 60))
    plan = gl.Graph(tasks).compile(keys, inputs=["x", "n"])
    assert elements.is_fused(plan.engines.program, plan.engines.wiring) == (count == 30)
    xs, ns = np.linspace(-2, 2, 333, dtype="f4"), np.array([[3], [4]])
    results = plan.map({"x": xp.asarray(xs), "n": xp.asarray(ns)})
    assert all(isinstance(each, xp.ndarray) and each.shape == (2, 333) for each in results)
    for row, column in [(0, 0), (1, 100), (1, 332)]:
        expected = dask.get(tasks | {"x": float(xs[column]), "n": 3 + row}, keys)
        assert repr(tuple(each[row, column].item() for each in results)) == repr(expected)
    assert plan.map({"x": xp.zeros(0)})[0].shape == (0,)
    assert [each[0].item() for each in plan.map({"x": [2], "n": 5})] == plan.run({"x": 2, "n": 5})


def test_iterate(engine):
    tasks = {"a": 0, "b": 1, "by": 0, "next": (add, (add, "a", "b"), "by")}
    plan = gl.Graph(tasks).compile("a", inputs=["a", "b", "by"], engine=engine)
    feed = {"a": "b", "b": "next"}  # an input feeds another, and "next" is no key of the plan
    assert_equal(plan.iterate(8, feed=feed), [0, 1, 1, 2, 3, 5, 8, 13])
    assert_equal(plan.iterate(4, {"by": 10}, feed=feed), [0, 1, 11, 22])
    assert plan.iterate(0, feed=feed).shape == (0,)
    assert plan.run() == 0


def test_iterating_a_circuit(engine):
    tasks, keys, feed = shapes.circuit(1500, 3)
    plan = gl.Graph(tasks).compile(keys, inputs=feed, engine=engine)
    first, second = map(gl.to_numpy, plan.iterate(2000, feed=feed))
    assert first.dtype == bool
    state, expected = np.array([tasks[key] for key in feed]), []
    gates = [[tasks[level, n] for n in range(1500)] for level in (1, 2, 3)]
    wires = [np.array([(f is shapes.xor, b[1]) for f, _, b in layer]).T for layer in gates]
    for _ in range(2000):
        for is_xor, other in wires:
            state = np.where(is_xor, state ^ state[other], ~(state & state[other]))
        expected.append(state[:2])
    assert_equal(np.column_stack([first, second]), np.array(expected))


def test_a_trace(engine, tmp_path):
    tasks, keys = shapes.wavefront(12)
    graph = gl.Graph(tasks)
    plan = graph.compile(keys, engine=engine)
    assert plan.trace is None
    assert plan.run(trace=True) == plan.run()
    trace = plan.trace
    start, end = (dict(zip(trace.keys, t, strict=True)) for t in (trace.start_ns, trace.end_ns))
    assert set(trace.keys) == set(tasks) - {"x"}
    assert min(start.values()) == 0 < max(end.values())
    for key in trace.keys:
        assert all(end[each] <= start[key] <= end[key] for each in graph.dependencies[key] - {"x"})
    assert trace.worker.min() >= 0
    assert trace.value_of(trace.keys.index((3, 4))) == dask.get(tasks, (3, 4))
    path = trace.critical_path
    assert (path[0], path[-1], len(path)) == ((0, 0), (11, 11), 23)
    trace.to_chrome(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = sorted((e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X")
    assert len(slices) == 144
    for (track, ts, length), after in zip(slices, slices[1:], strict=False):  # noqa: RUF007
        assert track != after[0] or ts + length <= after[1] + 1e-6


def spin(x):
    while x > 0:
        x = shapes.churn(x, 3)
    return x


def picky(x):
    if x > 2:
        raise ValueError("too large")
    return x


def fragile(function, engine, **options):
    tasks = {"x": -1.0, "a": (mul, "x", 1.0), "b": (function, "a"), "c": (add, "b", "a")}
    return gl.Graph(tasks).compile("c", inputs=["x"], engine=engine, **options)


def test_the_watchdog_ends_a_stalled_run_and_names_the_task(engine):
    plan = fragile(spin, engine, timeout_s=0.05)
    for attempt in (
        lambda: plan.run({"x": 1.0}),
        lambda: plan.run({"x": 1.0}, trace=True),
        lambda: plan.iterate(5, {"x": 1.0}, feed={"x": "c"}),
        lambda: plan.map({"x": gl.xp.asarray([-1.0, 1.0])}),
    ):
        with pytest.raises(gl.GraphError, match=r"watchdog.*task 'b' \(spin\).*0.05 s"):
            attempt()
        assert plan.run() == -2.0
    assert (plan.trace.failed, plan.trace.done) == (1, 1)


def test_a_task_that_raises_ends_the_run_with_its_error(engine):
    plan = fragile(picky, engine)
    for attempt in (
        lambda: plan.run({"x": 4.0}, trace=True),
        lambda: plan.iterate(100, {"x": 0.5}, feed={"x": "c"}),
        lambda: plan.map({"x": gl.xp.asarray([1.0, 4.0, 0.0])}),
    ):
        with pytest.raises(gl.GraphError, match=r"'b' \(picky\).*\(4.0,\): ValueError: too large"):
            attempt()
        assert plan.run() == -2.0
    assert plan.trace.failed == 1
    assert plan.trace.start_ns[2] == -1


def test_an_interrupt_stops_a_run(engine):
    plan = fragile(spin, engine, timeout_s=20)
    plan.run(trace=True)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        plan.run({"x": 1.0}, trace=True)
    assert (plan.trace.error, plan.trace.done, plan.trace.failed) == ("Interrupted.", 1, None)
    assert plan.run() == -2.0


def test_an_interrupt_stops_iterate(engine):
    tasks, keys = shapes.chain(2000)
    plan = gl.Graph(tasks).compile(keys, inputs=["x"], engine=engine)
    expected = plan.iterate(3, feed={"x": keys[0]})[0]
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        plan.iterate(5_000_000 if engine == "cpu" else 50_000, feed={"x": keys[0]})
    assert_equal(plan.iterate(3, feed={"x": keys[0]})[0], expected)


def test_the_host_gets_progress_during_one_run(engine, monkeypatch):
    monkeypatch.setattr(runs, "_SECONDS_BETWEEN_REPORTS", 0.002)
    tasks, keys = shapes.busy(2, 50, 1_000_000 if engine == "cpu" else 100_000)
    plan, seen = gl.Graph(tasks).compile(keys, engine=engine), []
    unsubscribe = events.subscribe(seen.append)
    try:
        plan.run(live=True)
    finally:
        unsubscribe()
    done = [event.trace.done for event in seen if isinstance(event, runs.RunProgress)]
    assert done == sorted(done)
    assert len(set(done) - {0, 100}) >= 2
    assert isinstance(seen[0], runs.RunStarted)
    assert seen[-1] == runs.RunEnded(plan.trace, None)


def test_threads_share_a_plan(engine):
    plan = fragile(picky, engine)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: plan.run({"x": -n}, trace=n % 10 == 0), range(100))
    assert list(found) == [-2.0 * n for n in range(100)]


def test_auto_says_why(xp):
    narrow = gl.Graph(shapes.chain(1000)[0]).compile()
    wide = gl.Graph(shapes.layers(8192, 8)[0]).compile()
    assert narrow.engine == "cpu"
    assert wide.engine == ("cpu" if xp is np else "persistent")
    assert ("no GPU" if xp is np else "too narrow") in narrow.reason
    assert narrow.reason in str(narrow)


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        (shapes.chain(40_000)[0], lambda s: s == Scheme("levels", 1, True)),
        (shapes.layers(256, 200)[0], lambda s: s.shared and s.lanes == 256),
        (shapes.layers(16384, 4)[0], lambda s: s == costs.DATAFLOW),
    ],
)
def test_the_scheme_follows_the_shape(tasks, expected):
    engines = gl.Graph(tasks).compile().engines
    _, schedule = persistent.best_schedule(
        engines.program, engines.wiring, architecture("sm_90"), 132
    )
    assert expected(schedule.scheme)


@pytest.mark.smoke
def test_the_kernels_compile_with_no_gpu_and_do_not_depend_on_the_number_of_tasks():
    engines = fragile(spin, "cpu").engines
    for scheme in (SCHEMES["block"], costs.DATAFLOW):
        schedule = persistent.Schedule(engines.program, engines.wiring, scheme)
        assert schedule.build("sm_80", traced=True).cubin.startswith(b"\x7fELF")
    assert elements.build(engines.program, engines.wiring, "sm_120").cubin.startswith(b"\x7fELF")
    short, long = (
        persistent.Schedule(each.program, each.wiring, SCHEMES["thread"]).build(
            "sm_90", traced=False
        )
        for each in (gl.Graph(shapes.chain(n)[0]).compile().engines for n in (10, 10_000))
    )
    assert short.cubin == long.cubin


@pytest.mark.parametrize("scheme", ["warp", "block"])
def test_no_slot_is_reused_while_it_is_needed(scheme):
    tasks, keys = random_graph(4, 1000) if scheme == "warp" else shapes.irregular(9000, 900)
    engines = gl.Graph(tasks).compile(keys).engines
    program = engines.program
    table = persistent.Schedule(program, engines.wiring, SCHEMES[scheme]).table
    assert len(set(table.positions)) == len(program.dag)
    assert table.home_count - program.first_result < len(program.dag) / 3
    held = {slot: slot for slot in range(program.first_result)}
    for number in range(table.rounds):
        own = np.flatnonzero(table.positions // table.lanes == number)
        for task in own:  # within a round, writes may come before reads
            held |= {table.homes[slot]: slot for slot in range(*program.writes[task : task + 2])}
        assert all(held[table.homes[slot]] == slot for slot in program.reads[own].flat)
    assert all(held[table.homes[slot]] == slot for slot in engines.wiring.outputs)


@pytest.mark.parametrize("lanes", [4, 128])
def test_python_places_a_small_graph_as_numba_does(lanes, monkeypatch):
    engines = gl.Graph(random_graph(0)[0]).compile(engine="cpu").engines
    found = []
    for place in (placement._place.py_func, placement._place):
        monkeypatch.setattr(placement, "place", place)
        table = tables.arrange(engines.program, lanes, engines.wiring.outputs)
        found.append([table.positions.tolist(), table.homes.tolist(), table.homes.dtype])
    assert found[0] == found[1]


def test_neighbouring_lanes_use_different_banks():
    tasks, _, feed = shapes.circuit(1024, 6)
    program = gl.Graph(tasks).compile(list(feed.values()), inputs=feed).engines.program
    table = tables.arrange(program, 1024, np.zeros(0, "i4"))
    slots = np.column_stack([program.writes[:-1], program.reads])[np.argsort(table.positions)]
    # For the results and for each argument: the turns that shared memory needs for half a warp.
    halves = table.homes[slots].T.reshape(3, -1, 16)
    turns = [np.mean([np.bincount(np.unique(h) % 16).max() for h in each]) for each in halves]
    assert turns[0] == 1
    assert sum(turns[1:]) < 4  # by chance it would be 6
