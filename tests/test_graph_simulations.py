"""`iterate` with streams and with many simulations, beside a loop in Python."""
# ruff: noqa: F811

import _thread
import random
import threading
from functools import partial
from operator import add, mul, xor

import dask
import graph_shapes as shapes
import numpy as np
import pytest
from support import assert_equal
from test_graph_engines import SCHEMES, engine, picky, spin  # noqa: F401

import gpulab as gl
from gpulab.graphs.functions.engines import cpu, elements, persistent


def in_python(tasks, keys, steps, inputs, feed, streams):
    """For each key, the values of one simulation."""
    state, rows = tasks | inputs, []
    for step in range(steps):
        state |= {key: wave[step] for key, wave in streams.items()}
        found = dask.get(state, [keys, list(feed.values())])
        rows.append(found[0])
        state |= dict(zip(feed, found[1], strict=True))
    return [list(column) for column in zip(*rows, strict=True)]


def counted(n, on):
    return n + on


def machine(length=1):
    """Floats, ints and bools. "last" is fed by an input that a stream drives."""
    tasks = {"x": 0.5, "last": 0.0, "n": 0, "q": False, "gain": 0.5, "z": 0.0, "clk": False}
    tasks["c", 0] = (shapes.damp, (mul, "x", "gain"), (add, "z", "last"))
    tasks |= {("c", n): (shapes.damp, ("c", n - 1), "z") for n in range(1, length)}
    tasks |= {"toggled": (xor, "q", "clk"), "count": (counted, "n", "clk")}
    feed = {"x": ("c", length - 1), "last": "z", "n": "count", "q": "toggled"}
    return tasks, [("c", length - 1), "toggled", "count", "z"], feed


def plan_of(tasks, keys, engine="auto"):
    inputs = [key for key, value in tasks.items() if not isinstance(value, tuple)]
    return gl.Graph(tasks).compile(keys, inputs=inputs, engine=engine)


def listed(arrays):
    return [each.tolist() for each in arrays]


RNG = np.random.default_rng(0)
NOISE, CLOCK = RNG.standard_normal(70), RNG.random(70) < 0.5


@pytest.mark.parametrize("given", [gl.asarray, np.asarray, np.ndarray.tolist])
def test_streams_drive_one_simulation(engine, given):
    tasks, keys, feed = machine()
    plan, waves = plan_of(tasks, keys, engine), {"z": NOISE, "clk": CLOCK}
    streams = {key: given(wave) for key, wave in waves.items()}
    for steps in (70, 41, 1):  # a stream may be longer than the run
        plain = {key: wave.tolist() for key, wave in waves.items()}
        expected = in_python(tasks, keys, steps, {"gain": 0.25}, feed, plain)
        found = plan.iterate(steps, {"gain": 0.25}, feed=feed, streams=streams)
        assert repr(listed(found)) == repr(expected)
        last = plan.iterate(steps, {"gain": 0.25}, feed=feed, streams=streams, keep="last")
        assert repr(listed(last)) == repr([column[-1] for column in expected])
    assert isinstance(found[0], np.ndarray if given is np.asarray else gl.xp.ndarray)
    assert plan.iterate(0, feed=feed, streams=streams)[0].shape == (0,)
    assert plan.run() == list(dask.get(tasks, keys))


def test_keeping_the_last_step_needs_no_room_for_the_others(engine):
    plan = plan_of({"n": 0, "next": (add, "n", 3)}, "next", engine)
    last = plan.iterate(5000, feed={"n": "next"}, keep="last")
    assert (last.shape, int(last)) == ((), 15_000)
    assert plan.iterate(3, feed={"n": "next"}).tolist() == [3, 6, 9]


def test_more_streams_than_threads_and_streams_of_tuples(engine):
    tasks = {("in", n): 0 for n in range(1100)}
    tasks |= {"total": (sum, list(tasks)), "pair": (0.0, 0)}
    plan = gl.Graph(tasks).compile(["total", "pair"], inputs=set(tasks) - {"total"}, engine=engine)
    waves = gl.asarray(np.random.default_rng(1).integers(-99, 99, (9, 1100), "i1"))
    streams = {("in", n): waves[:, n] for n in range(1100)} | {"pair": (waves[:, 0], range(9))}
    total, (first, second) = plan.iterate(9, streams=streams)
    assert listed([total, first, second]) == [*listed([waves.sum(1), waves[:, 0]]), [*range(9)]]
    assert first.dtype == float


