import dataclasses
import os
import subprocess
import sys
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import numpy as np
import pytest
from support import add, add_call, assert_equal, cover, define, matmul_call, normal

import gpulab as gl
from gpulab import events
from gpulab.backends.cuda import toolchain
from gpulab.examples import softmax
from gpulab.measure.judging import Judge
from gpulab.measure.search import Search, TrialDone


@pytest.fixture(autouse=True)
def fresh_results(monkeypatch):
    """Keeps the cubins but not the results of other tests."""
    monkeypatch.setattr("gpulab.measure.tuning.__version__", uuid.uuid4().hex)


@gl.kernel
def moody(x, out, MOOD: ct.Constant[str], T: ct.Constant[int]):
    t = ct.load(x, (ct.bid(0),), (T,))
    if MOOD == "crashes":
        ct.assert_(t < 0, "on purpose")
    if MOOD == "dawdles":
        for _ in range(2**31 - 1):  # seconds on a GPU, and then it ends
            t = ct.minimum(t + 0.5, t)
    if MOOD == "vandal":
        ct.store(x, (ct.bid(0),), 0 * t)
        t = t + 1
    if MOOD != "lazy" or ct.bid(0) > 0:
        ct.store(out, (ct.bid(0),), t + t)


def statuses(tuning):
    return [trial.status for trial in tuning.trials]


@pytest.mark.parametrize("with_expect", [False, True])
def test_wrong_failing_crashing_and_hanging_candidates_lose(xp, with_expect):
    x = xp.arange(1, 1025, dtype="f4")
    out = 2 * x  # so a candidate that leaves it alone looks right unless it is poisoned
    call = moody[cover].bind(x, out, "fine", 128)
    expect, last = {"out": 2 * x} if with_expect else None, {"T": 256}
    # The crash has a search of its own, since a driver may take seconds to report it.
    crash = gl.tune(call, [{"MOOD": "crashes"}, last], expect=expect)
    assert statuses(crash) == ["failed", "ok"] and "on purpose" in crash.trials[0].message
    space = [{"MOOD": mood} for mood in ("lazy", "vandal", "dawdles")]
    tuning = gl.tune(call, [*space, {"T": 100}, {"occupancy": 0}, last], expect=expect, timeout_s=2)
    assert statuses(tuning) == ["wrong", "wrong", "timeout", "failed", "failed", "ok"]
    reasons = [
        "128 of the 1,024",
        "`out`",
        "still running",
        "power of two",
        "occupancy",
        "",
    ]
    for trial, reason in zip(tuning.trials, reasons, strict=True):
        assert reason in trial.message
        assert (trial.median_us is None) == (trial.status != "ok" or xp is np)
    assert (tuning.config, tuning.best.grid) == ({"T": 256}, (4,))
    assert tuning.best.args["out"] is out
    assert_equal(x, np.arange(1, 1025))
    assert_equal(out, 2 * x)


def test_a_dict_of_lists_the_winners_code_and_the_cache(xp):
    call, space = add_call(2**16), {"T": [256, 1024], "occupancy": [None, 2]}
    tuning = gl.tune(call, space)
    assert [t.config for t in tuning.trials] == [
        {"T": t, "occupancy": o} for t in (256, 1024) for o in (None, 2)
    ]
    assert statuses(tuning) == ["ok"] * 4
    assert tuning.config == min(tuning.trials, key=lambda trial: trial.median_us or 0).config
    assert ("nothing was timed" in str(tuning)) == (xp is np)
    assert not call.args["out"].any()
    eval(tuning.code, globals() | locals())
    assert_equal(call.args["out"], 3 * call.args["a"])
    again = gl.tune(add_call(2**16), space)
    assert (tuning.cached, again.cached, again.trials) == (False, True, tuning.trials)
    assert not gl.tune(add_call(2**15), space).cached
    hopeless = gl.tune(call, space, expect={"out": -1})
    assert (hopeless.best, hopeless.config, statuses(hopeless)) == (None, None, ["wrong"] * 4)


