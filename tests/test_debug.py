"""gl.debug."""

import contextlib
import dataclasses
import math
import runpy
import tracemalloc

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from support import ZERO, add_call, assert_equal, define, marked_lines, matmul_call, normal, wide

import gpulab as gl
from gpulab.backends.cpu.debugger import journal


def test_every_assignment_and_turn_of_a_gemm(xp):
    call = matmul_call(128, 128, 96)
    a, b = wide(call.args["a"]), wide(call.args["b"])
    run = gl.debug(call, block=(1, 0))
    assert [step.name for step in run.steps] == ["i", "j", "acc", *["k", "x", "y", "acc"] * 3]
    assert [step.turns for step in run.steps if step.name == "acc"] == [(), (0,), (1,), (2,)]
    for step in run.steps:
        assert step.function == "matmul" and step.line == step.location.line
        assert step.name in step.location.text.split("=")[0] and not step.undefined.any()
        if step.name == "acc" and step.turns:
            depth = 32 * (step.turns[0] + 1)
            np.testing.assert_allclose(step.value, a[64:, :depth] @ b[:depth, :64], atol=1e-4)
    assert run["x"].dtype == ml_dtypes.bfloat16 and run["x"].shape == (64, 32)
    assert (run["i"], run["j"], run["k"], run.first_nan, run.stopped) == (1, 0, 2, None, None)
    assert not gl.to_numpy(call.args["out"]).any()
    assert "acc  float32 64×64" in str(run)


@dataclasses.dataclass(frozen=True)
class Pair:
    low: object
    high: object

    def load(self, scale):
        width = self.high - self.low
        return width * scale


def larger(a, b):
    c = ct.maximum(a, b)
    return c


@ct.function
def first_past(x, limit=2):
    for i in range(5):
        while i >= limit:
            return x + i
    return x


@contextlib.contextmanager
def doubled(x):
    yield 2 * x


def in_python(n):
    sizes = [n, n]
    return sum(sizes)


def varied(scale):
    @gl.kernel
    def kernel(x, more, out, T: ct.Constant[int]):
        i = ct.bid(0)
        index, view, rest = (i, 7), x.tiled_view((T,)), more
        a = view.load((i,))
        dead = ct.load(rest[1], (i,), (T,)) * -1  # noqa: F841
        size = ct.static_eval(in_python(T))  # noqa: F841
        pair = Pair(a, 3 * a)
        b: ct.Tile = pair.load(
            scale,
        )

        def inner(p, q):
            both = larger(p, q)
            return both

        top = ct.reduce(a, 0, inner, -1.0) + ct.reduce(a, 0, lambda p, q: larger(p, q), -1.0)
        parts = tuple(a * n for n in ct.static_iter(range(2)))
        for n in ct.static_iter((10, 20)):
            for _ in range(2):
                b += first_past(a) * n
        with doubled(inner(a, parts[0])) as twice:
            print(twice)
        ct.store(out, index[:1], b + top)

    return kernel


def test_helpers_closures_tuples_and_dead_values(capsys):
    x = np.arange(16, dtype="f4")
    run, a = gl.debug(varied(2.5)[2].bind(x, [x, x + 1], x * 0, 8), block=1), x[8:]
    expected = {
        "index": [1, 7], "dead": -a - 1, "size": 16, "pair.high": 3 * a, "width": 2 * a, "top": 30,
        "parts[1]": a, "b": 5 * a + 60 * (a + 2), "twice": 2 * a, "both": a, "c": a, "n": 20,
        "i": 1, "first_past.i": 2, "parts": [0 * a, a],
    }  # fmt: skip
    for name, value in expected.items():
        np.testing.assert_array_equal(run[name], value, name)
    assert {s.name: s.function for s in run.steps}.items() >= {
        ("width", "load"), ("both", "inner"), ("c", "larger"), ("b", "kernel"),
    }  # fmt: skip
    # A return from two loops deep leaves both.
    sums = [step.turns for step in run.steps if step.name == "b"]
    assert sums == [(), (0, 0), (0, 1), (1, 0), (1, 1)]
    assert [s.turns for s in run.steps if s.function == "first_past"][-2:] == [(1, 1, 1), (1, 1, 2)]
    assert "dead" in run and "sizes" not in run and not capsys.readouterr().out
    with pytest.raises(gl.LaunchError, match=r"`view` \(test_debug.py, line \d+\) has no tile"):
        run["view"]


