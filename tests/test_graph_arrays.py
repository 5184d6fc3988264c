"""Tasks that take constant arrays and long lists."""
# ruff: noqa: F811

import re
from operator import add, getitem, mul

import dask
import numpy as np
import pytest
from support import define
from test_graph_engines import engine  # noqa: F401

import gpulab as gl
from gpulab.graphs.functions import costs
from gpulab.graphs.functions.engines import elements, persistent

ROW = np.array([10.0, 20.0, 30.0])
GRID = np.arange(12, dtype="i2").reshape(3, 4)


def cell(grid, i, flags):
    return int(grid[i, -1]) + grid.shape[0] + (100 if flags[i] else 0)


def dot(xs, ys):
    total = 0.0
    for n in range(len(xs)):
        total += xs[n] * ys[n]
    return total


def item(xs, i):
    return xs[i]


def weighted(pairs, options):
    total = 0.0
    for x, weight in pairs[options[0] :]:
        total += x * weight
    return total * options[1]


def test_constant_arrays(engine):
    table = ROW.copy()
    tasks = {
        "i": 1,
        "row": table,
        "next": (add, "i", 1),
        "a": (getitem, "row", "i"),
        "b": (cell, GRID.T, "i", np.array([False, True, False, True])),
        "c": (dot, "row", gl.asarray(ROW[::-1].copy())),
        "d": (dot, np.zeros(0), ROW.astype(">f8")),
    }
    plan = gl.Graph(tasks).compile([*"abcd"], inputs=["i"], engine=engine)
    table[:] = 0  # it was copied
    assert plan.run() == plan.run(trace=True) == [20.0, 113, 1000.0, 0.0]
    assert plan.run({"i": -1}) == [30.0, 115, 1000.0, 0.0]
    assert plan.iterate(2, feed={"i": "next"})[0].tolist() == [20, 30]
    assert len(plan.engines.program.ops) == 3
    for i in (3, -(10**11)):
        with pytest.raises(gl.GraphError, match=r"IndexError: index .* is out of bounds"):
            plan.run({"i": i})


def long_lists(count):
    """Some depend on an input, one is constant, and one mixes types."""
    tasks = {"x": 0.5, "i": 0} | {("v", n): (mul, "x", n + 0.25) for n in range(count)}
    tasks |= {("k", n): (add, "i", n) for n in range(count)}
    floats, ints = ([(name, n) for n in range(count)] for name in "vk")
    return tasks | {
        "floats": floats,
        "dot": (dot, "floats", [1 / (n + 1) for n in range(count)]),
        "mixed": (dot, "floats", [True, 2.5, *ints[2:]]),
        "item": (item, ints, "i"),
        "flag": (item, [(bool, key) for key in ints], "i"),
        "pairs": (weighted, [[key, 0.5] for key in floats], (1, 0.125)),
        "next": (mul, "dot", 1 / count),
    }, ["dot", "mixed", "item", "flag", "pairs"]


@pytest.mark.parametrize("count", [33, 1001])
def test_lists_of_any_length(engine, count):
    tasks, keys = long_lists(count)
    plan = gl.Graph(tasks).compile(keys, inputs=["x", "i"], engine=engine)
    for inputs in ({}, {"x": -3.0, "i": count - 1}, {"i": -2}):
        assert repr(plan.run(inputs)) == repr(list(dask.get(tasks | inputs, keys)))
    assert plan.run(trace=True) == plan.run()
    with pytest.raises(gl.GraphError, match=rf"\(item\).*given \(\(.*, \.\.\.\), {count}\): Index"):
        plan.run({"i": count})
    x, expected = 0.5, []
    for _ in range(50):
        expected.append(total := dot([x * (n + 0.25) for n in range(count)], tasks["dot"][2]))
        x = total * (1 / count)
    assert plan.iterate(50, feed={"x": "next"})[0].tolist() == expected


@pytest.mark.parametrize("count", [33, 300])
def test_each_element_has_its_own_lists(xp, count):
    tasks, keys = long_lists(count)
    plan = gl.Graph(tasks).compile(keys, inputs=["x", "i"])
    assert elements.is_fused(plan.engines.program, plan.engines.wiring) == (count == 33)
    xs, places = np.linspace(0, 1, 700), np.arange(700) % count
    given = {"x": xp.asarray(xs), "i": xp.asarray(places)}
    mapped, stepped = plan.map(given), plan.iterate(3, given, feed={"x": "next"})
    for n in (0, 333, 699):
        inputs = {"x": xs[n], "i": places[n]}
        assert [each[n].item() for each in mapped] == plan.run(inputs)
        alone = plan.iterate(3, inputs, feed={"x": "next"})
        assert [each[:, n].tolist() for each in stepped] == [each.tolist() for each in alone]
    given["i"][555] = -count - 1
    with pytest.raises(gl.GraphError, match=rf"given \(\(.*\), {-count - 1}\): IndexError"):
        plan.map(given)


def test_constant_arrays_in_map(xp):
    plan = gl.Graph({"i": 0, "r": (item, ROW, "i")}).compile("r", inputs=["i"])
    assert plan.map({"i": xp.asarray([2, 0, -2])}).tolist() == [30, 10, 20]
    with pytest.raises(gl.GraphError, match=r"given \(array\(\[10., 20., 30.\]\), 3\): IndexError"):
        plan.map({"i": xp.arange(4)})


