"""Graphs of recorded launches."""

import gc
import json
import random
import weakref

import cuda.tile as ct
import numpy as np
import pytest
from support import add, assert_equal, cover, cover_2d, define, increment, matmul_call, wide

import gpulab as gl
from gpulab import events
from gpulab.backends.cuda import driver
from gpulab.graphs import runs


def bump(x, out):
    increment[cover_2d](x, out, TM=8, TN=8)


def edges(plan):
    return set(zip(plan.dag.sources.tolist(), plan.dag.targets.tolist(), strict=True))


def test_launches_are_recorded_and_not_made(xp):
    a, b, c = (xp.zeros((8, 8), "f4") for _ in range(3))
    with gl.Graph.record() as graph:
        bump(a, b)
        bump(b, c)
    assert not b.any()
    assert [call.kernel for call in graph.calls] == [increment, increment]
    plan = graph.compile()
    assert plan.engine == ("cpu" if xp is np else "cuda-graph")
    assert plan.run() is None
    assert_equal(c, np.full((8, 8), 2))
    a += 5
    plan.run()
    assert_equal(c, np.full((8, 8), 7))
    assert plan.trace is None


def test_each_kind_of_dependency(xp):
    a, b, c, d = (xp.zeros((8, 8), "f4") for _ in range(4))
    with gl.Graph.record() as graph:
        bump(a, b)
        bump(a, c)  # only reads in common
        bump(b, d)  # read after write
        bump(c, a)  # write after read
        bump(b, d)  # write after write
    assert graph.dependencies == {0: set(), 1: set(), 2: {0}, 3: {0, 1}, 4: {0, 2}}
    assert edges(graph.compile()) == {(0, 2), (0, 3), (1, 3), (2, 4)}


def test_disjoint_column_blocks_are_independent(xp):
    m = xp.zeros((16, 32), "f4")
    with gl.Graph.record() as graph:
        for view in (m[:, :16], m[:, 16:], m[:, 8:24], m[::2, :8], m[1::2, :8], m.T[24:]):
            bump(view, view)
    assert graph.dependencies == {0: set(), 1: set(), 2: {0, 1}, 3: {0}, 4: {0}, 5: {1}}


@pytest.mark.parametrize("seed", range(4))
def test_random_launches_match_running_them_in_order(xp, seed):
    rng, ids = random.Random(seed), np.arange(32 * 32).reshape(32, 32)

    def box():
        row, column = 4 * rng.randrange(7), 4 * rng.randrange(7)
        return np.s_[row : row + 8, column : column + 8]

    pairs = [(box(), box()) for _ in range(40)]
    cells = [(set(ids[x].flat), set(ids[out].flat)) for x, out in pairs]
    m, expected = xp.asarray(ids, "f4"), ids.astype("f4")
    with gl.Graph.record() as graph:
        for x, out in pairs:
            bump(m[x], m[out])
    assert graph.dependencies == {
        key: {k for k, (r, w) in enumerate(cells[:key]) if w & (read | written) or r & written}
        for key, (read, written) in enumerate(cells)
    }
    plan = graph.compile()
    for traced in (False, True):
        plan.run(trace=traced)
        for x, out in pairs:
            expected[out] = expected[x] + 1
        assert_equal(m, expected)
    trace = plan.trace
    assert list(trace.keys) == list(range(40))
    assert (trace.end_ns > trace.start_ns).all()
    for key, sources in graph.dependencies.items():
        assert all(trace.end_ns[source] <= trace.start_ns[key] for source in sources)
    if xp is not np:
        found = driver.api().cuGraphGetEdges(plan._engine.executable.graph)
        assert found[-1] == len(edges(plan))


def test_the_plan_keeps_its_arrays_alive(xp):
    a, out = xp.ones(64, "f4"), xp.zeros(64, "f4")
    with gl.Graph.record() as graph:
        add[cover](a, a, out, T=64)
    plan, alive = graph.compile(), weakref.ref(a)
    del a, graph
    gc.collect()
    assert alive() is not None
    plan.run()
    assert_equal(out, np.full(64, 2))


def test_the_plan_freezes_globals_when_it_is_compiled(xp):
    space = define("""
        VALUE = 1
        @gl.kernel
        def fill(out):
            ct.store(out, (0,), ct.full((8,), VALUE, ct.float32))
    """)
    out = xp.zeros(8, "f4")
    with gl.Graph.record() as graph:
        space["fill"][1](out)
    space["VALUE"] = 2
    plan = graph.compile()
    space["VALUE"] = 3
    for traced in (False, True):
        plan.run(trace=traced)
        assert_equal(out, np.full(8, 2))