def test_a_changed_global_is_tuned_anew():
    space = define("VALUE = 1\n@gl.kernel\ndef fill(out):\n    ct.store(out, (0,), VALUE)\n")
    call = space["fill"][1].bind(np.zeros(1, "i4"))
    assert gl.tune(call, [{}], expect={"out": 1}).best
    space["VALUE"] = 2
    assert not gl.tune(call, [{}], expect={"out": 1}).best


def test_with_no_space_hints_are_tuned_and_an_update_in_place_starts_afresh(xp):
    x = xp.ones(512, "f4")
    tuning = gl.tune(add[2].bind(x, x, x, 256), expect={"out": 2 * x})
    assert set(statuses(tuning)) == {"ok"}
    assert set(tuning.config) == {"occupancy", "num_worker_warps", "num_ctas"}
    assert (x == 1).all()


def test_what_the_figures_rule_out_is_skipped_unless_it_is_all_there_is():
    call = matmul_call(256, 256, 64, (128, 256, 64))
    tuning = gl.tune(call, {"num_worker_warps": [None, 4, 8]})
    assert statuses(tuning) == ["skipped", "skipped", "ok"]
    assert "spills" in tuning.trials[0].message
    assert "accumulator" in tuning.trials[1].message
    assert statuses(gl.tune(call, [{}])) == ["ok"]


def test_an_interrupt_keeps_the_trials_so_far():
    def interrupt(event):
        if isinstance(event, TrialDone):
            raise KeyboardInterrupt

    stop, space = events.subscribe(interrupt), {"T": [64, 128, 256]}
    try:
        tuning = gl.tune(add_call(), space)
    finally:
        stop()
    assert tuning.interrupted
    assert sorted(statuses(tuning)) == ["ok", "skipped", "skipped"]
    assert tuning.best is not None
    assert statuses(gl.tune(add_call(), space)) == ["ok"] * 3


def test_an_untuned_call_that_fails_needs_expect(xp):
    x = xp.ones(128, "f4")
    call = moody[cover].bind(x, 0 * x, "crashes", 128)
    with pytest.raises(gl.LaunchError, match=r"pass `expect`.*on purpose"):
        gl.tune(call, {"MOOD": ["fine"]})
    assert gl.tune(call, {"MOOD": ["fine"]}, expect={"out": 2 * x}).best


@pytest.mark.parametrize(
    ("space", "message"),
    [({"TT": [1]}, "names 'TT'"), ({"T": 64}, r"Write 'T': \[64\]"), ({"T": []}, "no configuration"),
     ([64], "dict of lists"), ({"a": [1]}, "the array `a`"), ({"T": range(10**12)}, "limit")],
)  # fmt: skip
def test_a_bad_space(space, message):
    with pytest.raises(gl.LaunchError, match=message):
        gl.tune(add_call(), space)