@pytest.mark.parametrize("length", [1, 600])
def test_arrays_start_one_simulation_each(xp, length):
    tasks, keys, feed = machine(length)
    plan, count, steps = plan_of(tasks, keys), 777, 5 if length > 1 else 70
    assert elements.is_fused(plan.engines.program, plan.engines.wiring) == (length == 1)
    xs, noise = (
        np.linspace(-1, 1, count),
        np.random.default_rng(2).standard_normal((70, count), "f4"),
    )
    given = {"x": xp.asarray(xs), "gain": xp.asarray(xs[::-1].copy()), "n": 5}
    options = {"feed": feed, "streams": {"z": xp.asarray(noise), "clk": xp.asarray(CLOCK)}}
    found = plan.iterate(steps, given, **options)
    assert all(isinstance(each, xp.ndarray) and each.shape == (steps, count) for each in found)
    for n in (0, 300, count - 1):
        inputs = {"x": xs[n].item(), "gain": xs[-1 - n].item(), "n": 5}
        streams = {"z": noise[:, n].tolist(), "clk": CLOCK.tolist()}
        expected = in_python(tasks, keys, steps, inputs, feed, streams)
        assert repr(listed(each[:, n] for each in found)) == repr(expected)
    for last, every in zip(plan.iterate(steps, given, **options, keep="last"), found, strict=True):
        assert last.dtype == every.dtype
        assert_equal(last, every[-1])


def test_simulations_broadcast(xp):
    plan, feed = plan_of({"x": 0.0, "by": 0.0, "y": (add, "x", "by")}, "y"), {"x": "y"}
    steps = np.arange(12.0).reshape(4, 3)
    for start, wave in [
        (1.0, steps),
        (np.arange(2.0)[:, None], steps),
        (np.arange(5.0), steps[:, :1]),
        (np.ones(1), steps[:, 1]),
        (np.asarray(2.0), steps[:, 1]),
        (np.ones(4), steps[:, 1]),
        (np.ones(0), steps[:, 1]),
        (np.ones(4), steps.T.copy().T[::-1, :1]),
    ]:
        given = start if isinstance(start, float) else xp.asarray(start)
        found = plan.iterate(4, {"x": given}, feed=feed, streams={"by": xp.asarray(wave)})
        expected = np.array([start + row for row in np.cumsum(wave, axis=0)])
        assert (found.shape, found.tolist()) == (expected.shape, expected.tolist())
    assert plan.iterate(2, {"x": [1, 2], "by": 1}, feed=feed).tolist() == [[2, 3], [3, 4]]
    assert plan.iterate(0, {"x": xp.ones(3)}, feed=feed).shape == (0, 3)
    assert plan.map({"x": xp.ones(2), "by": 2}).tolist() == [3, 3]


def test_many_simulations_whose_inputs_feed_each_other(xp):
    plan = plan_of({"a": 0, "b": 1, "next": (add, "a", "b")}, "a")
    starts, feed = xp.arange(300_000), {"b": "next", "a": "b"}
    assert_equal(plan.iterate(31, {"b": starts}, feed=feed, keep="last"), 832_040 * starts)


def test_a_simulation_that_fails_or_stalls_ends_the_run(xp):
    for task, words in [(picky, r"\(3.0,\): ValueError: too large"), (spin, "watchdog")]:
        tasks = {"x": 0.0, "z": 0.0, "y": (task, (add, "x", "z"))}
        plan = gl.Graph(tasks).compile("y", inputs=["x", "z"], timeout_s=0.05)
        noise = np.zeros((6, 500))
        noise[4, 321] = 3
        with pytest.raises(gl.GraphError, match=f"In step 4 of simulation 321, the .*{words}"):
            plan.iterate(6, feed={"x": "y"}, streams={"z": xp.asarray(noise)})
        assert not plan.iterate(4, feed={"x": "y"}, streams={"z": xp.asarray(noise)}).any()


