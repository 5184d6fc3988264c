"""gl.tune(call, "auto")."""

import threading
import uuid
from types import SimpleNamespace

import cuda.tile as ct
import numpy as np
import pytest
from straying import STRAYING, straying_call
from support import ZERO, add, add_call, assert_equal, cover, define, matmul, normal

import gpulab as gl
from gpulab import events
from gpulab.examples import gemm, softmax
from gpulab.measure import fresh
from gpulab.measure.auto.guide import Guide
from gpulab.measure.auto.reach import reach_of
from gpulab.measure.auto.searching import GuidedSearch
from gpulab.measure.auto.sizes import tile_sizes
from gpulab.measure.search import TrialDone
from gpulab.measure.tuning import tune_as


@pytest.fixture(autouse=True)
def short_and_fresh(monkeypatch):
    monkeypatch.setattr("gpulab.measure.tuning.__version__", uuid.uuid4().hex)
    monkeypatch.setattr(
        "gpulab.measure.auto.searching._rounds", lambda timed: (2, 6 if timed else 1)
    )


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The search's clock stands still unless a test moves it, so a busy machine changes nothing."""
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr("gpulab.measure.auto.searching.time", clock)
    return clock


def vector_kernel(body):
    lines = ["i = ct.bid(0)", "t = ct.load(x, (i,), (T,), padding_mode=ZERO)", *body.split("; ")]
    head = "@gl.kernel\ndef kernel(x, out, T: ct.Constant[int]):\n    "
    return define(head + "\n    ".join(lines), ZERO=ZERO)["kernel"]


def empty(*shape):
    return np.empty(shape, "f4")


def test_a_fixed_grid_is_made_to_follow_a_products_tiles():
    call = matmul[4, 7].bind(empty(100, 300), empty(300, 200), empty(100, 200), 32, 32, 32)
    sizes = tile_sizes(call)
    assert sizes.largest == {"TM": 128, "TN": 256, "TK": 512}
    assert sizes.call.replace(TM=64, TN=16).grid == (2, 13)
    written = eval(sizes.call.given_grid.source("ct"))
    assert written(call.args | {"TM": 64, "TN": 16}) == (2, 13)


def test_a_grid_of_one_axis_for_tiles_of_two_and_a_step_of_several_tiles():
    source = """
        @gl.kernel
        def kernel(x, out, TM: ct.Constant[int], TN: ct.Constant[int]):
            across = ct.cdiv(x.shape[1], TN)
            index = (ct.bid(0) // across, ct.bid(0) % across)
            ct.store(out, index, ct.load(x, index, (TM, TN)))
    """
    call = define(source)["kernel"][28].bind(empty(100, 200), empty(100, 200), 32, 32)
    assert tile_sizes(call).call.replace(TM=64, TN=128).grid == (4,)
    pairs = vector_kernel(
        "j = i * 2 * T + ct.arange(2 * T, dtype=ct.int32); ct.scatter(out, j, 1.0)"
    )
    assert tile_sizes(pairs[8].bind(empty(1000), empty(1000), 64)).call.replace(T=256).grid == (2,)


@pytest.mark.parametrize(
    ("body", "length", "note"),
    [
        ("ct.store(out, (i,), t - ct.max(t))", 1024, "line 5 folds each tile on its own"),
        ("ct.store(out, (i,), ct.cumsum(t, 0))", 1024, "folds each tile"),
        ("ct.store(out, (i,), ct.sum(t, keepdims=True))", 16, "folds each tile"),
        ("ct.store(out, (i,), t * ct.load(out, (i,), (1,)))", 1024, "touches other elements"),
        (
            "ct.store(out, (i,), t + ct.load(x, (0,), (T,)))",
            1024,
            "one tile must cover axis 0 of `x`",
        ),
        ("ct.atomic_add(out, 0, ct.sum(t))", 1, None),
        ("ct.store(out, (i,), t)", 1024, None),
    ],
)
def test_a_size_that_is_part_of_the_answer_is_left_alone(body, length, note):
    grid = lambda args: ct.cdiv(1024, args["T"])
    sizes = tile_sizes(vector_kernel(body)[grid].bind(empty(1024), empty(length), 64))
    assert list(sizes.probes) == ([] if note else ["T"])
    assert [note in each for each in sizes.notes] == [True] * bool(note)