def test_the_worker_ends_with_its_parent_even_while_busy():
    script = (
        "import time; from gpulab.runtime.worker import Worker; worker = Worker();"
        "worker.call(int); print(worker.pid, flush=True); worker.call(time.sleep, 100)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()

    def running():
        try:
            with open(f"/proc/{pid}/stat") as stat:
                return stat.read().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    for _ in range(200):
        if not running():
            return
        time.sleep(0.05)
    os.kill(pid, 9)
    pytest.fail("The worker outlived its parent.")


def test_a_dataclass_that_the_worker_cant_import(xp):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        source: object
        target: object

    @gl.kernel
    def doubles(pair, turns):
        for _ in range(turns):
            ct.store(pair.target, (0,), 2 * ct.load(pair.source, (0,), (4,)))

    x = xp.ones(4)
    assert gl.tune(doubles[1].bind(Pair(x, x), 3), [{}], expect={"pair.target": 8}).best


@gl.kernel
def compact(x, n, out):
    v = ct.load(x, (ct.bid(0),), (256,))
    slot = ct.atomic_add(n, ct.zeros((256,), ct.int32), (v > 0).astype(ct.int32))
    ct.scatter(out, slot, v, mask=v > 0)


def test_an_order_that_atomics_decide_is_not_wrong(xp):
    x = gl.asarray(normal(2**16))
    call = compact[256].bind(x, xp.zeros(1, "i4"), xp.zeros_like(x))
    assert statuses(gl.tune(call, {"occupancy": [None, 2]})) == ["ok", "ok"]
    assert gl.check(call)


def test_a_fixed_grid_is_named_and_a_stray_trial_is_not_ok(xp):
    tuning = gl.tune(add[4].bind(*add_call(1024).values), {"T": [128, 512]})
    assert statuses(tuning) == ["wrong", "failed"]  # the second gives the right answer
    assert all(
        "The grid is fixed at (4,), and doesn't follow T" in t.message for t in tuning.trials
    )
    assert "give it as a function" in tuning.verdict


def test_the_grid_is_not_blamed_for_a_tile_that_no_longer_covers_its_row(xp):
    x = gl.asarray(normal(4, 100))
    tuning = gl.tune(softmax.bind(x, xp.zeros_like(x)), {"N": [64]})
    assert statuses(tuning) == ["wrong"]
    assert "grid is fixed" not in tuning.verdict + tuning.trials[0].message


def test_the_cache_sees_a_class_that_the_kernel_reads():
    source = "class S:\n    GAIN = 1\n@gl.kernel\ndef fill(out):\n    ct.store(out, (0,), S.GAIN)\n"
    space = define(source)
    call = space["fill"][1].bind(np.zeros(1, "i4"))
    assert gl.tune(call, [{}], expect={"out": 1}).best
    space["S"].GAIN = 2
    assert not gl.tune(call, [{}], expect={"out": 1}).best


def test_a_failure_from_outside_is_tried_again(monkeypatch):
    ask, space = Judge.ask, {"T": [256, 512]}
    failures = [gl.LaunchError("The worker was killed.")]

    def failing_once(*args, **options):
        if failures:
            raise failures.pop()
        return ask(*args, **options)

    monkeypatch.setattr(Judge, "ask", failing_once)
    assert sorted(statuses(gl.tune(add_call(), space))) == ["failed", "ok"]
    assert statuses(gl.tune(add_call(), space)) == ["ok", "ok"]


def test_an_interrupt_ends_the_cell_at_its_next_search(shell, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "_try", interrupt)
    search = "gl.tune(add_call(), [{}])"
    shell.ok("import gpulab as gl\nfrom support import add_call")
    assert isinstance(shell.run(f"first = {search}\nsecond = {search}").error, KeyboardInterrupt)
    assert shell.ns["first"].verdict == "The search was interrupted before a candidate had passed."
    assert "second" not in shell.ns
    monkeypatch.undo()
    assert shell.ok(f"{search}.best").value


def test_candidates_of_one_kernel_compile_side_by_side(monkeypatch):
    both, assemble = threading.Barrier(2, timeout=30), toolchain.assemble

    def beside_the_other(*args, **limits):
        both.wait()
        return assemble(*args, **limits)

    monkeypatch.setattr(toolchain, "assemble", beside_the_other)
    monkeypatch.setattr("gpulab.measure.search.compiler_pool", lambda: ThreadPoolExecutor(4))
    x = np.ones(256, "f4")
    call = gl.kernel(add)[cover].bind(x, x, np.empty_like(x), 32)
    assert statuses(gl.tune(call, {"T": [64, 128]})) == ["ok", "ok"]


def test_calls_with_the_same_hints_share_a_kernel_while_they_live():
    call = add_call()
    first, second, other = (call.replace(occupancy=n, T=t) for n, t in ((3, 64), (3, 32), (5, 64)))
    assert first.kernel is second.kernel
    assert (first.kernel.hints["occupancy"], other.kernel.hints["occupancy"]) == (3, 5)
    kernel = weakref.ref(first.kernel)
    del first, second
    assert kernel() is None
