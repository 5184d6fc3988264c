"""Tasks' code comes from the cache on disk only where a new compile would give the same."""

import math
import os
import subprocess
import sys
import types

import numpy as np
import pytest
from support import define

import gpulab as gl
from gpulab import cache
from gpulab.callbacks import identities, numba_internals
from gpulab.callbacks.python_code import PythonCode
from gpulab.graphs.functions import batch_code, lowering, ops
from gpulab.graphs.functions.engines import elements


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    """Another test may have extended Numba, which turns the cache off."""
    monkeypatch.setattr(numba_internals, "is_extended", lambda _: False)


def identity_of(source, **names):
    return identities.identity(PythonCode(define(source, math=math, np=np, **names)["task"]))


def module_with(**names):
    module = types.ModuleType("settings")
    vars(module).update(names, __file__="settings.py")
    return module


def test_all_that_shapes_a_function_is_in_its_identity():
    uses_g = "def task(x): return x + G"
    values = [1, 1.0, True, np.float32(1), 0.0, -0.0, math.nan, -math.nan, (1,), ((1,),), "1", 1j]
    values += [np.zeros(2000), np.eye(1, 2000, 1000)[0], np.zeros((1, 2000)), np.zeros(2000, int)]
    values += [math.sin, np.sin, math.cos, np.float32, np.float64, np.sum, math, np]
    values += [module_with(G=1), module_with(G=2)]
    found = [identity_of(uses_g.replace("G", "G, G.G"), G=value) for value in values]
    sources = [
        "def task(x): return x + 1",
        "def task(x): return x + 2",
        "def task(x): return x - 1",
        "def task(x, y=1): return x + y",
        "def task(x, y=2): return x + y",
        "def task(x, *, y=1): return x + y",
        "def task(x, *, y=2): return x + y",
        "def task(x): return math.sin(x)",
        "def task(x): return math.cos(x)",
        "def task(x): return abs(x)",
        "abs = round\ndef task(x): return abs(x)",
        "def task(x): return (lambda y: y + 1)(x)",
        "def task(x): return (lambda y: y + 2)(x)",
        "def f(x): return 1\ndef task(x): return f(x)",
        "def f(x): return 2\ndef task(x): return f(x)",
        "task = (lambda n: lambda x: n)(1)",
        "task = (lambda n: lambda x: n)(2)",
        "f = gl.cfunc('float32(float32)')(lambda x: x)\ndef task(x): return f(x)",
        "f = gl.cfunc('float64(float64)')(lambda x: x)\ndef task(x): return f(x)",
    ]
    found += map(identity_of, sources)
    assert None not in found
    assert len(set(found)) == len(found)
    assert identity_of("\n\n# moved\n" + sources[0]) == identity_of(sources[0])


