"""No task crashes the interpreter or the CUDA context, or reads what Python would refuse to."""
# ruff: noqa: F811

import itertools
import operator

import numba
import numpy as np
import pytest
from support import define
from test_graph_engines import engine  # noqa: F401

import gpulab as gl
from gpulab.graphs.functions import costs
from gpulab.graphs.functions.engines import elements, persistent

ROW = np.array([10.0, 20.0, 30.0])
GRID = np.arange(6.0).reshape(2, 3)
INDICES = [0, 2, -1, -3, 1, -2, 3, -4, 10**11, -(10**11), 2**63 - 1, -(2**63), 0]


def plan_of(function, engine="auto", **options):
    tasks = {"a": 0, "b": 0, "r": (function, "a", "b")}
    return gl.Graph(tasks).compile("r", inputs=["a", "b"], engine=engine, **options)


def assert_as_python(plan, function, rows):
    for a, b in rows:
        try:
            expected = function(a, b)
        except (IndexError, OverflowError, UnboundLocalError, ValueError) as error:
            with pytest.raises(gl.GraphError, match=f"(?s)'r'.*{type(error).__name__}"):
                plan.run({"a": a, "b": b})
        else:
            assert plan.run({"a": a, "b": b}) == expected


def helper(table, i):
    return table[i]


def look(way, i):
    if way == 0:
        return ROW[i]
    if way == 1:
        return GRID[i, 1] + GRID[1, 2]
    if way == 2:
        return GRID[1][i]
    if way == 3:
        return GRID[..., i][0]
    if way == 4:
        return helper(ROW[1:], i)
    if way == 5:
        return operator.getitem(GRID.T, (0, i))
    if way == 6:
        return (1.0, 2.0, 3.0)[i]
    return ROW[5] if i == 3 else 0.0


def test_an_index_past_an_array(engine):
    assert_as_python(plan_of(look, engine), look, itertools.product(range(8), INDICES))


def look_in_new_arrays(way, i):
    own = np.zeros(3)
    if way == 0:
        own[i] = 1.0
        return own[0]
    if way == 1:
        return ROW[np.full(2, i)][1]
    if way == 2:
        return GRID.flat[i if i >= 0 else 6]
    if way == 3:
        return ROW[np.ones(2 + i % 3, np.bool_)][0]
    return [ROW[j] for j in (0, i)][1]


def test_an_index_in_what_only_the_cpu_can_compile():
    plan = plan_of(look_in_new_arrays, "cpu")
    assert_as_python(plan, look_in_new_arrays, itertools.product(range(5), INDICES))


def test_an_index_past_an_array_in_map_and_iterate(xp):
    plan = plan_of(look)
    assert plan.map({"b": xp.asarray([0, -1])}).tolist() == [10, 30]
    for i in (3, 10**11):
        with pytest.raises(gl.GraphError, match=rf"\(0, {i}\): IndexError") as caught:
            plan.map({"b": xp.asarray([0] * 5000 + [i])})
        assert caught.value.location.text == "return ROW[i]"
    tasks = {"i": 0, "next": (operator.add, "i", 1), "r": (look, 0, "i")}
    plan = gl.Graph(tasks).compile("r", inputs=["i"], engine="cpu" if xp is np else "persistent")
    with pytest.raises(gl.GraphError, match="index 3 is out of bounds"):
        plan.iterate(10**6, feed={"i": "next"})


def unset(a, b):
    if a > 0:
        y = 1.5
    for i in range(b):  # noqa: B007
        pass
    return y + i


def test_a_variable_that_no_path_has_set(engine):
    assert_as_python(plan_of(unset, engine), unset, [(1, 2), (0, 2), (1, 0), (1, 1)])


def test_a_task_that_cannot_fail_is_not_watched():
    space = define("def task(a, b): return ROW[1] + (a, b)[0] + max(a, b, 2) ** b", ROW=ROW)
    assert not plan_of(space["task"]).engines.program.may_fail


def descend(n, step):
    return 0 if n == 0 else 1 + descend(n + step, step) % 1000


def branch(n, b):
    return n if n < 2 else branch(n - 1, b) + branch(n - 2, b)


def in_tail(n, step):
    return 0 if n == 0 else in_tail(n + step, step)


@pytest.mark.parametrize("function", [descend, in_tail])
def test_recursion_without_end(engine, function):
    plan = plan_of(function, engine, timeout_s=0.2)
    for options in ({}, {"trace": True}):
        with pytest.raises(
            gl.GraphError, match=rf"'r' \({function.__name__}\)(: its rec| was still)"
        ):
            plan.run({"a": 1, "b": 1}, **options)
        assert plan.run({"a": 30, "b": -1}) == function(30, -1)


def test_recursion_in_map(xp):
    plan = plan_of(descend)
    assert plan.engine == "cpu"
    with pytest.raises(gl.GraphError, match=r"'r' \(descend\): its recursion has filled"):
        plan.map({"a": xp.ones(100_000, "i8"), "b": 1})
    assert plan.map({"a": xp.arange(30), "b": -1}).tolist() == list(range(30))
    assert plan.run({"a": 999, "b": -1}) == 999  # as deep as Python goes