@pytest.mark.parametrize("keep", ["all", "last"])
def test_a_failure_names_its_step(engine, keep):
    tasks = {"x": 0.0, "z": 0.0, "y": (picky, (add, "x", "z"))}
    plan, wave = plan_of(tasks, "y", engine), np.zeros(90)
    for step in (77, 0, 89):
        wave[:], wave[step] = 0, 3
        words = rf"In step {step}, the run ended at task 'y' \(picky\), which was given \(3.0,\)"
        with pytest.raises(gl.GraphError, match=words) as caught:
            plan.iterate(90, feed={"x": "y"}, streams={"z": wave}, keep=keep)
        assert caught.value.location.text.startswith("raise ValueError")
    assert not plan.iterate(89, feed={"x": "y"}, streams={"z": wave}, keep=keep).any()
    with pytest.raises(gl.GraphError, match=": The run ended"):
        plan.run({"z": 3.0})


@pytest.mark.parametrize("length", [1, 600])
def test_a_failure_names_its_simulation(xp, length):
    tasks = {"z": 0.0, ("c", 0): (add, "z", 0.5), "y": (picky, ("c", length))}
    tasks |= {("c", n + 1): (abs, ("c", n)) for n in range(length)}
    plan = plan_of(tasks, "y")
    for place in (2, 0, 0), (0, 1, 270), (3, 2, 298):
        noise = np.zeros((4, 3, 299))
        noise[place] = 3
        words = rf"In step {place[0]} of simulation \({place[1]}, {place[2]}\), the run .*3.5"
        with pytest.raises(gl.GraphError, match=words):
            plan.iterate(4, streams={"z": xp.asarray(noise)}, keep="last")
    with pytest.raises(gl.GraphError, match=": The run ended"):
        plan.map({"z": xp.asarray(noise)})


def test_a_failure_in_a_shared_run_names_its_step(monkeypatch):
    monkeypatch.setattr(cpu.CpuEngine, "_threads", lambda *_: 2)
    tasks = {"z": 0.0, "a": (spin, 0.0), "b": (spin, "a"), "y": (picky, "z")}
    with pytest.raises(gl.GraphError, match="In step 5, the run ended at task 'y'"):
        plan_of(tasks, ["b", "y"], "cpu").iterate(7, streams={"z": [0, 0, 0, 0, 0, 3, 0]})


def test_the_kernels_that_find_a_failure_compile_with_no_gpu():
    engines = plan_of({"x": 0.0, "y": (picky, "x")}, "y").engines
    given = engines.program, engines.wiring
    builds = [partial(elements.build, *given, "sm_90", stepped=True)]
    for name in ("warp", "dataflow"):
        schedule = persistent.Schedule(*given, SCHEMES[name])
        builds.append(partial(schedule.build, "sm_90", traced=False))
    assert all(build(locating=True).cubin.startswith(b"\x7fELF") for build in builds)


def test_an_interrupt_stops_simulations(xp):
    plan, given = plan_of({"x": 0.0, "y": (shapes.damp, "x", "x")}, "y"), {"x": xp.ones(600)}
    expected = plan.iterate(3, given, feed={"x": "y"})
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        plan.iterate(10**9, given, feed={"x": "y"}, keep="last")
    assert_equal(plan.iterate(3, given, feed={"x": "y"}), expected)


def test_bad_streams_and_simulations_are_refused(xp):
    tasks, keys, feed = machine()
    plan, ones = plan_of(tasks, keys), xp.ones
    masked = np.ma.masked_equal([1.0, 2.0, 3.0], 2)
    for inputs, options, words in [
        ({}, {"streams": {"z": ones(2)}}, "Stream 'z': it has values for 2 steps.*takes 3"),
        ({}, {"streams": {"z": ones((1, 9))}}, "Stream 'z': it has values for 1 step,"),
        ({}, {"streams": {"clk": []}}, "Stream 'clk': it has values for 0 steps"),
        ({}, {"streams": {"z": 1.0}}, "Stream 'z': it is 1.0. Give an array or a list"),
        ({}, {"streams": {"z": ones(())}}, "Stream 'z'.*a value for each step"),
        ({}, {"streams": {"clk": ones(3)}}, "Stream 'clk'.*type bool.*array of float64"),
        ({}, {"streams": {"count": ones(3)}}, "Stream 'count': the plan has no such input"),
        ({}, {"streams": {"x": ones(3)}}, "Stream 'x': it is in `feed` too"),
        ({"z": 1.0}, {"streams": {"z": ones(3)}}, "Stream 'z': it is in `inputs` too"),
        ({}, {"streams": [ones(3)]}, "streams must be a dict"),
        ({}, {"streams": {"z": masked}}, "Stream 'z'.*masked values"),
        ({"x": masked}, {}, "Input 'x'.*masked values"),
        ({"x": ones(4)}, {"streams": {"z": ones((3, 5))}}, r"broadcast: \(4,\), \(5,\). A stream"),
        ({"n": ones(4)}, {}, "Input 'n'.*type int"),
        ({"x": xp.broadcast_to(ones(1), (2**25,))}, {}, 'the limit is.*keep="last"'),
        ({}, {"keep": "first"}, '"all" or "last", not \'first\''),
    ]:
        with pytest.raises(gl.GraphError, match=words):
            plan.iterate(3, inputs, feed=feed, **options)
    for steps, words in [(0, "at least one step"), (2**64, "too many")]:
        with pytest.raises(gl.GraphError, match=words):
            plan.iterate(steps, feed=feed, keep="last")


