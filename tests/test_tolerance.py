"""A right kernel passes and one that is 10% off fails, and the hint fits the fault."""

import cuda.tile as ct
import numpy as np
import pytest
from generated import FLOATS, INTEGERS
from support import ZERO, add_call, define, normal

import gpulab as gl

LOAD = "ct.load({}, (ct.bid(0), 0), (4, 256))"
# A line that sets r, from the tiles x and y and the type D, and the same in NumPy.
KERNELS = {
    "elementwise": ("r = x * y + x", lambda x, y: x * y + x),
    "one cast": ("r = x.astype(D).astype(x.dtype) * y", lambda x, y: x * y),
    "a sum that cancels": (
        "r = ct.broadcast_to(ct.sum(x.astype(D).astype(x.dtype), 1, keepdims=True), x.shape)",
        lambda x, y: x.sum(1, keepdims=True) + 0 * x,
    ),
    "softmax": (
        "e = ct.exp(x - ct.max(x, 1, keepdims=True)); r = 64 * e / ct.sum(e, 1, keepdims=True)",
        lambda x, y: 64 * np.exp(x) / np.exp(x).sum(1, keepdims=True),
    ),
}


def call_of(line, dtype, x, y, gain=1, compute="float32"):
    source = f"""
        @gl.kernel
        def kernel(xs, ys, out):
            x, y = {LOAD.format("xs")}.astype(C), {LOAD.format("ys")}.astype(C)
            {line}
            ct.store(out, (ct.bid(0), 0), (r * {gain}).astype(out.dtype))
    """
    kernel = define(source, D=getattr(ct, dtype), C=getattr(ct, compute))["kernel"]
    return kernel[len(x) // 4].bind(gl.asarray(x), gl.asarray(y), gl.asarray(0 * x, dtype))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_both_sides_for_each_float(xp, dtype, name):
    line, reference = KERNELS[name]
    x, y = normal(256, 256), normal(256, 256, seed=1)
    expect = lambda args: {"out": reference(args["xs"], args["ys"])}
    compute = "float64" if dtype == "float64" else "float32"
    assert gl.check(call_of(line, dtype, x, y, 1, compute), expect=expect)
    for gain in (1.1, 0.9, 0):
        report = gl.check(call_of(line, dtype, x, y, gain, compute), expect=expect)
        assert [finding.kind for finding in report.findings] == ["mismatch"]
        assert not report


@pytest.mark.parametrize("dtype", INTEGERS[1:])
def test_both_sides_for_each_integer(xp, dtype):
    x, y = np.random.default_rng(0).integers(1, 10, (2, 8, 256), "i4")
    for gain in (1, 1.1):
        report = gl.check(call_of("r = x * y", dtype, x, y, gain, "int32"), expect={"out": x * y})
        assert report.ok == (gain == 1)


@gl.kernel
def product(a, b, out, ACC: ct.Constant, GAIN: ct.Constant[float]):
    acc = ct.zeros((64, 64), ACC)
    for k in range(ct.cdiv(a.shape[1], 32)):
        acc = ct.mma(ct.load(a, (0, k), (64, 32)), ct.load(b, (k, 0), (32, 64)), acc)
    ct.store(out, (0, 0), (acc * GAIN).astype(out.dtype))


@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [*((each, "float64" if each == "float64" else "float32") for each in FLOATS), ("float16",) * 2],
)
def test_both_sides_for_a_long_product(xp, dtype, accumulator):
    a, b = gl.asarray(normal(64, 4096), dtype), gl.asarray(normal(4096, 64, seed=1), dtype)
    call = product[1].bind(a, b, xp.zeros((64, 64), accumulator), getattr(ct, accumulator), 1.0)
    expect = lambda args: {"out": args["a"] @ args["b"]}
    assert gl.check(call, expect=expect)
    assert not gl.check(call.replace(GAIN=1.1), expect=expect)


@gl.kernel
def rotary(out, GAIN: ct.Constant[float]):
    frequency = ct.exp(ct.arange(64, dtype=ct.int32).astype(ct.float32) * (-9.2103404 / 64))
    ct.store(out, (ct.bid(0), 0), GAIN * ct.sin(ct.bid(0) * frequency).reshape((1, 64)))


