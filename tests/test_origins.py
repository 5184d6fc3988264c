"""gl.check says where a NaN or an infinity starts."""

import pickle

import numpy as np
import pytest
from support import define
from window_attention import CAUSE, GUILTY, SOURCE

import gpulab as gl
from gpulab.backends.cpu.checker import session


def test_a_mismatch_points_at_the_line_that_makes_the_nan(xp):
    space = define(SOURCE)
    report = gl.check(space["call"], expect=space["reference"])
    [finding] = report.findings
    assert (finding.kind, finding.line, finding.blocks) == ("mismatch", GUILTY, ((1, 0),))
    assert finding.message.endswith(
        f"line {GUILTY}: {CAUSE}, turn 0 of the loop on line 11. "
        "It gets -inf from line 14 and -inf from line 9."
    )
    run = gl.debug(space["call"])
    step = run.first_nan
    assert (run.block, step.name, step.line, step.turns) == ((1, 0), "p", GUILTY, (0,))
    assert pickle.loads(pickle.dumps(report)) == report

    report = gl.check(space["call"])
    [origin] = report.origins.values()
    assert report.ok and (origin.line, origin.block, origin.turns) == (GUILTY, (1, 0), (0,))
    assert report.notes[0].startswith("out[0, 43, 0] gets a NaN.") and CAUSE in str(report)

    mended = define(SOURCE.replace("(T, 1), -math.inf", "(T, 1), -1e30"))
    report = gl.check(mended["call"], expect=mended["reference"])
    assert report.ok and not report.origins and report.debugger is None


def check(lines, x, store="ct.store(out, (i, 0), y.astype(ct.float32))", **options):
    """The lines begin at the sixth."""
    body = "\n    ".join([*lines.split("; "), store])
    source = f"""import math
@gl.kernel
def kernel(xs, out, scale):
    i = ct.bid(0)
    x = ct.load(xs, (i, 0), (4, 4))
    {body}
"""
    xs = np.ones((8, 4), "f4")
    xs[6, 1] = x
    return gl.check(define(source)["kernel"][2].bind(xs, np.zeros_like(xs), np.inf), **options)


HERE = "in row 2, column 1 of block (1,)"
CAUSES = [
    ("y = ct.sqrt(x)", -4, f"line 6: the square root of -4, {HERE}."),
    ("y = x; y = (y - 3) / (x - 3) + 1", 3, f"line 7: 0 divided by 0, {HERE}."),
    ("y = 1 / x", 0, f"The inf starts at {{}}, line 6: 1 divided by 0, {HERE}."),
    ("y = x.astype(ct.float16)", 1e5, "line 6: 100000 as float16 overflows float16, in"),
    ("y = ct.log(x)", 0, "The -inf starts at {}, line 6: log of 0, in"),
    (
        "e = ct.exp(x); y = e / ct.sum(e, 1, keepdims=True)",
        99,
        f"line 7: inf divided by inf, {HERE}. It gets inf from line 6 (exp of 99 overflows float32).",
    ),
    # The first NaN is masked, and the second is moved about.
    (
        "a = ct.where(x > 5, ct.log(-x), 0); y = a + ct.cumsum(ct.sqrt(x), 1).transpose()",
        -1,
        f"line 7: the square root of -1, {HERE}",
    ),
    ("y = x * 0 + 2", np.inf, "inf times 0 plus 2, " + HERE + ". It gets inf from line 5 (xs[6, 1] holds inf)"),
    ("y = x * scale - scale", 1, "1 times inf minus inf, in row 0 of block (0,). It gets inf from an argument."),
    ("y = x @ (x * 0).transpose().astype(ct.int32).astype(ct.float32)", np.inf, "inf times 0 in a matrix product, in row 2 of"),
    ("y = x * x.transpose() * 0 + ct.sum(ct.maximum(x, x.transpose()))", 0, None),
    ("y = x + ct.sum(ct.full((4, 4), 1, ct.float32) * ct.max(x), 0)", 3e38, "a sum that overflows float32, in element 0 of"),
    # The product on one line and the difference on the next are one fma, as in the launch.
    ("a = x * x; b = x * x; y = ct.sqrt(ct.maximum(a, 0) - b)", 0.1 + 2**-27, "line 8: the square root of -1.49"),
    ("a = x * x; b = x * x; y = ct.sqrt(ct.maximum(a, 0) - b) + b", 0.1 + 2**-27, None),
    ("h = x.astype(ct.float16) * 300; y = h * 300 * h - h * h", 1, "inf times 300 minus inf, in row 0"),
    ("h = x.astype(ct.float16) * 300; y = ct.exp(h) - h * ct.exp(h)", 1, "inf minus 300 times inf, in row 0"),
    ("def root(v): return ct.sqrt(v); a = root(x * x); y = a + root(x)", -4, f"line 6: the square root of -4, {HERE}, called from line 8."),
    ("y = ct.full((4, 4), -math.inf, ct.float32); for k in range(2): y = y - ct.minimum(y, x)", 1, "turn 0 of the loop on line 7. It gets -inf from line 6."),
    ("ct.store(out, (i, 0), ct.log(x)); y = ct.load(out, (i, 0), (4, 4)).transpose()", -2, f"line 6: log of -2, {HERE}"),
    ("y = x + 1", np.nan, f"line 5: xs[6, 1] holds nan, {HERE}."),
    ("y = ct.where(x < 0, math.nan, x)", -1, "line 6: the constant nan, in block (1,)."),
    ("y = ct.where(x < 0, -math.inf, x)", -1, None),
    ("y = ct.where(x < 0, 0, ct.sqrt(x))", -1, None),
]  # fmt: skip


