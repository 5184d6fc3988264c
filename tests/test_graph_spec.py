"""Dask's spec in all its forms, and what a graph of functions refuses."""

import functools
import math
import operator
import re
import sys
from operator import add, getitem, mul
from pathlib import Path

import dask
import dask.array as da
import graph_shapes as shapes
import numpy as np
import pytest
from dask._task_spec import Alias, DataNode, List, Task, TaskRef, Tuple
from dask.utils import apply
from support import define

import gpulab as gl
from gpulab.graphs.functions import lowering, spec


def inc(x, by=1):
    return x + by


def scaled(x, by=2.0, *, shift, sign=-1):
    return sign * x * by + shift


def pair(x):
    return x * 2, (x > 1, int(x))


def dot(xs, ys):
    total = 0.0
    for n in range(len(xs)):
        total += xs[n] * ys[n]
    return total


FORMS = {
    "tuples": {"x": 1.0, "y": (inc, "x"), "out": (mul, "y", 10.0)},
    "nested": {"x": 1.0, "out": (add, (inc, (inc, "x")), (mul, "x", 2.5))},
    "data only": {"out": (1.5, True, [2])},
    "aliases": {"x": 2.0, "y": "x", "z": Alias("z", "y"), "out": ["z", (inc, "z"), ("x", 7)]},
    "an int key captures an argument": {1: 40.0, "out": (add, 1, 2.0)},
    "tuple keys": {("a", 0): 1.0, ("a", 1): (inc, ("a", 0)), "out": (add, ("a", 0), ("a", 1))},
    "nodes": {
        "x": DataNode("x", 1.0),
        "y": Task("y", inc, TaskRef("x"), by=Task(None, inc, TaskRef("x"))),
        "out": Task("out", dot, List(TaskRef("x"), TaskRef("y")), Tuple(2.0, TaskRef("y"))),
    },
    "a node's data is no key": {1: 40.0, "out": Task("out", add, 1.0, 2.0)},
    "apply": {"x": 1.0, "out": (apply, inc, ["x"], (dict, [["by", (inc, "x")]]))},
    "keyword-only": {"out": Task("out", scaled, 1.5, shift=0.25)},
    "more math": {
        "out": [(math.gcd, -4, 6), (math.fmod, -7.0, 2.0), (math.factorial, 20), (math.isqrt, 2**62 - 1)]
    },
    "partial": {"x": 1.0, "out": (functools.partial(inc, by=3.0), "x")},
    "tuples as values": {"t": (pair, 2.5), "out": ["t", (getitem, (getitem, "t", 1), -1), (len, "t")]},
    "ints stay ints": {"n": 2**60, "out": [(inc, "n"), (operator.floordiv, -7, 2), (operator.lt, 1, 2)]},
    "math": {"x": 6.25, "out": [(math.sqrt, "x"), (math.floor, "x"), (abs, -3), (round, 2.5)]},
    "reductions": {
        "l": [float(n % 17) for n in range(38)],
        "out": [(sum, "l"), (min, "l"), (max, "l"), (sum, []), (sum, [True, True]), (max, [3])],
    },
    "more reductions": {"out": [(any, [0.0, 2.0]), (all, [0.0, 2.0]), (math.prod, [2.0, 4.0])]},
    "numpy scalars": {"x": np.float64(1.5), "out": (float, (inc, "x"))},
}  # fmt: skip


@pytest.fixture(params=["cpu", pytest.param("persistent", marks=pytest.mark.gpu)])
def engine(request):
    return request.param


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_dasks_answer_and_types(form, engine):
    assert repr(gl.get(FORMS[form], "out", engine=engine)) == repr(dask.get(FORMS[form], "out"))


def test_keys_nest_as_in_dask():
    tasks, keys = FORMS["tuples"], ["x", ["y", ["out"]], []]
    assert gl.get(tasks, keys) == dask.get(tasks, keys)
    assert gl.Graph(tasks).compile(keys).run() == [1.0, [2.0, [20.0]], []]
    assert gl.Graph(tasks).compile().run() == [20.0]


