"""gl.sweep finds the smallest size at which a kernel is wrong."""

import os
import subprocess
import sys
from pathlib import Path

import cuda.tile as ct
import numpy as np
import pytest
from support import ZERO, add_call, cover, cover_2d, matmul, normal

import gpulab as gl
from gpulab.examples import softmax, stencil


@gl.kernel
def drops_the_tail(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(a.shape[1] // TK):
        x = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO)
        acc = ct.mma(x, ct.load(b, (k, j), (TK, TN), padding_mode=ZERO), acc)
    ct.store(out, (i, j), acc)


@gl.kernel
def wrong_from(x, out, limit, T: ct.Constant[int]):
    places = ct.bid(0) * T + ct.arange(T, dtype=ct.int32)
    ct.scatter(out, places, ct.gather(x, places) + (places >= limit))


def products(kernel):
    def make(m, k):
        a, b = gl.asarray(normal(m, k)), gl.asarray(normal(k, 16, seed=1))
        return kernel[cover_2d].bind(a, b, gl.xp.zeros((m, 16), "f4"), 32, 16, 64)

    return make


def product(args):
    return {"out": args["a"] @ args["b"]}


def copies(n, limit=2**30):
    return wrong_from[cover].bind(gl.asarray(normal(n)), gl.xp.zeros(n, "f4"), limit, T=128)


def same(args):
    return {"out": args["x"]}


def tried(report, name):
    return {trial.sizes[name] for trial in report.trials}


def test_a_dropped_tail_passes_at_4096_and_fails_at_4128(xp):
    sizes = {"m": (1, 300), "k": range(4096, 5000, 32)}
    report = gl.sweep(products(drops_the_tail), sizes=sizes, expect=product)
    assert not report and not report.ok
    assert report.smallest_failure == {"m": 1, "k": 4128}
    assert report.verdict == "Fails at m=1, k=4128 (passes at k=4096)"
    assert [finding.kind for finding in report.failure.report.findings] == ["mismatch"]


def test_where_the_least_size_fails_it_says_which_is_at_fault(xp):
    report = gl.sweep(products(drops_the_tail), {"m": (1, 300), "k": (1, 5000)}, expect=product)
    assert report.verdict == "Fails at m=1, k=1 (passes at k=64)"


def test_a_right_kernel_is_tried_at_each_edge(xp):
    sizes = {"m": (1, 300), "k": (1, 1000)}
    report = gl.sweep(products(matmul), sizes=sizes, expect=product, trials=60, seconds=300)
    assert report and report.smallest_failure is None
    assert report.tiles == {"m": (32,), "k": (64,)}
    assert tried(report, "m") >= {1, 2, 15, 16, 17, 31, 32, 33, 48, 64, 65, 288, 289, 300}
    assert tried(report, "k") >= {1, 16, 63, 64, 65, 80, 127, 128, 129, 960, 961, 1000}
    assert len(report.trials) == 60
    assert str(report).startswith("No findings at 60 sizes: m=1 to 300, k=1 to 1000")


def test_a_kernel_for_multiples_passes_on_them():
    sizes = {"m": 40, "k": range(512, 0, -64)}
    report = gl.sweep(products(drops_the_tail), sizes=sizes, expect=product)
    assert report.verdict == "No findings at 8 sizes: m=40, k=64 to 512"
    assert not gl.sweep(products(drops_the_tail), {"m": [40], "k": np.array([96])}, expect=product)


@pytest.mark.parametrize("limit", [0, 128, 777, 4999])
def test_it_shrinks_to_a_size_that_is_no_edge(limit):
    report = gl.sweep(lambda n: copies(n, limit), {"n": (1, 5000)}, expect=same)
    assert report.smallest_failure == {"n": limit + 1}
    assert report.tiles == {"n": (128,)}


def test_sizes_that_only_fail_together_shrink_together():
    def make(m, n):
        return copies(m + n, 0 if m > 50 and n > 3 * m else 2**30)

    report = gl.sweep(make, {"m": (1, 300), "n": (1, 1000)}, expect=same)
    assert report.smallest_failure == {"m": 51, "n": 154}


def test_edges_follow_how_a_size_reaches_its_axis():
    def make(n):
        return stencil.bind(normal(5, 2 * n + 6), np.zeros((3, 2 * n + 4), "f4")).replace(TN=128)

    report = gl.sweep(make, {"n": (1, 5000)}, trials=30)
    assert tried(report, "n") >= {61, 62, 63, 125, 126, 127}  # `out` is 128 and 256 wide
    assert "gl.sweep takes that as `expect`" in str(report)


def test_constants_may_follow_the_sizes():
    def make(n):
        call = softmax.bind(normal(2, n), np.zeros((2, n), "f4"))
        return call.replace(N=min(call.args["N"], 256))

    report = gl.sweep(make, {"n": (100, 400)})
    assert report.verdict == "Fails at n=257 (passes at n=256)"
    assert report.failure.report.findings[0].kind == "unwritten"


def test_the_seed_decides_the_other_sizes():
    run = lambda seed: tried(gl.sweep(copies, {"n": (1, 9000)}, trials=12, seed=seed), "n")
    assert run(0) == run(0) != run(1)


def test_the_work_is_bounded():
    asked = []

    def make(m, n):
        asked.append(m * n)
        return copies(m * n)

    report = gl.sweep(make, {"m": (1, 10**9), "n": (1, 10**9)}, trials=5)
    assert report.ok and len(report.trials) == 5
    assert max(asked) <= 2**26
    assert "over 67,108,864 elements were left out" in str(report)
    hurried = gl.sweep(copies, {"n": (1, 5000)}, seconds=1e-9)
    assert len(hurried.trials) == 1
    assert "largest were left out. Raise `seconds`." in repr(hurried)
    cut = gl.sweep(lambda n: copies(n, 777), {"n": (1, 5000)}, expect=same, trials=4)
    assert cut.smallest_failure["n"] > 778 and len(cut.trials) <= 8
    assert "A smaller size may fail too" in str(cut)


def test_a_make_that_raises_is_a_failure_at_its_line():
    def make(n):
        assert n % 16 == 0, "whole rows only"
        return copies(n)

    report = gl.sweep(make, {"n": (16, 100)})
    assert report.smallest_failure == {"n": 17}
    assert isinstance(report.failure.error, AssertionError)
    line = make.__code__.co_firstlineno + 1
    assert f"`make` raised (test_sweep.py, line {line}): AssertionError: whole rows" in str(report)
    assert "give those as a range or a list" in str(report)


def test_a_failure_that_is_met_while_looking_for_the_tiles_counts():
    report = gl.sweep(lambda n: copies(n) if n != 47 else 1 / 0, {"n": (1, 5000)}, trials=5)
    assert report.smallest_failure == {"n": 47}


def test_a_size_that_doesnt_compile_or_that_asserts_is_a_failure():
    report = gl.sweep(lambda n: add_call(n, T=n), {"n": (1, 64)})
    assert report.smallest_failure == {"n": 3}
    assert "CompileError (support.py, line" in repr(report) and "power of two" in repr(report)

    @gl.kernel
    def short(x):
        ct.assert_(x.shape[0] < 50)

    report = gl.sweep(lambda n: short[1].bind(np.zeros(n, "f4")), {"n": (1, 99)})
    assert report.smallest_failure == {"n": 50}


def test_checks_options_reach_each_trial():
    sweep = lambda **given: gl.sweep(lambda n: copies(n, 3), {"n": [2, 5]}, expect=same, **given)
    assert not sweep()
    assert sweep(atol=1.5) and sweep(ignore="mismatch") and sweep(ignore=iter(["mismatch"]))


def test_pytorchs_tensors(xp):
    torch = pytest.importorskip("torch")

    def make(n):
        x = torch.arange(n, dtype=torch.float32, device="cpu" if xp is np else "cuda")
        return wrong_from[cover].bind(x, torch.empty_like(x), 200, T=128)

    assert gl.sweep(make, {"n": (1, 1000)}, expect=same).smallest_failure == {"n": 201}


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"sizes": {}}, "`sizes` maps each name"),
     ({"sizes": [(1, 5)]}, "`sizes` maps each name"),
     ({"sizes": {"n": (5, 1)}}, "holds no size"),
     ({"sizes": {"n": (1, 1e3)}}, "in whole numbers"),
     ({"sizes": {"n": "12"}}, "in whole numbers"),
     ({"sizes": {"n": (-1, 5)}}, "between 0 and"),
     ({"sizes": {"n": range(2**70)}}, "between 0 and"),
     ({"sizes": {"m": (1, 5)}}, "must take m by keyword"),
     ({"make": 3}, "function of n that gives a Call"),
     ({"make": lambda n: copies(n)()}, "`make` gave None"),
     ({"expect": {"out": 0}}, "must follow the sizes"),
     ({"expect": lambda args: {"y": 0}}, "names 'y'"),
     ({"ignore": ["races"]}, "names 'races'"),
     ({"rtol": -1}, "rtol"),
     ({"trials": 0}, "`trials` must be"),
     ({"seconds": float("nan")}, "`seconds` must be")],
)  # fmt: skip
def test_bad_input(changes, words):
    with pytest.raises(gl.LaunchError, match=words):
        gl.sweep(**{"make": copies, "sizes": {"n": (1, 5)}} | changes)