@pytest.mark.parametrize(("lines", "x", "said"), CAUSES)
def test_each_cause_is_named_in_a_note(lines, x, said):
    report = check(lines, x)
    assert report.ok and len(report.origins) == bool(said)
    for note, origin in report.origins.items():
        assert note in report.notes and said.format(origin.location.source) in note


def test_a_nan_that_is_expected_is_not_traced_and_a_meant_infinity_that_is_wrong_is():
    with np.errstate(invalid="ignore"):
        report = check("y = ct.sqrt(x)", -4, expect=lambda args: {"out": np.sqrt(args["xs"])})
    assert report.ok and not report.origins
    report = check("y = ct.where(x < 0, -math.inf, x)", -1, expect=lambda a: {"out": a["xs"]})
    assert [finding.line for finding in report.findings] == [6]


def test_a_nan_that_one_of_many_blocks_adds():
    store = "ct.atomic_add(out, (0, ct.arange(4, dtype=ct.int32)), ct.sum(y, 0))"
    right = np.zeros((8, 4))
    right[0] = 8
    [finding] = check("y = ct.sqrt(x)", -4, store, expect={"out": right}).findings
    assert (finding.line, finding.blocks) == (6, ((1,),))


def test_a_nan_in_a_block_that_the_checker_leaves_out(xp, monkeypatch):
    monkeypatch.setattr(session, "MAX_SHADOWED", 1)
    source = """
        @gl.kernel
        def kernel(x, out):
            y = ct.sqrt(ct.load(x, (ct.bid(0),), (4096,)))
            ct.store(out, (ct.bid(0),), y)
    """
    x = xp.ones(2**20, "f4")
    x[100 * 4096 + 5] = -1
    call = define(source)["kernel"][256].bind(x, xp.zeros_like(x))
    report = gl.check(call, expect={"out": np.ones(2**20)})
    assert report.coverage < 1 and "in element 5 of block (100,)" in report.findings[0].message
    assert gl.debug(call).origin.block == (100,)
    assert "of the blocks were searched" in str(gl.debug(call.replace(x=abs(x))))
    if xp is not np:  # the GPU's whole answer is at hand
        assert "in element 5 of block (100,)" in gl.check(call).notes[0]


@pytest.mark.parametrize(
    ("parts", "said"), [([4e4, 1, 4e4], "overflow float16"), ([1, 1e5, -1e5], "add inf and -inf")]
)
def test_a_sum_that_atomics_spoil(parts, said):
    source = """
        @gl.kernel
        def kernel(x, out):
            part = ct.load(x, (ct.bid(0),), ()).astype(ct.float16)
            ct.atomic_add(out, 0, part)
    """
    call = define(source)["kernel"][3].bind(np.float32(parts), np.zeros(1, "f2"))
    said = f"line 5: the atomic adds to out[0] {said}."
    assert gl.check(call).notes[0].endswith(said)
    assert gl.check(call, expect={"out": [sum(parts)]}).findings[0].message.endswith(said)