def test_a_plan_can_be_recorded_and_a_part_of_a_graph_compiled(xp):
    a, b, c = (xp.zeros((8, 8), "f4") for _ in range(3))
    with gl.Graph.record() as inner:
        bump(a, a)
    plan = inner.compile()
    with gl.Graph.record() as outer:
        plan.run()
        bump(c, c)
        bump(a, b)
    assert outer.dependencies == {0: set(), 1: set(), 2: {0}}
    outer.compile(2).run()
    assert [float(x[0, 0]) for x in (a, b, c)] == [1, 2, 0]


def test_empty_graphs_and_empty_launches(xp):
    with gl.Graph.record() as empty:
        pass
    assert empty.compile().run(trace=True) is None
    a = xp.zeros((8, 8), "f4")
    with gl.Graph.record() as graph:
        bump(a, a)
        increment[0](a, a, TM=8, TN=8)
        bump(a, a)
    graph.compile().run()
    assert_equal(a, np.full((8, 8), 2))


def test_recording_ends_with_an_error():
    a = np.zeros((8, 8), "f4")
    with pytest.raises(ZeroDivisionError), gl.Graph.record():
        raise ZeroDivisionError
    bump(a, a)
    assert a.all()


def test_what_recorded_launches_refuse():
    a = np.zeros((8, 8), "f4")
    with gl.Graph.record() as graph:
        bump(a, a)
    for engine in ("persistent", "cuda-graph"):
        with pytest.raises(gl.DeviceError, match=engine):
            graph.compile(engine=engine)
    for attempt, words in [
        (lambda: graph.compile(engine="fast"), "Unknown engine"),
        (lambda: graph.compile(3), "no launch 3"),
        (lambda: graph.compile(inputs=["x"]), "no inputs"),
        (lambda: graph.compile().run({"x": 1}), "no inputs"),
        (lambda: graph.compile().map({}), "graph of functions"),
    ]:
        with pytest.raises(gl.GraphError, match=words):
            attempt()
    with gl.Graph.record() as graph:
        bump(a, a)
        increment[1](a, a, TM=3, TN=8)
    with pytest.raises(gl.GraphError, match=r"Launch 1 \(increment\).*power of two"):
        graph.compile()
    assert not a.any()


@gl.kernel
def insist(x):
    ct.assert_(ct.load(x, (0, 0), (8, 8)) > 5, "too small")


def test_a_failed_launch_is_named_and_marked(tmp_path):
    a = np.zeros((8, 8), "f4")
    with gl.Graph.record() as graph:
        bump(a, a)
        insist[1](a)
        bump(a, a)
    plan = graph.compile()
    for traced in (False, True):
        with pytest.raises(gl.GraphError, match=r"task 1 \(insist\).*too small"):
            plan.run(trace=traced)
    assert (plan.trace.failed, plan.trace.done) == (1, 1)
    assert "too small" in plan.trace.error
    plan.trace.to_chrome(tmp_path / "t.json")
    slices = json.loads((tmp_path / "t.json").read_text())["traceEvents"][1:]
    assert [event["name"] for event in slices] == ["increment"]


@gl.kernel
def grind(x, turns):
    tile = ct.load(x, (0,), (128,))
    for _ in range(turns):
        tile = tile * 0.999 + 0.001
    ct.store(x, (0,), tile)


@pytest.mark.gpu
def test_independent_launches_overlap_and_report_progress(monkeypatch):
    monkeypatch.setattr(runs, "_SECONDS_BETWEEN_REPORTS", 0.002)
    arrays, seen = [gl.xp.zeros(128, "f4") for _ in range(4)], []
    with gl.Graph.record() as graph:
        for x in arrays * 25:
            grind[1](x, 2_000_000)
    plan, unsubscribe = graph.compile(), events.subscribe(seen.append)
    try:
        plan.run(live=True)
    finally:
        unsubscribe()
    done = {event.trace.done for event in seen if isinstance(event, runs.RunProgress)}
    assert len(done - {0, 100}) >= 2
    assert plan.trace.worker.max() >= 1
    assert plan.trace.span_ns < 0.6 * plan.trace.durations_ns.sum()


