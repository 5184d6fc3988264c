"""Plans on a GPU follow the rule for streams, and their code and memory outlive their work."""

import gc
import itertools
import operator
import threading
import time
import weakref
from collections import Counter

import cuda.tile as ct
import graph_shapes as shapes
import numpy as np
import pytest
from gpu_work import LIBRARIES, CuPy, PyTorch, fill_late, in_new_thread
from support import assert_equal, define

import gpulab as gl
from gpulab.backends.cuda import contexts, driver, lifetimes, sharing

pytestmark = pytest.mark.gpu


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]()


def double(x, out):
    ct.store(out, (0,), 2 * ct.load(x, (0,), (16,)))


def double_first(xs, out):
    ct.store(out, (0,), 2 * ct.load(xs[0], (0,), (16,)))


def recorded(x, out, kernel=None):
    with gl.Graph.record() as graph:
        (kernel or gl.kernel(double))[1](x, out)
    return graph.compile()


def mapped(length=2):
    """A long one isn't written out as code."""
    tasks = {"x": 0.0, "by": 1.0, ("c", 0): (operator.mul, "x", 2.0)}
    tasks |= {("c", n): (operator.mul, ("c", n - 1), "by") for n in range(1, length)}
    tasks["large"] = (operator.gt, "x", 4.0)
    return gl.Graph(tasks).compile([("c", length - 1), "large"], inputs=["x", "by"])


def by_replay(x, out, **options):
    plan = recorded(x, out)
    return lambda: plan.run(**options) or out


def by_map(x, _, length=2, **more):
    plan = mapped(length)
    return lambda: plan.map({"x": x, **more})[0]


def by_map_of_many_inputs(x, _):
    tasks = {("in", n): 0.0 for n in range(250)}
    plan = gl.Graph(tasks | {"total": (sum, list(tasks))}).compile("total", inputs=tasks)
    return lambda: plan.map({("in", 3): x, ("in", 249): x, ("in", 7): 5, ("in", 8): -5})


def by_map_of_arrays(x, _):
    tasks = {"x": 0.0, "y": (second_times, ["x"] * 40, np.array([5.0, 2.0]))}
    plan = gl.Graph(tasks).compile("y", inputs=["x"])
    return lambda: plan.map({"x": x})


def second_times(xs, table):
    return xs[1] * table[1]


def by_iterate(x, way):
    plan = mapped()
    if way == "stream":
        return lambda: plan.iterate(16, streams={"x": x})[0]
    streams = {"by": [5.0, 1.0]}
    return lambda: plan.iterate(2, {"x": x}, streams=streams, keep="last")[0]


WAYS = {
    "map of many inputs": by_map_of_many_inputs,
    "replay": by_replay,
    "trace": lambda x, out: by_replay(x, out, trace=True),
    "map": by_map,
    "map with a list": lambda x, out: by_map(x, out, by=[1.0] * 16),
    "long map": lambda x, out: by_map(x, out, 600),
}


# These wait for their work, so they can't be captured.
WAITING = {
    "stream": lambda x, _: by_iterate(x, "stream"),
    "simulations": lambda x, _: by_iterate(x, "simulations"),
    "map of arrays": by_map_of_arrays,
}


def arrays(library):
    x, out = (library.array(np.zeros(16, "f4")) for _ in range(2))
    contexts.synchronize(0)
    return x, out


@pytest.mark.parametrize("way", WAYS | WAITING)
@pytest.mark.parametrize("thread", [operator.call, in_new_thread])
def test_work_goes_on_the_arrays_current_stream(library, way, thread):
    x, out = arrays(library)
    work = thread(lambda: (WAYS | WAITING)[way](x, out))
    assert type(thread(work)) is type(x)

    def on_a_side_stream():
        with library.side_stream():
            fill_late(library, x, np.arange(16, dtype="f4"))
            return library.host(work())

    assert_equal(thread(on_a_side_stream), 2 * np.arange(16))