def test_delayed(xp):
    a = dask.delayed(inc)(1.0, by=2.0)
    doubled, rest = dask.delayed(pair, nout=2)(a)
    total = dask.delayed(sum)([a, 3.0 - a, doubled, dask.delayed(4.0)])
    jobs = total, dask.delayed([a, (a, 2)]), rest[1]
    assert dask.compute(*jobs, scheduler=gl.get) == dask.compute(*jobs, scheduler="sync")
    assert total.compute(scheduler=gl.get, num_workers=2) == 13.0
    assert gl.Graph(total).compile().run() == 13.0


def test_fused_tasks():
    inner = Task("y", inc, TaskRef("x")), Task("z", mul, TaskRef("y"), TaskRef("y"))
    tasks = {"x": DataNode("x", 2.0), "z": Task.fuse(*inner)}
    assert gl.get(tasks, "z") == 9.0
    assert gl.Graph(tasks).dependencies == {"x": set(), "z": {"x"}}


def test_cfuncs_and_helpers(engine):
    space = define("""
        SCALE = 2.0
        @gl.cfunc("float32(float32, int32)")
        def narrow(x, n): return x * n
        def helper(x): return SCALE * x
        def task(x): return helper(x) + narrow(x, 2)
    """)
    graph = gl.Graph({"a": (space["narrow"], 0.1, 3), "b": (space["task"], 1.5)})
    plan = graph.compile(["a", "b"], engine=engine)
    space["SCALE"] = 4.0
    assert plan.run() == plan.run(trace=True) == [space["narrow"](0.1, 3), 6.0]
    assert graph.compile("b", engine=engine).run() == 9.0


def test_only_what_is_needed_is_read():
    tasks = {"x": 1.0, "y": (inc, "x"), "bad": (print, "nothing"), "a": "b", "b": "a"}
    plan = gl.Graph(tasks).compile("y")
    assert plan.run(trace=True) == 2.0
    assert plan.trace.keys == ["y"]


def test_dependencies_and_the_keys_of_inner_tasks():
    graph = gl.Graph(FORMS["nested"])
    assert graph.dependencies == {"x": set(), "out": {"x"}}
    assert sorted(map(repr, graph.compile("out").dag.keys)) == [
        "'out'",
        "'out'/1",
        "'out'/2",
        "'out'/3",
    ]


def test_a_long_chain_needs_no_recursion():
    tasks, keys = shapes.chain(50 * sys.getrecursionlimit())
    x = 1.0
    for _ in range(len(tasks) // 2):
        x = (x + 0.25) * 0.999
    assert gl.get(tasks, keys[0]) == x


def test_lambdas_of_one_loop_are_compiled_once():
    tasks = {("k", n): (lambda x: x / 4, n + 0.5) for n in range(1000)}
    plan = gl.Graph(tasks).compile()
    assert len(plan.engines.program.ops) == 1
    assert plan.run() == [(n + 0.5) / 4 for n in range(1000)]


def nested(depth):
    task = 1.0
    for _ in range(depth):
        task = (inc, task)
    return task


def closure(n):
    return lambda: n


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ({"out": (inc, "a"), "a": (inc, "b"), "b": (inc, "a")}, "cycle: 'a' -> 'b' -> 'a'"),
        ({"out": "out"}, "cycle: 'out' -> 'out'"),
        ({"out": 0} | {n: (inc, (n + 1) % 5000) for n in range(5000)}, r"\(4,988 more\)"),
        ({}, "no key 'out'"),
        ({"out": (inc, "typo")}, "'out'.*'typo' is no key"),
        ({"out": (inc, ("a", 3))}, "'out'.*'a' is no key"),
        ({"out": Task("out", inc, TaskRef("gone"))}, "no key 'gone', which 'out' needs"),
        ({"out": (inc, 1.0, 2.0, 3.0)}, r"'out' \(inc\).*given 3 arguments"),
        ({"out": (inc,)}, "given 0 arguments.*'x'"),
        ({"out": (add, 1.0)}, r"'out' \(add\).*given 1 argument"),
        ({"out": Task("out", inc, 1.0, to=2.0)}, "unexpected keyword argument 'to'"),
        ({"out": Task("out", inc, 1.0, **{"a=print()": 2.0})}, "name of a keyword"),
        ({"out": (inc, 2**64)}, "doesn't fit in 64 bits"),
        ({"out": (inc, np.ones(3))}, "it returns array"),
        ({"out": (inc, None)}, "is a NoneType"),
        ({"out": (str, 1)}, r"'out' \(str\).*returns"),
        ({"out": (lambda: None,)}, "returns nothing"),
        ({"out": (sorted, 1.0)}, r"'out' \(sorted\) can't be compiled"),
        ({"out": (min, [])}, "at least one item"),
        ({"out": (getitem, [1.0], 4)}, "4 is no index into 1"),
        ({"out": (lambda *xs: xs[0], *[1.0] * 40)}, "40 numbers.*may take 32"),
        ({"out": 0, 5000: 0.5} | {n: [n + 1] for n in range(5000)}, "nested too deep"),
        ({"out": nested(5000)}, "nested more than 100 deep"),
        ({"out": [(closure(n),) for n in range(300)]}, "more than 256 different functions"),
    ],
)
def test_bad_graphs_are_refused(tasks, words):
    with pytest.raises(gl.GraphError, match=words):
        gl.Graph(tasks).compile("out")