def test_every_dtype_keeps_its_own():
    names = "bool int8 uint8 uint16 int64 uint64 float16 bfloat16 float64 float8_e4m3fn float8_e5m2"
    names = [*names.split(), "float4_e2m1fn"]
    lines = [f"    as_{n} = a.astype(ct.{n.replace('bool', 'bool_')})" for n in names]
    source = "@gl.kernel\ndef k(x):\n    a = ct.load(x, (0,), (4,))\n" + "\n".join(lines)
    source += (
        "\n    big = ct.full((2,), -1, ct.int64).astype(ct.uint64)\n    tf = a.astype(ct.tfloat32)"
    )
    x = np.array([0, 1, 3, 6], "f4")
    run = gl.debug(define(source)["k"][1].bind(x))
    for name in names:
        assert run[f"as_{name}"].dtype.name == name
        assert run[f"as_{name}"].tolist() == (x > 0 if name == "bool" else x).tolist()
    assert run["big"].tolist() == [2**64 - 1] * 2 and run["tf"].tolist() == x.tolist()
    assert all(step.range for step in run.steps)


@gl.kernel
def ragged(x, out):
    loose = ct.load(x, (ct.bid(0),), (8,))
    zeroed = ct.load(x, (ct.bid(0),), (8,), padding_mode=ZERO).astype(ct.float64)
    ratio = loose / loose
    masked = ct.where(zeroed > 0, ratio, 0)
    total = ct.sum(loose)
    ct.store(out, (ct.bid(0),), masked + total)


def test_undefined_padding_is_marked_and_makes_no_nan(xp):
    run = gl.debug(ragged[2].bind(xp.ones(13, "f4"), xp.zeros(13, "f4")))
    steps, past = {step.name: step for step in run.steps}, [False] * 5 + [True] * 3
    assert run.block == (1,) and run.first_nan is None
    for name in ("loose", "ratio"):
        assert steps[name].undefined.tolist() == past
    assert steps["zeroed"].padding.tolist() == steps["loose"].padding.tolist() == past
    assert not steps["zeroed"].undefined.any() and not steps["masked"].undefined.any()
    assert steps["total"].undefined and steps["ratio"].range == "1, 3× undefined"


@gl.kernel
def roots(x, out):
    v = ct.load(x, (ct.bid(0),), (4,))
    hidden = ct.where(v > 1, ct.log(v - 2), 0)
    dead = ct.sqrt(8 - v)  # noqa: F841
    ct.store(out, (ct.bid(0),), ct.sqrt(v) + hidden)  # <-


@pytest.mark.parametrize(
    ("changes", "block", "name"),
    [
        ({}, 0, None),
        ({9: 9}, 2, "dead"),
        ({5: 9, 14: -1}, 3, "out[…]"),
        ({6: np.nan}, 1, None),
        ({9: np.inf}, 2, "dead"),
    ],
)
def test_the_default_block_and_the_first_nan(changes, block, name):
    x = np.full(16, 4, "f4")
    x[list(changes)] = list(changes.values())
    run = gl.debug(roots[4].bind(x, np.zeros_like(x)))
    assert (run.block, run.first_nan and run.first_nan.name) == ((block,), name)
    assert ("stores no NaN" in str(run)) == (name == "dead")
    if name == "out[…]":
        assert {run.first_nan.line} == marked_lines(roots) and np.isnan(run.first_nan.value[2])
    if 6 in changes:
        assert "x[6] holds nan" in str(run)


@gl.kernel
def in_line(lock, total, flags):
    while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) == 1:
        pass
    before = ct.load(total, (0,), ())
    ct.store(total, (0,), before + 10)
    ct.atomic_xchg(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE)
    ticket = ct.atomic_add(flags, 0, 1)
    while ct.atomic_add(flags, 0, 0) < ct.num_blocks(0) * ct.num_blocks(1):
        pass
    everyone = ct.atomic_add(flags, 0, 0) + 0 * ticket  # noqa: F841


def test_blocks_that_it_waits_for_run_too():
    call = in_line[3, 2].bind(*np.zeros((3, 4), "i4"))
    for block, place in (((0, 0), 0), ((1, 1), 4)):
        run = gl.debug(call, block=block)
        assert (run["before"], run["ticket"], run["everyone"]) == (10 * place, place, 6)
        assert run.stopped is None