@pytest.mark.parametrize("first", LIBRARIES)
def test_map_of_two_libraries_arrays(first):
    both = CuPy(), PyTorch()
    own, other = both if first == "cupy" else both[::-1]
    plan, x, by = mapped(), arrays(own)[0], arrays(other)[0]
    x += 5
    plan.map({"x": x, "by": by})
    with own.side_stream(), other.side_stream():
        fill_late(other, by, np.full(16, 3, "f4"))
        product, large = map(own.host, plan.map({"x": x, "by": by}))
    assert (product.tolist(), large.tolist()) == ([30] * 16, [True] * 16)


def test_map_of_odd_arrays(library):
    plan, host = mapped(), np.arange(12).reshape(3, 4)
    for view in (lambda a: a.T, lambda a: a[::2, 1:], lambda a: a[:0], lambda a: a[1, 2, ...]):
        for dtype in ("f2", "f8", "i4", "?"):
            given = view(host.astype(dtype))
            product, large = plan.map({"x": view(library.array(host.astype(dtype)))})
            assert library.host(product).tolist() == (2.0 * given).tolist()
            assert library.host(large).tolist() == (given > 4).tolist()


@pytest.mark.parametrize("way", sorted(set(WAYS) - {"trace"}))
@pytest.mark.parametrize("compiled", ["before", "inside"])
def test_a_captured_graph_outlives_the_plan(library, way, compiled):
    x, out = arrays(library)
    held = [WAYS[way](x, out)] if compiled == "before" else []
    result, replay = library.capture(lambda: (held.pop() if held else WAYS[way](x, out))())
    assert not library.host(out).any()
    for value in (3, 4):
        gc.collect()
        WAYS[way](*arrays(library))()  # takes whatever code and memory has been freed
        x[...] = value
        contexts.synchronize(0)
        replay()
        assert_equal(library.host(result), np.full(16, 2 * value))


@pytest.mark.parametrize("way", sorted(set(WAYS) - {"trace"}))
def test_plans_that_are_collected_during_a_capture_dont_spoil_it(library, way):
    x, out = arrays(library)
    old = [make(*arrays(library)) for make in WAYS.values()]
    old += [run() for run in old]
    x[...] = 3
    contexts.synchronize(0)

    def work():
        old.clear()
        gc.collect()
        return WAYS[way](x, out)()

    result, replay = library.capture(work)
    replay()
    assert_equal(library.host(result), np.full(16, 6))


def test_a_captured_plan_keeps_its_place_among_other_work(library):
    x, out = arrays(library)
    plan = recorded(x, out)

    def work():
        for _ in range(2):
            operator.iadd(x, out)  # in place: CuPy can't allocate inside a strict capture
            plan.run()

    x += 1
    work()
    library.capture(work)[1]()
    assert_equal(library.host(out), np.full(16, 54))


def test_what_must_reach_the_host_is_refused_under_capture(library):
    x, out = arrays(library)
    tasks = {"x": 0.0, "y": (shapes.churn, "x", 3)}
    plan = gl.Graph(tasks).compile("y", inputs=["x"], engine="persistent")
    launches = recorded(x, out)

    def work():
        for attempt in (
            plan.run,
            lambda: plan.run(trace=True),
            lambda: plan.iterate(2, feed={"x": "y"}),
            lambda: plan.iterate(2, {"x": x}, feed={"x": "y"}),
            lambda: plan.iterate(2, streams={"x": x}),
            lambda: plan.map({"x": x}),
            lambda: launches.run(trace=True),
        ):
            with pytest.raises(gl.Error, match="can't capture"):
                attempt()
        launches.run()

    x += 1
    library.capture(work)[1]()
    assert_equal(library.host(out), np.full(16, 2))


def test_functions_from_a_new_thread_and_on_a_side_stream():
    def work():
        graph = gl.Graph({"x": 1.0, "y": (operator.mul, "x", 2.0)})
        plans = [graph.compile("y", inputs=["x"], engine=each) for each in ("persistent", "auto")]
        with CuPy().side_stream():
            return [(p.run(), p.iterate(2, feed={"x": "y"}).tolist()) for p in plans]

    assert in_new_thread(work) == [(2.0, [2.0, 4.0])] * 2


def stream_of_a_set_up():
    with sharing.setting_up(0):
        gl.xp.zeros(16)
        return gl.xp.cuda.get_current_stream().ptr