@pytest.mark.gpu
def test_an_interrupt_stops_a_traced_cuda_graph():
    x = gl.xp.zeros(128, "f4")
    with gl.Graph.record() as graph:
        for _ in range(300):
            grind[1](x, 3_000_000)
    plan = graph.compile()

    def interrupt(event):
        if isinstance(event, runs.RunProgress) and event.trace.done:
            raise KeyboardInterrupt

    unsubscribe = events.subscribe(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            plan.run(live=True)
    finally:
        unsubscribe()
    assert 0 < plan.trace.done < 300
    assert (plan.trace.start_ns >= 0).sum() == plan.trace.done


@pytest.mark.gpu
def test_cuda_kernels_are_recorded_by_their_const_pointers():
    module = gl.CudaModule(
        "__global__ void twice(const float* x, float* out) { out[threadIdx.x] = 2 * x[threadIdx.x]; }"
    )
    a, b, c, d = (gl.xp.ones(64, "f4") for _ in range(4))
    with gl.Graph.record() as graph:
        module["twice"][1, 64](a, b)
        module["twice"][1, 64](a, c)
        add[cover](b, c, d, T=64)
    assert graph.dependencies == {0: set(), 1: set(), 2: {0, 1}}
    graph.compile().run()
    assert_equal(d, np.full(64, 4))


@gl.kernel
def gather_firsts(items, scale, flag, wide: ct.ScalarInt64, more, out):
    item, (other, shift) = items[ct.bid(0)], more
    first = ct.load(item, (0, 0), ()) + ct.load(item, (1, 1), ()) + ct.load(other[1], (0,), ())
    sizes = item.shape[1] + len(items) + (wide >> 40) + (shift if flag else 0)
    ct.store(out, (ct.bid(0),), first * scale + sizes.astype(ct.float32))
    ct.store(item, (0, 0), first)


def test_lists_of_arrays_and_each_kind_of_scalar(xp):
    def launch():
        m, out = xp.arange(40, dtype="f4").reshape(5, 8), xp.zeros(3, "f4")
        items, other = [m[:2, :3], m[2:, ::2], m.T[5:, :2]], [xp.ones(2, "f4"), xp.full(3, 2, "f4")]
        for flag in (True, False):
            gather_firsts[3](items, 0.5, flag, 3 << 40, (other, -7), out)
            items = items[::-1]
        return m, out

    expected = launch()
    for traced in (False, True):
        with gl.Graph.record() as graph:
            found = launch()
        assert graph.dependencies == {0: set(), 1: {0}}
        graph.compile().run(trace=traced)
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)


@pytest.mark.parametrize("hints", [{}, {"num_ctas": 2}])
def test_a_kernel_with_much_shared_memory(xp, hints):
    call = matmul_call(256, 256, 256, (128, 128, 64)).replace(**hints)
    with gl.Graph.record() as graph:
        call()
    graph.compile().run()
    expected = wide(call.args["a"]) @ wide(call.args["b"])
    np.testing.assert_allclose(wide(call.args["out"]), expected, atol=1e-3)


@pytest.mark.gpu
def test_a_launch_with_hidden_effects_keeps_its_place():
    module = gl.CudaModule("__global__ void clear(long long at) { *(float*)at = 0; }")
    a, b = gl.xp.zeros((2, 8, 8), "f4")
    with gl.Graph.record() as graph:
        for _ in range(2):
            bump(a, a)
            bump(b, b)
            module["clear"][1, 1](a.data.ptr)
    plan = graph.compile()
    assert edges(plan) == {(0, 2), (1, 2), (2, 3), (2, 4), (3, 5), (4, 5)}
    assert graph.dependencies[5] == set(range(5))
    plan.run()
    assert a[0, :2].tolist() == [0, 2]


@pytest.mark.parametrize("traced", [False, True])
def test_autograd_notices_a_replays_write(xp, traced):
    torch, place = pytest.importorskip("torch"), "cpu" if xp is np else "cuda"
    weight, x, out = (torch.ones(8, 8, device=place) for _ in range(3))
    with gl.Graph.record() as graph:
        bump(x, out[:4])
    plan, weight = graph.compile(), weight.requires_grad_()
    read, written = (weight * x).sum(), (weight * out).sum()
    plan.run(trace=traced)
    read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.backward()


def test_masks_and_lazy_flags_are_refused():
    a = np.zeros((8, 8), "f4")
    with gl.Graph.record() as graph:
        with pytest.raises(gl.Error, match="mask"):
            bump(np.ma.masked_equal(a, 0), a)
        with pytest.raises(gl.Error, match="negated"):
            bump(pytest.importorskip("torch").ones(8, 8)._neg_view(), a)
    assert not graph.calls