def test_a_mistake_in_expect_is_raised_with_the_sizes():
    with pytest.raises(IndexError) as caught:
        gl.sweep(copies, {"n": (1, 5)}, expect=lambda args: {"out": args["x"][3]})
    assert caught.value.__notes__ == ["gl.sweep was at n=1."]


def test_pytest_shows_the_sizes_and_the_cause(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import gpulab as gl\n"
        "from test_sweep import drops_the_tail, product, products\n"
        "def test_it():\n"
        "    sizes = {'m': 1, 'k': [4096, 4128]}\n"
        "    assert gl.sweep(products(drops_the_tail), sizes=sizes, expect=product)\n"
    )
    folders = [str(Path(each).parent) for each in (__file__, Path(gl.__file__).parent)]
    environment = {
        "PYTHONPATH": os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    line = next(each for each in done.stdout.splitlines() if each.startswith("E "))
    assert "assert Fails at m=1, k=4128 (passes at k=4096). mismatch (test_sweep.py, line" in line
    assert "..." not in line and "\\n" not in line


def test_a_notebook_shows_the_failure_and_the_sizes(shell):
    shell.ns.update(gl=gl, copies=copies, same=same)
    cell = "gl.sweep(lambda **s: copies(s['<n>'], 130), {'<n>': (1, 300)}, expect=same)"
    outcome = shell.ok(cell)
    assert outcome.text.startswith("Fails at <n>=131 (passes at <n>=130)\n- mismatch")
    assert "<n>" not in outcome.html and "&lt;n&gt;" in outcome.html
    assert all(part in outcome.html for part in ("in tiles of 128", "✗131", "<b>mismatch</b>"))
    assert "✓" in shell.ok("gl.sweep(copies, {'n': [1, 2]})").html
    assert "ZeroDivisionError" in shell.ok("gl.sweep(lambda n: 1 / 0, {'n': 1})").html