def test_a_patched_library_is_seen_and_what_is_unknown_has_no_identity(monkeypatch):
    before = identity_of("def task(x): return math.pi")
    monkeypatch.setattr(math, "pi", 3.0)
    assert identity_of("def task(x): return math.pi") not in (before, None)
    for value in (os, os.getpid, object(), np.zeros(1, "O"), types.SimpleNamespace(a=1)):
        assert identity_of("def task(x): return G", G=value) is None


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The functions that Numba is given. Each new plan finds none that this process has compiled."""
    monkeypatch.setenv("GPULAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ops, "op_of", ops.TaskOp)
    names, original = [], PythonCode.return_type
    counted = lambda code, kinds: names.append(code.name) or original(code, kinds)
    monkeypatch.setattr(PythonCode, "return_type", counted)
    return names


def answer(source, x=1, **names):
    return gl.get({"r": (define(source, np=np, **names)["task"], x)}, "r", engine="cpu")


def test_code_from_the_cache_keeps_its_types_and_guards(compiles):
    source, table = "def task(i): return TABLE[i], (i > 0, i)", np.arange(3.0)
    assert [repr(answer(source, TABLE=table)) for _ in range(2)] == ["(1.0, (True, 1))"] * 2
    with pytest.raises(gl.GraphError, match="IndexError") as caught:
        answer("\n\n" + source, 10**11, TABLE=table)
    assert (caught.value.line, len(compiles)) == (3, 1)
    table[1] = 7
    assert (answer(source, TABLE=table)[0], len(compiles)) == (7, 2)
    for entry in cache.folder().glob("numba/*"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert (answer(source, TABLE=table)[0], len(compiles)) == (7, 3)


@pytest.mark.parametrize(
    "source",
    [
        "def task(n): return 7 if n == 0 else task(n - 1)",
        "def task(n): return LARGE[n]",
        "def task(n):\n    print('n is', n, (n, n))\n    return 7",
    ],
)
def test_code_that_holds_an_address_is_not_kept(compiles, source):
    large = np.full(200_000, 7)
    assert [answer(source, LARGE=large) for _ in range(2)] == [7, 7]
    assert len(compiles) == 2


def test_the_gpus_code_is_kept_too(compiles, monkeypatch):
    def cubin(gain):
        task = define("def task(x): return GAIN * x", GAIN=gain)["task"]
        engines = gl.Graph({"x": 1.0, "r": (task, "x")}).compile("r", inputs=["x"]).engines
        return elements.build(engines.program, engines.wiring, "sm_90").cubin

    first = cubin(2.5)
    assert cubin(3.5) != first
    monkeypatch.delattr(ops.TaskOp, "ltoir")
    assert cubin(2.5) == first


def test_a_program_for_the_gpu_gets_no_loops_for_the_cpu(compiles, monkeypatch):
    tasks = {"r": (define("def task(x): return x + 1, x > 0")["task"], 1.0)}
    with monkeypatch.context() as patch:
        patch.delattr(batch_code, "written")
        program = lowering.lower(tasks, ["r"], [], 1.0, {})
        assert program.ops[0].ltoir("op_0", "sm_90")
    assert gl.get(tasks, "r", engine="cpu") == (2, True)  # its types are in the cache, and no code


def test_a_frozen_module_and_array_reach_a_task_with_keyword_only_parameters():
    helpers, table = module_with(twice=define("def twice(x): return 2 * x")["twice"]), np.ones(1)
    source = "def task(x, *, by=1): return H.twice(x) + by + T[0]"
    task = define(source, H=helpers, T=table)["task"]
    graph = gl.Graph({"x": 1.0, "r": (task, "x"), "next": (task, 5)})
    plan = graph.compile("r", inputs=["x"])
    table[0] = 100  # the feed's task is compiled after this, with the plan's globals
    assert plan.iterate(2, feed={"x": "next"}).tolist() == [4, 26]


SOURCE = """
import math, numpy as np, gpulab as gl

def spread(x, n):
    return np.arange(n).sum() + math.gamma(x) + x**n % 7

def answer():
    tasks = {"x": 3.0, "a": (spread, "x", 4), "b": (round, (math.hypot, "a", "x"), 2)}
    return gl.Graph(tasks).compile("b").run()
"""
AGAIN = """
import numba.extending
from gpulab.callbacks.identities import identity
from gpulab.callbacks.python_code import PythonCode

del PythonCode.return_type
assert gl.get({"r": (math.hypot, 3.0, 4.0)}, "r") == 5  # before Numba has loaded its runtime
print(answer())
numba.extending.overload(math.ulp)(lambda x: lambda x: 0.0)
assert identity(math.sin) is None
"""


def test_a_new_process_compiles_nothing_until_it_extends_numba(tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "op_of", ops.TaskOp)
    expected = define(SOURCE)["answer"]()
    (script := tmp_path / "again.py").write_text(SOURCE + AGAIN)
    printed = subprocess.check_output([sys.executable, script])
    assert float(printed) == expected == round(math.hypot(12, 3), 2)