def test_large_angles_are_no_mismatch(xp):
    call = rotary[2048].bind(xp.zeros((2048, 64), "f4"), 1.0)
    right = np.sin(np.arange(2048)[:, None] * np.exp(np.arange(64) * (-9.2103404 / 64)))
    assert "no more than the kernel's rounding explains" in str(
        gl.check(call, expect={"out": right})
    )
    assert gl.check(call, expect={"out": right})
    assert not gl.check(call.replace(GAIN=1.1), expect={"out": right})


def test_one_wrong_element_does_not_hide_in_the_slack(xp):
    x = normal(8, 256)
    right = x * x.astype("f8")
    right[5, 7] = 3 * right[5, 7] + 1
    call = call_of(KERNELS["one cast"][0], "float8_e4m3fn", x, x)
    [finding] = gl.check(call, expect={"out": right}).findings
    assert (finding.element, finding.count) == ((5, 7), 1)


def test_expect_gets_widened_copies_from_before_the_launch(xp):
    call, seen = add_call(), {}

    def expect(args):
        seen.update(args)
        args["a"] += args["b"]
        return {"out": args["a"]}

    assert gl.check(call, expect=expect)
    assert (type(seen["b"]), seen["b"].dtype, seen["T"]) == (np.ndarray, np.float64, 256)
    assert not seen["out"].any()
    assert call.args["a"][1] == 1
    with pytest.raises(gl.LaunchError, match="must return a dict"):
        gl.check(call, expect=lambda args: args["a"])


def test_with_no_expect_the_report_says_so(xp):
    call = add_call()
    assert "The answer was not compared" in str(gl.check(call))
    assert "not compared" not in str(gl.check(call, expect={"out": 3 * call.args["a"]}))


@gl.kernel
def row_max(x, out):
    row = ct.load(x, (ct.bid(0), 0), (1, 128), padding_mode=ZERO)
    ct.store(out, (ct.bid(0),), ct.max(row, 1))


def test_padding_that_reaches_a_max(xp):
    x = -1 - abs(normal(8, 100))
    report = str(
        gl.check(row_max[8].bind(gl.asarray(x), xp.ones(8, "f4")), expect={"out": x.max(1)})
    )
    assert "ct.PaddingMode.NEG_INF" in report
    assert "index" not in report and "indices" not in report


@pytest.mark.parametrize(
    ("line", "hint"),
    [("r = y - x", "the wrong sign"), ("r = 2 * (x - y)", "2 times"), ("r = x - y + 1", "1 too high"),
     ("r = ct.transpose((x - y).reshape((32, 32))).reshape((4, 256))", "check the indices"),
     ("r = (x - y) / (x - x)", "divided by 0"), ("r = x * y", "Compare the kernel's steps")],
)  # fmt: skip
def test_the_hint_fits_the_fault(xp, line, hint):
    x, y = normal(8, 256), normal(8, 256, seed=1)
    [finding] = gl.check(call_of(line, "float32", x, y), expect={"out": x - y}).findings
    assert hint in finding.message
    assert ("ind" in finding.message) == ("ind" in hint)