def test_tensors_keep_their_meaning(xp):
    torch, place = pytest.importorskip("torch"), "cpu" if xp is np else "cuda"
    plan = plan_of({"x": 0.0, "by": 0.0, "y": (add, "x", "by")}, "y")
    wave = torch.tensor([1 + 2j, 3 + 4j], device=place).conj().imag
    assert wave.is_neg()
    one = plan.iterate(2, feed={"x": "y"}, streams={"by": wave})
    many = plan.iterate(2, {"x": wave}, feed={"x": "y"}, streams={"by": wave}, keep="last")
    again = plan.iterate(2, {"x": one[-1]}, feed={"x": "y"}, streams={"by": wave}, keep="last")
    assert {each.device.type for each in (one, many, again)} == {place}
    assert listed([one, many, again]) == [[-2, -6], [-8, -10], -12]
    with pytest.raises(gl.GraphError, match=r"Stream 'by'.*gradient"):
        plan.iterate(2, streams={"by": torch.ones(2, requires_grad=True)})


@pytest.mark.parametrize("length", [1, 600])
def test_the_kernel_of_simulations_compiles_with_no_gpu(length):
    tasks, keys, feed = machine(length)
    engines = plan_of(tasks, keys)._fed(feed, (5, 6))
    image = elements.build(engines.program, engines.wiring, "sm_90", stepped=True)
    assert image.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x + np.random.normal(), "`np.random.normal` .* Draw the numbers beforehand"),
        (lambda x: x + random.gauss(0.0, 1.0), "`random.gauss` .* Draw the numbers beforehand"),
        (lambda x: np.interp(x, NOISE, NOISE), "`np.interp` can't be compiled for the GPU"),
    ],
)
def test_a_function_that_the_gpu_lacks_is_named_at_its_line(function, words):
    engines = gl.Graph({"y": (function, 1.0)}).compile("y").engines
    with pytest.raises(gl.GraphError, match=words) as caught:
        elements.build(engines.program, engines.wiring, "sm_90")
    assert caught.value.line == function.__code__.co_firstlineno


def test_a_list_is_checked_whole_and_swapped_axes_get_a_warning():
    plan = gl.Graph({"n": 0, "on": 0, "next": (add, "n", "on")}).compile("next", inputs=["on"])
    assert plan.iterate(3, streams={"on": [1, True, 2**62]}).tolist() == [1, 1, 2**62]
    for wave, words in ([2**63, 1, 1], "64 bits"), ([1, 0.5, 1], "0.5"), ([None, 1, 1], "None"):
        with pytest.raises(gl.GraphError, match=words):
            plan.iterate(3, streams={"on": wave})
    with pytest.warns(UserWarning, match=r"shape \(5, 3\).*transpose") as caught:
        assert plan.iterate(3, streams={"on": np.ones((5, 3), int)}).shape == (3, 3)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("steps", [np.array([2, 3]), np.array(2.5)], ids=str)
def test_an_array_that_is_no_integer_is_refused_as_the_steps(steps):
    plan = gl.Graph({"x": 1.0, "y": (abs, "x")}).compile("y", engine="cpu")
    with pytest.raises(gl.GraphError, match="number of steps must be an int"):
        plan.iterate(steps)