def test_a_long_list_inside_a_tuple_beside_an_array():
    def task(pair, row):
        return pair[0][7] + (row * 2.0 + row)[pair[1]]

    assert gl.get({"r": (task, ([0.5] * 50, 1), ROW)}, "r") == 60.5


def test_a_list_is_written_once_for_all_that_take_it():
    tasks = {"x": 1.0, "xs": [(mul, "x", float(n)) for n in range(100)]}
    tasks |= {("r", n): (item, "xs", n) for n in range(100)}
    plan = gl.Graph(tasks).compile([("r", n) for n in range(100)], inputs=["x"])
    assert plan.run({"x": 2.0}) == [2.0 * n for n in range(100)]
    assert len(plan.dag) < 240


@pytest.mark.parametrize(
    ("line", "given", "words"),
    [
        ("xs[0] = 1.0", ROW, "can't be changed"),
        ("xs += 1.0", ROW, "can't be changed"),
        ("xs.fill(0.0)", ROW, "can't be changed"),
        ("xs.flat[0] = 0.0", ROW, "can't be changed"),
        ("xs[0] = 1.0", [0.5] * 40, "can't be changed"),
        ("xs = (xs + xs)[1:]", [0.5] * 40, "a long list takes no operator"),
        ("xs = xs[1:] * 2", [0.5] * 40, "a long list takes no operator"),
        ("if xs: return 0.0", [0.5] * 40, "no truth value"),
        ("xs = operator.eq(xs, xs)", [0.5] * 40, "a long list takes no operator"),
    ],
)
def test_what_an_array_would_do_differently_is_refused_at_its_line(line, given, words):
    line = line.replace("xs = ", "ys = ")
    space = define(
        f"import operator\ndef task(xs):\n    {line}\n    return {'ys' if 'ys' in line else 'xs'}[0]"
    )
    with pytest.raises(gl.GraphError, match=words) as caught:
        gl.get({"r": (space["task"], given)}, "r")
    assert caught.value.location.text == line


def test_bad_arrays_are_refused():
    for tasks, words in [
        ({"r": (item, np.ma.masked_greater(ROW, 20), 0)}, "'r'.*masked values"),
        ({"r": (item, ROW.astype(complex), 0)}, "can't take an array of complex128"),
        ({"r": (item, ROW.astype(object), 0)}, "can't take an array of object"),
        ({"r": (item, ROW.view(np.recarray), 0)}, "the recarray for a plain array"),
        ({"r": (add, [0.5] * 40, [0.5] * 40)}, r"\(add\).*a long list takes no operator"),
        ({"r": [1.0, ROW]}, "'r' holds an array"),
        ({"r": (getitem, ROW, slice(2))}, "Slice it inside the task"),
        ({"r": (item, [[1.0], [1.0, 2.0]] * 12, 0)}, "37 numbers.*equally long"),
    ]:
        with pytest.raises(gl.GraphError, match=words):
            gl.Graph(tasks).compile("r")
    graph = gl.Graph({"x": 1.0, "row": ROW, "r": (item, "row", 0)})
    with pytest.raises(gl.GraphError, match=r"'row'.*is a ndarray"):
        graph.compile("r", inputs=["row"])
    with pytest.raises(gl.GraphError, match="`feed` gives 'x' a list"):
        graph.compile("r").iterate(2, feed={"x": ["r"]})
    with pytest.raises(gl.GraphError, match="'row' would feed it an array"):
        graph.compile("r", inputs=["x"]).iterate(2, feed={"x": "row"})
    assert gl.get({"r": (item, np.ma.array(ROW), 1)}, "r") == 20


def test_a_constant_tensor_keeps_its_meaning(xp):
    torch, place = pytest.importorskip("torch"), "cpu" if xp is np else "cuda"
    negated = torch.tensor([1 + 2j, 3 + 4j], dtype=torch.complex128, device=place).conj().imag
    assert gl.get({"r": (item, negated, 1)}, "r") == -4
    with pytest.raises(gl.GraphError, match="gradient"):
        gl.get({"r": (item, torch.ones(2, requires_grad=True), 1)}, "r")


def test_the_kernels_compile_with_no_gpu():
    tasks, keys = long_lists(33)
    engines = gl.Graph(tasks).compile(keys, inputs=["x", "i"]).engines
    schedule = persistent.Schedule(engines.program, engines.wiring, costs.DATAFLOW)
    assert schedule.build("sm_90", traced=False).cubin.startswith(b"\x7fELF")
    assert elements.build(engines.program, engines.wiring, "sm_90").cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("body", "given", "ending"),
    [
        ("xs.append(1.0)", [1.0, 2.0], "'append' .* as a tuple, .* is no array."),
        ("[x for x in xs[0]]", ([1.0, 2],), "as a tuple, .* to have one type."),
        ("xs.append(1.0)", (1.0, 2.0), r"'append' of type UniTuple\(float64 x 2\)"),
        ("missing", [1.0, 2.0], "`missing` is not defined."),
    ],
)
def test_an_error_says_that_a_short_list_is_a_tuple(body, given, ending):
    task = define(f"def task(xs):\n    {body}\n    return 1")["task"]
    with pytest.raises(gl.GraphError) as caught:
        gl.get({"r": (task, given)}, "r", engine="cpu")
    assert re.search(f"{ending}$", caught.value.message) and caught.value.line == 2