def test_a_task_that_cannot_compile_is_named_with_its_line():
    space = define("""
        def helper(x):
            y = x + 1
            return open(y)
        def task(x): return helper(x)
    """)
    with pytest.raises(gl.GraphError, match=r"(?s)'k' \(task\).*return open\(y\)") as caught:
        gl.get({"k": (space["task"], 1.0)}, "k")
    assert caught.value.line == 4


def test_sizes_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(spec, "MAX_TASKS", 10)
    monkeypatch.setattr(lowering, "MAX_TASKS", 10)
    with pytest.raises(gl.GraphError, match="21 keys, and the limit is 10"):
        gl.Graph(shapes.chain(20)[0])
    with pytest.raises(gl.GraphError, match="may have 10 tasks"):
        gl.get({"out": nested(20)}, "out")


def test_bad_options_and_inputs_are_refused():
    graph = gl.Graph({"x": 1.0, "n": 1, "t": (1.5, 2.5), "y": (inc, "x"), "m": (inc, "n")})
    plan = graph.compile(["y", "m"], inputs=["x", "n", "t"])
    for attempt, words in [
        (lambda: gl.Graph([1]), "not a list"),
        (lambda: graph.compile({"y"}), "is no key"),
        (lambda: graph.compile("y", engine="gpu"), "Unknown engine"),
        (lambda: graph.compile("y", timeout_s=0), "positive"),
        (lambda: graph.compile("y", inputs="x"), "list of keys"),
        (lambda: graph.compile("y", inputs=["q"]), "no key 'q'"),
        (lambda: graph.compile("y", inputs=["y"]), "not a task"),
        (lambda: plan.run([2.0]), "must be a dict"),
        (lambda: plan.run({"y": 2.0}), "no such input"),
        (lambda: plan.run({"n": 2.5}), "type int.*2.5"),
        (lambda: plan.run({"n": 2**63}), "doesn't fit"),
        (lambda: plan.run({"x": "2"}), "type float"),
        (lambda: plan.run({"x": 10**400}), "too large"),
        (lambda: plan.run({"x": np.ones(2)}), "plan.map takes arrays"),
        (lambda: plan.run({"t": 1.0}), "holds 2 values"),
        (lambda: plan.map({"x": 1.0}), "at least one input"),
        (lambda: plan.map({"n": np.ones(2)}), "type int.*float64"),
        (lambda: plan.map({"x": np.ones(2), "n": np.ones(3, int)}), "don't broadcast"),
        (lambda: plan.iterate(-1, feed={}), "0 or more"),
        (lambda: plan.iterate(1.5, feed={}), "must be an int"),
        (lambda: plan.iterate(10**12, feed={}), "the limit is"),
        (lambda: plan.iterate(2, feed={"n": "y"}), "type int.*type float"),
        (lambda: plan.iterate(2, feed={"y": "x"}), "no such input, but 'x' is one"),
        (lambda: plan.iterate(2, feed={"y": "y"}), "no such input. Name it"),
        (lambda: plan.iterate(2, feed={"x": np.ones(2)}), "gives 'x' a ndarray. Give one key.$"),
        (lambda: plan.iterate(2, feed={"x": ("y", [])}), "gives 'x' a tuple. Give one key.$"),
        (lambda: plan.iterate(2, feed={"x": "q"}), "no key 'q'"),
    ]:
        with pytest.raises(gl.GraphError, match=words):
            attempt()
    assert plan.run() == [2.0, 2]
    for engine in ("persistent", "cuda-graph"):
        with pytest.raises(gl.DeviceError, match=engine):
            graph.compile("y", engine=engine)