def test_a_rows_length_and_an_order_of_blocks_are_no_tile_sizes():
    assert tile_sizes(softmax.bind(empty(8, 100), empty(8, 100))).notes == (
        "`N` is left alone: one tile must cover axis 1 of `x`.",
    )
    sizes = tile_sizes(gemm.gemm[gemm.grid].bind(*(empty(64, 64) for _ in "abc"), 16, 16, 16, 2))
    assert list(sizes.probes) == ["TM", "TN", "TK"]
    assert "`GROUP` is left alone" in sizes.notes[0]


def test_a_scale_for_each_turn_of_a_loop_is_part_of_the_answer():
    source = """
        @gl.kernel
        def kernel(x, out, T: ct.Constant[int]):
            total = ct.zeros((T,), ct.float32)
            for k in range(ct.cdiv(x.shape[0], T)):
                t = ct.load(x, (k,), (T,), padding_mode=ZERO)
                total += ct.floor(t / ct.max(t) * 127) * ct.max(t) if SCALED else t
            ct.store(out, (0,), ct.sum(total, keepdims=True))
    """
    for scaled in (False, True):
        call = define(source, SCALED=scaled, ZERO=ZERO)["kernel"][1].bind(empty(1000), empty(1), 64)
        assert bool(tile_sizes(call).probes) != scaled


def test_notes_say_what_to_write():
    [note] = tile_sizes(add[2].bind(*add_call(1024).values)).notes
    assert "fixed at (2,)" in note
    assert '`lambda args: ct.cdiv(args["out"].shape[0], args["T"])`' in note
    source = (
        "@gl.kernel\ndef kernel(x):\n    ct.store(x, (ct.bid(0), 0), ct.zeros((8, 64), x.dtype))"
    )
    [note] = tile_sizes(define(source)["kernel"][4].bind(empty(32, 64))).notes
    assert "line 3: the tile size 8 is written into the kernel" in note
    assert "ct.Constant[int]" in note


def test_a_dropped_tail_and_padding_that_counts_are_seen_without_a_run():
    source = """
        @gl.kernel
        def kernel(x, out, T: ct.Constant[int]):
            total = ct.zeros((T,), ct.float32)
            for k in range(ct.cdiv(x.shape[0], T) if WHOLE else x.shape[0] // T):
                total += ct.load(x, (k,), (T,), padding_mode=MODE)
            ct.store(out, (0,), ct.sum(total, keepdims=True))
    """

    def problems(whole, mode):
        kernel = define(source, WHOLE=whole, MODE=mode)["kernel"]
        calls = (kernel[1].bind(empty(n), empty(1), 32) for n in (4096, 4128, 32))
        return [reach_of(call.replace(T=128)).differs_from(reach_of(call))[:12] for call in calls]

    assert problems(True, ZERO) == ["", "", ""]
    assert problems(False, ZERO) == ["", "It touches o", "It touches o"]
    assert problems(True, ct.PaddingMode.UNDETERMINED) == ["", "Its tiles go", "Its tiles go"]


def test_the_guide_finds_what_its_guesses_hide():
    places = np.array([(i, j) for i in range(12) for j in range(12)], float)
    times = np.exp(0.02 * ((places - (8, 3)) ** 2).sum(1))
    guide = Guide(places, np.exp(0.01 * ((places - (5, 5)) ** 2).sum(1)))
    for _ in range(5):
        for index in guide.propose(5):
            guide.tell(index, times[index])
    assert len(guide.results) <= 25
    assert min(guide.results.values()) == 1