def test_a_set_up_takes_the_current_stream_unless_it_is_busy_or_captured(library):
    side = sharing.side_stream(0).ptr
    assert library.capture(stream_of_a_set_up)[0] == side
    contexts.synchronize(0)
    assert stream_of_a_set_up() == gl.xp.cuda.Stream.null.ptr
    library.delay(1)
    assert stream_of_a_set_up() == side
    contexts.synchronize(0)


def test_a_set_up_spares_the_capture_of_a_stream_that_the_default_one_waits_for():
    stream_of_a_set_up()
    (blocking := gl.xp.cuda.Stream()).begin_capture()
    try:
        assert stream_of_a_set_up() == sharing.side_stream(0).ptr
    finally:
        blocking.end_capture()  # raises if the capture was spoilt


@pytest.mark.parametrize("listed", [False, True])
def test_collection_in_every_order_with_work_in_flight(listed):
    cupy = CuPy()
    for order in itertools.permutations(["kernel", "graph", "plan", "x"]):
        held = {"kernel": gl.kernel(double_first if listed else double), "x": gl.xp.ones(16, "f4")}
        out, alive = gl.xp.zeros(16, "f4"), weakref.ref(held["x"])
        with gl.Graph.record() as held["graph"]:
            held["kernel"][1]([held["x"]] if listed else held["x"], out)
        held["plan"] = held["graph"].compile()
        contexts.synchronize(0)
        with cupy.side_stream() as stream:
            cupy.delay(0.02)
            held["plan"].run()
        for name in order:
            del held[name]
            gc.collect(1)
        taken = [gl.xp.full(16, 9, "f4") for _ in range(4)]  # would land on a freed `x`
        stream.synchronize()
        assert_equal(out, np.full(16, 2))
        del taken
    for _ in range(100):  # gpulab's own thread may be the one that lets it go
        gc.collect()
        if alive() is None:
            break
        time.sleep(0.01)
    assert alive() is None


def test_compiling_survives_another_threads_synchronise():
    x, out = arrays(CuPy())
    kernel, errors, done = gl.kernel(double), [], threading.Event()
    with gl.Graph.record() as graph:
        for _ in range(300):
            kernel[1](x, out)

    def synchronise():
        while not done.wait(0.001):
            try:
                gl.xp.cuda.Device().synchronize()
            except Exception as error:
                errors.append(error)

    (thread := threading.Thread(target=synchronise)).start()
    try:
        for value in range(3):
            x[...] = value
            graph.compile().run(trace=True)
            assert out[0] == 2 * value
    finally:
        done.set()
        thread.join()
    assert not errors


CELL = """
    @gl.kernel
    def scale(x): ct.store(x, (0,), ct.load(x, (0,), (16,)) * {factor})
    def task(x): return x * {factor}
    x = gl.xp.ones(16, "f4")
    with gl.Graph.record() as graph: scale[1](x)
    graph.compile().run(trace=True)
    plan = gl.Graph({{"x": 1.0, "y": (task, "x")}}).compile("y", inputs=["x"], engine="persistent")
    assert plan.run() == {factor} and plan.map({{"x": x}})[0] == {factor} ** 2
"""


@pytest.mark.parametrize("edited", [False, True])
def test_running_a_cell_again_does_not_leak(edited, monkeypatch):
    """Counted in this process: the card's free memory also moves with every other one."""
    cuda, calls, held = driver.api(), Counter(), []
    pairs = ("cuModuleLoadData", "cuModuleUnload"), ("cuGraphInstantiate", "cuGraphExecDestroy")

    def counted(name, function):
        return lambda *args: calls.update([name]) or function(*args)

    for name in itertools.chain(*pairs):
        monkeypatch.setattr(cuda, name, counted(name, getattr(cuda, name)))
    for number in range(5):
        define(CELL.format(factor=2 + number * edited)).clear()
        contexts.synchronize(0)
        gc.collect()
        lifetimes.release()
        gc.collect()
        used = gl.xp.get_default_memory_pool().used_bytes()
        held.append([used, *(calls[made] - calls[freed] for made, freed in pairs)])
    assert calls["cuModuleLoadData"] >= 5
    assert held[-1] == held[2]