def test_recursion_that_is_shallow_and_takes_too_long(engine):
    plan = plan_of(branch, engine, timeout_s=0.05)
    with pytest.raises(gl.GraphError, match=r"watchdog.*'r' \(branch\)"):
        plan.run({"a": 42})
    assert plan.run({"a": 15}) == 610


def ping(n, step):
    return 0 if n == 0 else 1 + pong(n + step, step) % 1000


def pong(n, step):
    return 0 if n == 0 else 1 + ping(n + step, step) % 1000


def test_functions_that_call_each_other():
    plan = plan_of(ping)
    with pytest.raises(gl.GraphError, match="its recursion has filled"):
        plan.run({"a": 1, "b": 1})
    assert plan.run({"a": 9, "b": -1}) == 9
    with pytest.raises(gl.GraphError, match=r"GPU can't compile.*call itself directly"):
        elements.build(plan.engines.program, plan.engines.wiring, "sm_90")


def test_a_recursive_task_compiles_for_a_gpu_with_none():
    engines = plan_of(branch).engines
    schedule = persistent.Schedule(engines.program, engines.wiring, costs.DATAFLOW)
    assert schedule.build("sm_80", traced=False).cubin.startswith(b"\x7fELF")


def test_helpers_under_njit_are_guarded_and_keep_their_types(engine):
    space = define(
        """
        @numba.njit
        def look(i): return ROW[i]
        @numba.njit
        def descend(n): return 0 if n == 0 else 1 + descend(n - 1) % 1000
        @numba.njit("float32(float32)")
        def narrow(x): return x
        @gl.cfunc("float64(int64)")
        def outer(i): return look(i)
        def task(i, n): return outer(i) + descend(n) + narrow(0.1)
        """,
        numba=numba,
        ROW=ROW,
    )
    plan = plan_of(space["task"], engine)
    assert plan.run({"a": 1, "b": 3}) == 23 + float(np.float32(0.1))
    with pytest.raises(gl.GraphError, match="IndexError"):
        plan.run({"a": 10**11})
    with pytest.raises(gl.GraphError, match="recursion"):
        plan.run({"b": -1})


def stubborn(a, b):
    try:
        while a > 0:
            a = a % 7 + 1
    except Exception:
        return -1
    return a


def test_a_task_that_catches_the_watchdogs_error_gives_no_answer():
    with pytest.raises(gl.GraphError, match="watchdog"):
        plan_of(stubborn, "cpu", timeout_s=0.02).run({"a": 1})


def add_into(ufunc, x, out):
    ufunc(x, 1.0, out)


def in_place(way, n):
    a = np.ones(n)
    if way == 0:
        a += ROW
    elif way == 1:
        a[:4] *= ROW[: n % 2 + 1]
    elif way == 2:
        np.add(ROW, 1.0, a)
    elif way == 3:
        add_into(np.add, ROW, a)
    elif way == 4:
        a -= GRID
    elif way == 5:
        np.divmod(ROW, 7.0, np.empty(3), a)
    else:
        a[1:] += a[:-1]
    return a.sum()


def test_a_result_that_goes_into_an_array_follows_numpy():
    plan = plan_of(in_place, "cpu")
    assert_as_python(plan, in_place, itertools.product(range(7), (0, 1, 2, 3, 6, 10**5)))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a += 0.7", "`np.add` of int64 and float64 can't be stored in an array of int64"),
        ("np.round(ROW, 0, a)", "`np.round` doesn't check the shape of `out`"),
        ("ROW.clip(0, 1, out=a)", "`np.clip` doesn't check the shape of `out`"),
        ("GRID.take(a, axis=1)", "`np.take` along an axis"),
        ("np.take_along_axis(ROW, a, 0)", "`np.take_along_axis` along an axis"),
        ("each(i)", "`each` is under `numba.vectorize`"),
        ("HELD[0](i)", "`each` is under `numba.vectorize`"),
        ("whole(a, a)", "`whole` is under `numba.guvectorize`"),
    ],
)
def test_what_would_go_unchecked_is_refused_at_its_line(line, words):
    space = define(
        f"""
        @numba.vectorize
        def each(i): return ROW[i]
        @numba.guvectorize("(n)->(n)")
        def whole(i, out): out[0] = ROW[i[0]]
        HELD = (each,)
        def task(i, n):
            a = np.zeros(n, np.int64)
            {line}
            return a[0]
        """,
        numba=numba,
        np=np,
        ROW=ROW,
        GRID=GRID,
    )
    with pytest.raises(gl.GraphError, match=words) as caught:
        plan_of(space["task"])
    assert caught.value.location.text == line


def test_a_masked_global_is_a_graph_error():
    space = define("def task(i, b): return TABLE[i]", TABLE=np.ma.masked_greater(ROW, 20))
    with pytest.raises(gl.GraphError, match="task uses a masked array"):
        plan_of(space["task"])