def test_a_search_from_a_fixed_grid_its_code_and_its_cache(xp):
    a = xp.arange(2**22 if xp is not np else 2**18, dtype="f4")
    out = xp.zeros_like(a)
    call = add[a.size // 32].bind(a, a, out, T=32)
    tuning = gl.tune(call, "auto")
    assert tuning.config["T"] > 64
    assert tuning.trials[0].config == {"T": 32}
    for trial in (trial for trial in tuning.trials if trial.status == "ok"):
        assert (trial.median_us is None, trial.estimate is None) == (xp is np, xp is not np)
    assert ("estimate" in tuning.verdict) == (xp is np)
    assert not out.any()
    exec(tuning.code, globals() | locals())
    assert_equal(out, 2 * a)
    again = gl.tune(call, "auto")
    assert again.cached
    assert (again.trials, again.notes, again.code) == (tuning.trials, tuning.notes, tuning.code)
    with pytest.raises(gl.LaunchError, match='`space` is "auto"'):
        gl.tune(call, "Auto")


def tried(tuning):
    return [trial for trial in tuning.trials if trial.message != "The search stopped before it."]


@pytest.mark.parametrize(("trial_s", "count"), [(100, 1), (13, 2), (9, 3), (7, 4)])
def test_the_budget_holds_in_the_first_two_rounds(xp, clock, monkeypatch, trial_s, count):
    """The first round has the call, a probe and a guess. The second has two guesses."""
    asked, propose = iter([1, 2] * 2), Guide.propose
    monkeypatch.setattr(Guide, "propose", lambda guide, _, ok: propose(guide, next(asked), ok))

    def pass_time(event):
        clock.now_s += trial_s * isinstance(event, TrialDone)

    call, unsubscribe = add_call(2**18, 32), events.subscribe(pass_time)
    try:
        tuning = gl.tune(call, "auto")
    finally:
        unsubscribe()
    assert [trial.status for trial in tried(tuning)] == ["ok"] * count
    assert len(tuning.trials) > count and tried(tuning)[0].config == {"T": 32}
    assert tuning.config == min(tried(tuning), key=lambda trial: trial.score).config
    assert "stopped early: its 25 s were up" in str(tuning) and not tuning.interrupted
    again = gl.tune(call, "auto")
    assert not again.cached and not again.notes and len(tried(again)) > count


def test_a_slow_compile_is_not_waited_for_past_the_budget(xp, clock, monkeypatch):
    over, compile_ = threading.Event(), GuidedSearch._compile

    def slowly(search, index, may_skip):
        if not index:
            return compile_(search, index, may_skip)
        over.wait()
        return "Too late."

    monkeypatch.setattr(GuidedSearch, "_compile", slowly)
    try:
        tuning = gl.tune(add_call(2**18, 32), "auto", seconds=0.01)
    finally:
        over.set()
    assert [trial.config for trial in tried(tuning)] == [tuning.config] == [{"T": 32}]
    assert "its 0.01 s were up" in tuning.notes[0]


@pytest.mark.parametrize(
    ("space", "seconds", "words"),
    [
        ("auto", 0, "positive"),
        ("auto", "5", "positive"),
        ("auto", 1e99, "finite"),
        (None, 5, "whole"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(space, seconds, words):
    with pytest.raises(gl.LaunchError, match=f"`seconds` .*{words}"):
        gl.tune(add_call(64, 32), space, seconds=seconds)


def test_a_narrow_expect_is_named_as_a_possible_cause(xp):
    @gl.kernel
    def difference(x, out):
        t = ct.load(x, (0,), (64,)).astype(ct.float32)
        ct.store(out, (0,), ((t + 100) - 100).astype(out.dtype))

    x = xp.linspace(1, 2, 64, dtype="f2")
    call, stepwise = difference[1].bind(x, 0 * x), {"out": (x + 100) - 100}
    tuning = gl.tune(call, [{}], expect=stepwise)
    assert "first [1]: 1.01562, not 1." in tuning.trials[0].message
    for said in (*tuning.notes, str(gl.check(call, expect=stepwise))):
        assert "`out` in float16, so it has rounding errors of its own" in said
    wide = gl.tune(call, [{}], expect={"out": stepwise["out"].astype("f4")})
    assert tuning.notes and wide.best is None and not wide.notes


def test_no_note_asks_to_edit_a_kernel_that_is_not_the_users():
    fill, *_, derived = gl.grad(add_call(2**13, 32), "a").calls({"out": 1})
    assert not tile_sizes(fill).notes
    [note] = tile_sizes(derived).notes
    assert "derived" in note and "size 32" in note and "the call that it came from" in note


def test_a_wrong_expect_stops_the_search_at_its_first_trial(xp):
    call = add_call(2**18, 32)
    tuning = gl.tune(call, "auto", expect=lambda args: {"out": args["a"] - args["b"]})
    assert [(trial.config, trial.status) for trial in tried(tuning)] == [({"T": 32}, "wrong")]
    [note] = tuning.notes
    assert tuning.best is None and "elements of `out` are wrong" in note and "`expect`" in note
    right = gl.tune(call, "auto", expect=lambda args: {"out": args["a"] + args["b"]})
    assert right.config["T"] > 32 and not right.notes


def test_random_data_shows_what_zeros_hide(xp):
    kernel = vector_kernel("ct.store(out, (i,), t * ct.arange(T, dtype=ct.int32))")
    call = kernel[cover].bind(xp.zeros(4096, "f4"), xp.zeros(4096, "f4"), 64)
    tuning = gl.tune(call, "auto")
    assert tuning.config["T"] == 64
    assert tuning.trials[1].message.startswith("On random data: ")
    assert tuning.notes == ("`T` is left alone: another value changes the answer.",)


def test_random_data_keeps_indices_and_suits_a_logarithm(xp):
    source = """
        @gl.kernel
        def kernel(x, places, out, SCALE: ct.Constant[int]):
            t = ct.gather(x, ct.load(places, (0,), (64,)), check_bounds=False)
            ct.store(out, (0,), ct.log(t) * SCALE)
    """
    x, places = xp.ones(2, "f4"), xp.arange(64, dtype="i4") % 2
    call = define(source)["kernel"][1].bind(x, places, xp.zeros(64, "f4"), 1)
    assert fresh.replaceable(call) == {"x"}
    tuning = tune_as(call, call, {}, {"SCALE": [1, 2]}, fresh=True)
    assert [trial.status for trial in tuning.trials] == ["ok", "wrong"]
    assert not tuning.notes


def test_it_says_so_if_the_kernel_refuses_random_data(xp):
    kernel = vector_kernel('ct.assert_(t == 1, "not one"); ct.store(out, (i,), t)')
    call = kernel[1].bind(xp.ones(64, "f4"), xp.zeros(64, "f4"), 64)
    tuning = tune_as(call, call, {}, [{}], fresh=True)
    assert tuning.best
    assert tuning.notes == (
        "Nothing was checked on random data: the untuned call gives no answer on it.",
    )


@pytest.mark.gpu
def test_a_product_of_ragged_sizes_is_right_and_faster():
    a, b = (
        gl.asarray(normal(1000, 520), "bfloat16"),
        gl.asarray(normal(520, 904, seed=1), "bfloat16"),
    )
    call = matmul[32, 29].bind(a, b, gl.xp.zeros((1000, 904), "f4"), 32, 32, 32)
    tuning = gl.tune(call, "auto")
    assert not {"wrong", "timeout"} & {trial.status for trial in tuning.trials}
    assert tuning.config["TM"] * tuning.config["TN"] > 32 * 32
    assert gl.check(tuning.best, expect=lambda args: {"out": args["a"] @ args["b"]})


@gl.kernel
def column_sums(x, out, TR: ct.Constant[int], TC: ct.Constant[int]):
    total = ct.zeros((TC,), ct.float32)
    for i in range(ct.cdiv(x.shape[0], TR)):
        total += ct.sum(ct.load(x, (i, ct.bid(0)), (TR, TC), padding_mode=ZERO), 0)
    ct.store(out, (ct.bid(0),), total)


def test_an_estimate_keeps_the_given_sizes_in_a_tie(monkeypatch):
    monkeypatch.setattr("gpulab.measure.auto.searching._rounds", lambda timed: (1, 4))
    launcher = column_sums[lambda args: ct.cdiv(70, args["TC"])]
    tuning = gl.tune(launcher.bind(normal(100, 70), empty(70), TR=128, TC=16), "auto")
    assert any(trial.estimate and trial.config["TC"] < 4 for trial in tuning.trials)
    assert tuning.best.args["TC"] == 16


ROWS = "t = ct.exp(ct.load(x, (ct.bid(0), 0), (T, 8), padding_mode=ZERO))"
STORE = "ct.store(out, (ct.bid(0), 0), t)"


@pytest.mark.parametrize(
    ("body", "rows_mix"),
    [
        ("t -= ct.sum(t, 1, keepdims=True)", False),
        ("t = ct.sum(t[:, None, :] * ct.ones((1, 8, 8), ct.float32), 2)", False),
        ("t = ct.cumsum(t.transpose(), 0).transpose()", False),
        ("t = t @ ct.ones((8, 8), ct.float32)", False),
        ("t -= ct.sum(t, 0, keepdims=True)", True),
        ("t -= ct.sum(t)", True),
        ("t -= ct.sum(ct.sum(t, 1), 0)", True),
        ("t = ct.cumsum(t.transpose(), 1).transpose()", True),
        ("t = ct.ones((T, T), ct.float32) @ t", True),
        ("t -= ct.sum(t @ ct.ones((8, 8), ct.float32), 0)", True),
        ("t = ct.cumsum(t.reshape((8, T)), 1).reshape((T, 8))", True),
        ("s = t * 0\n    for _ in range(x.shape[1]): s += t\n    t -= ct.sum(s, 0)", True),
    ],
)
def test_tiles_may_overhang_along_an_axis_that_nothing_folds(body, rows_mix):
    source = (
        f"@gl.kernel\ndef k(x, out, T: ct.Constant[int]):\n    {ROWS}\n    {body}\n    {STORE}\n"
    )
    grid = lambda args: ct.cdiv(48, args["T"])
    call = define(source, ZERO=ZERO)["k"][grid].bind(normal(48, 8), np.zeros((48, 8), "f4"), 16)
    why = reach_of(call.replace(T=32)).differs_from(reach_of(call))
    assert ("past the edge of `x`" in why) == rows_mix


@pytest.mark.parametrize("name", STRAYING)
def test_no_trial_is_ok_that_a_check_finds_out_of_bounds(name):
    call = straying_call(name, 4112)
    assert gl.check(call)
    assert [finding.kind for finding in gl.check(call.replace(T=32)).findings] == ["bounds"]
    tuning = gl.tune(call, "auto")
    tried = {trial.config.get("T", 8): trial.status for trial in tuning.trials}
    assert tried[8] == "ok" and "A mask" not in str(tuning)  # none would cure it
    assert all(gl.check(call.replace(T=size)) for size in tried if tried[size] == "ok")


def test_a_loop_of_a_constant_length_is_no_part_of_a_tile():
    source = """
        @gl.kernel
        def kernel(x, w, out, T: ct.Constant[int], TAPS: ct.Constant[int], N: ct.Constant[int]):
            for k in range(N // T):
                total = ct.zeros((T,), ct.float32)
                for tap in range(TAPS):
                    total += ct.load(x, (k,), (T,)) * ct.load(w, (tap,), (1,))
                ct.store(out, (k,), total)
    """
    sizes = tile_sizes(
        define(source)["kernel"][1].bind(empty(512), empty(3), empty(512), 16, 3, 512)
    )
    assert sizes.largest == {"T": 512}
    assert sizes.notes == tuple(
        f"`{name}` is left alone: it sets the size of no tile that is loaded or stored."
        for name in ("TAPS", "N")
    )