@gl.kernel
def embedding_gradient(ids, rows, table, GAIN: ct.Constant[float], LIMIT: ct.Constant[int]):
    i, v = ct.load(ids, (ct.bid(0),), (16,)), ct.load(rows, (ct.bid(0), 0), (16, 64))
    index = ct.where(i < LIMIT, i, -1)[:, None], ct.arange(64, dtype=ct.int32)[None, :]
    ct.atomic_add(table, index, (v * GAIN).astype(table.dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_busy_row_lends_no_slack_to_the_others(xp, dtype):
    def expect(args):
        np.add.at(args["table"], args["ids"], args["rows"])
        return {"table": args["table"]}

    ids = xp.asarray(np.random.default_rng(0).zipf(1.3, 2**16) % 1000, "i4")
    rows, table = gl.asarray(normal(2**16, 64), dtype), gl.asarray(np.zeros((1000, 64)), dtype)
    call = embedding_gradient[2**12].bind(ids, rows, table, 1.0, 1000)
    assert gl.check(call, expect=expect)
    assert not gl.check(call.replace(LIMIT=500), expect=expect)
    assert "As a whole it is 1." in str(gl.check(call.replace(GAIN=1.1), expect=expect))
    trials = gl.tune(call, [{}, {"GAIN": 1.1}, {"LIMIT": 500}]).trials
    assert [trial.status for trial in trials] == ["ok", "wrong", "wrong"]


@gl.kernel
def time_steps(laplacian, start, out, steps, WAVE: ct.Constant[bool]):
    m, u = ct.load(laplacian, (0, 0), (64, 64)), ct.load(start, (0, 0), (16, 64))
    before = u
    for _ in range(steps):
        change = 0.2 * ct.mma(u, m, ct.zeros((16, 64), ct.float32))
        u, before = (2 * u - before if WAVE else u) + change, u
    ct.store(out, (0, 0), u)


@pytest.mark.parametrize("wave", [False, True])
def test_a_recurrence_passes_and_one_step_too_few_does_not(xp, wave):
    m = np.eye(64, k=1, dtype="f4") + np.eye(64, k=-1, dtype="f4") - 2 * np.eye(64, dtype="f4")
    u = before = normal(16, 64).astype("f8")
    for _ in range(300):
        u, before = (2 * u - before if wave else u) + 0.2 * u @ m, u
    arrays = map(gl.asarray, (m, normal(16, 64), 0 * normal(16, 64)))
    call = time_steps[1].bind(*arrays, 300, wave)
    assert gl.check(call, expect={"out": u})
    assert not gl.check(call.replace(steps=299), expect={"out": u})


@gl.kernel
def compact(x, count, out, SHIFT: ct.Constant[int]):
    v = ct.load(x, (ct.bid(0),), (256,))
    kept = (v > 0).astype(ct.int32)
    slots = ct.atomic_add(count, 0, ct.sum(kept)) + ct.cumsum(kept, 0) - 1 + SHIFT
    ct.scatter(out, slots, v, mask=v > 0)


def test_atomics_may_decide_the_order_but_not_which_elements_are_written(xp):
    x = normal(2**14)
    expect = {"out": np.sort(np.maximum(x, 0))[::-1]}
    call = compact[64].bind(xp.asarray(x), xp.zeros(1, "i4"), xp.zeros(2**14, "f4"), 0)
    report = gl.check(call, expect=expect)
    assert report and "in the order of its atomics" in str(report)
    assert not gl.check(call.replace(SHIFT=1), expect=expect)
    assert [trial.status for trial in gl.tune(call, {"SHIFT": [0, 1]}).trials] == ["ok", "wrong"]


@gl.kernel
def split_sum(x, out, PARTS: ct.Constant[int]):
    total = ct.zeros((1, 1024), ct.float32)
    for row in range(ct.bid(0), x.shape[0], PARTS):
        total += ct.load(x, (row, 0), (1, 1024))
    ct.atomic_add(out, ct.arange(1024, dtype=ct.int32), total.reshape((1024,)).astype(out.dtype))


def test_a_sum_in_more_parts_has_its_own_rounding(xp):
    x, out = gl.asarray(normal(256, 1024)), gl.asarray(np.zeros(1024), "bfloat16")
    call = split_sum[lambda args: args["PARTS"]].bind(x, out, 1)
    assert [trial.status for trial in gl.tune(call, {"PARTS": [1, 256]}).trials] == ["ok", "ok"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_signalling_nan_counts_as_any_other_with_no_warning(xp, dtype):
    x = np.ones((4, 256), dtype)
    x[:, ::5] = np.inf
    x.view(f"u{x.itemsize}")[:, ::5] += 1  # such bits are common in memory that was never written
    call = call_of("r = x", dtype, np.ones((4, 256)), np.ones((4, 256))).replace(xs=gl.asarray(x))
    assert gl.check(call, expect={"out": x})
    assert not gl.check(call, expect={"out": np.roll(x, 1, 1)})
    assert "208× NaN" in repr(gl.debug(call).steps[0])