def test_the_manuals_examples_run(xp):
    page = (Path(__file__).parents[1] / "docs" / "graphs.md").read_text("utf-8")
    assert define("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))["b"][0] == 2


def test_errors_name_what_the_user_wrote():
    x = dask.delayed(1.0)
    y = dask.delayed(inc)(x)
    plan = gl.Graph(y).compile(inputs=[x.key])
    for attempt, words in [
        (lambda: gl.get({"r": (np.mean, [1.0, 2.0])}, "r"), r"numpy.mean` for \(a list of 2\)"),
        (lambda: gl.get({"r": (da.sum, 1.0)}, "r"), "dask.array"),
        (lambda: gl.get({"r": (inc, da.ones(3))}, "r"), "Dask array"),
        (lambda: gl.get({"r": (inc, inc)}, "r"), "<function inc> is a function"),
        (lambda: gl.get({"r": (math.gcd, 1.5, 2)}, "r"), r"math.gcd` for \(float, int\)"),
        (lambda: gl.get({"r": (operator.lshift, 1.5, 2)}, "r"), r"for \(float, int\)"),
        (lambda: gl.get({"r": (dask.delayed(inc), 1.0)}, "r"), "function is a Delayed"),
        (lambda: gl.Graph(da.ones(4, chunks=2).sum()).compile(), "dask.array"),
        (lambda: da.ones(4, chunks=2).sum().compute(scheduler=gl.get), "dask.array"),
        (lambda: gl.Graph(y).compile(inputs=[x]), r"Delayed is no key. Give its `.key`"),
        (lambda: gl.Graph(y).compile(inputs=x), "Delayed is no key"),
        (lambda: gl.Graph(y).compile(y), "Delayed is no key"),
        (lambda: plan.run({x: 2.0}), "Delayed is no key"),
        (lambda: plan.run({x.key: y}), "Delayed has no value"),
        (lambda: plan.map({x.key: da.ones(3)}), "Dask array has no value"),
        (lambda: plan.iterate(2, feed={x.key: y}), "Delayed is no key"),
    ]:
        with pytest.raises(gl.GraphError, match=words) as caught:
            attempt()
        assert not re.search("0x|UniTuple|Dispatcher|DelayedLeaf", str(caught.value))


def test_masks_are_refused_unless_they_hide_nothing():
    plan = gl.Graph({"x": 1.0, "y": (inc, "x")}).compile("y", inputs=["x"])
    data = np.ma.masked_equal([1.0, -999.0], -999)
    for attempt in (
        lambda: plan.map({"x": data}),
        lambda: plan.map({"x": list(data)}),
        lambda: plan.run({"x": data[1]}),
        lambda: plan.iterate(2, {"x": data[1]}, feed={}),
        lambda: gl.get({"y": (inc, data[1])}, "y"),
        lambda: gl.Graph({"x": data[1]}).compile("x", inputs=["x"]),
    ):
        with pytest.raises(gl.GraphError, match="masked values"):
            attempt()
    assert plan.map({"x": data[:1]}).tolist() == [2.0]


def test_tensors_keep_their_meaning_in_map(xp):
    torch, place = pytest.importorskip("torch"), "cpu" if xp is np else "cuda"
    plan = gl.Graph({"x": 1.0, "y": (inc, "x")}).compile("y", inputs=["x"])
    z = torch.tensor([1 + 2j, 3 + 4j], device=place).conj()
    assert z.imag.is_neg()
    assert torch.equal(plan.map({"x": z.imag}), z.imag.double() + 1)
    for given, words in [(z, "complex"), (z.real.clone().requires_grad_(), "gradient")]:
        with pytest.raises(gl.GraphError, match=words):
            plan.map({"x": given})