@gl.kernel
def counting(x, n):
    v = ct.load(x, (0,), (4096,))
    for _ in range(n):
        v = v + 1
    for _ in range(n):
        v = v * -1
    ct.store(x, (0,), v)


def test_a_long_loop_takes_bounded_memory_and_gives_any_turn(monkeypatch):
    monkeypatch.setattr(journal, "KEPT_BYTES", 2**20)
    x = np.zeros(4096, "f4")
    gl.debug(call := counting[1].bind(x, 1), block=0)
    tracemalloc.start()
    run = gl.debug(call.replace(n=600), block=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 2**20 < 1200 * x.nbytes
    x += 7  # the run has its own copy
    steps = [step for step in run.steps if step.name == "v" and step.turns]
    kept = [step.index in run.history.journal.kept for step in steps]
    assert all(kept[i] for i in (0, 1, 598, 599, 600, 1199)) and not kept[300]
    for turn in (300, 299, 17, 599, 450):
        assert (steps[turn].turns, steps[turn].value[-1]) == ((turn,), turn + 1)
    steps[300].value[:] = 0
    assert steps[300].value[0] == 301 and steps[900].value[0] == -600 and run["v"][0] == 600

    monkeypatch.setattr(journal, "MAX_STEPS", 100)
    run = gl.debug(call.replace(n=600), block=0)
    assert len(run.steps) == 100 and "more than 100 steps" in str(run)


@gl.kernel
def failing(x, hangs):
    v = ct.load(x, (ct.bid(0),), ())
    if v > 1:
        late = v + 1
        while hangs:
            pass
        ct.assert_(late < 0, "too large")


@pytest.mark.parametrize(("hangs", "said"), [(False, "too large"), (True, "never ends")])
def test_a_block_that_fails_keeps_its_steps(hangs, said):
    call = failing[3].bind(np.arange(3, dtype="i4"), hangs)
    run = gl.debug(call)
    assert (run.block, run["late"]) == ((2,), 3) and said in str(run.stopped)
    with pytest.raises(
        KeyError, match=r"Block \(0,\) never reaches test_debug.py, line \d+, which"
    ):
        gl.debug(call, block=0)["late"]


def test_what_is_refused():
    call = matmul_call(128, 192, 32)
    for block in ((2, 0), (0, -1), 1, (0, 0, 1), (), (0.0, 1), "1", (0, 0, 0, 0)):
        with pytest.raises(gl.LaunchError, match=r"from \(0, 0\) to \(1, 2\)"):
            gl.debug(call, block=block)
    run = gl.debug(call, block=[np.int64(1), 2, 0])
    assert run.block == (1, 2)
    said = "matmul never assigns `ac`. Did you mean `acc`. It has `i`, `j`, `acc`, `k`, `x` and `y`"
    with pytest.raises(gl.LaunchError, match=said):
        run["ac"]
    with pytest.raises(gl.LaunchError, match="has no blocks"):
        gl.debug(add_call(0))
    with pytest.raises(gl.LaunchError, match="takes a Call"):
        gl.debug(call.kernel)
    with pytest.raises(gl.CompileError, match=r"support.py, line \d+: tile size 48"):
        gl.debug(call.replace(TM=48))


def test_it_reads_todays_globals_and_changes_no_later_launch(xp):
    space = define(
        """
        SCALE = math.inf
        @gl.kernel
        def kernel(x, SHIFT: ct.Constant[float] = 1.0):
            v = ct.load(x, (0,), (4,)) * SCALE + SHIFT
            ct.store(x, (0,), v)
        """,
        math=math,
    )
    call = space["kernel"][1].bind(x := gl.asarray(normal(4)))
    assert np.isinf(gl.debug(call)["v"]).all()
    space["SCALE"] = 2
    seen = gl.debug(call)["v"]
    call()
    assert_equal(x, seen)


def test_it_runs_the_source_that_the_launch_compiled(tmp_path):
    source = "import cuda.tile as ct\n\ndef kernel(x):\n    v = ct.load(x, (0,), ()) * 2\n"
    (file := tmp_path / "edited.py").write_text(f"{source}    ct.store(x, (0,), v)\n")
    call = gl.kernel(runpy.run_path(str(file))["kernel"])[1].bind(np.ones(1, "f4"))
    call()
    file.write_text(f"# a new line\n{source.replace('* 2', '* 300')}")
    assert gl.debug(call)["v"] == 4
