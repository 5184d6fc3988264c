"""`bench`, `check`, `tune` and the rest, on WebGPU arrays."""

import json
from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import numpy as np
import pytest

import gpulab as gl
from gpulab.backends.cuda import toolchain
from gpulab.backends.webgpu import clocks, warming, yardsticks
from gpulab.results import clock_of
from gpulab.runtime.backend import nothing


def sent(x, dtype=None):
    return gl.asarray(x, dtype, device="webgpu")


@gl.kernel
def square(x, out, T: ct.Constant[int]):
    tile = ct.load(x, (ct.bid(0),), (T,))
    ct.store(out, (ct.bid(0),), tile * tile)


@gl.kernel
def place(index, x, out):
    ct.scatter(out, ct.load(index, (0,), (4,)), ct.load(x, (0,), (4,)))


def grid(args):
    return ct.cdiv(args["x"].shape[0], args["T"])


def call_for(n=1001, dtype="f4"):
    return square[grid].bind(sent(np.linspace(1, 2, n), dtype), sent(np.zeros(n), dtype), T=64)


def squares(args):
    return {"out": args["x"] ** 2}


@pytest.fixture(autouse=True)
def short_budget(monkeypatch):
    monkeypatch.setattr("gpulab.measure.timing._BUDGET_S", 0.005)


@pytest.fixture
def no_tileiras(monkeypatch):
    for name in ("run", "assemble", "compiler_version"):
        monkeypatch.setattr(toolchain, name, lambda *a, **k: pytest.fail("tileiras was asked"))


def test_bench_names_the_adapter_and_leaves_the_arrays(webgpu):
    x = sent(np.full(1001, 1.5), "f2")
    timing = gl.bench(square[grid].bind(x, x, T=64))
    assert (timing.device, timing.bytes_moved) == (webgpu.name, 2 * 2002)
    assert len(timing.samples_us) >= 3 and min(timing.samples_us) > 0
    assert np.array_equal(x, np.full(1001, 1.5))
    assert ("of CPU time on the software adapter" in str(timing)) == webgpu.adapter.software
    assert (clock_of(timing.device).kind == "GPU") != webgpu.adapter.software
    roof = timing.find_roof(0, 0)
    assert roof.gb_per_s > 0 and roof.tflops > 0 and roof.label.startswith(webgpu.name)


def test_a_function_is_timed_where_it_works(webgpu):
    call = call_for()
    assert gl.bench(lambda: call()).device == webgpu.name
    with ThreadPoolExecutor(1) as pool:
        assert gl.bench(lambda: pool.submit(call).result()).device == webgpu.name
    assert gl.bench(lambda: gl.to_numpy(call.args["x"])).device != webgpu.name
    assert gl.bench(call, baseline=lambda: sum(range(100))).speedup > 0
    comparison = gl.compare({"square": call_for}, over=[64, 128])
    assert comparison.clock == clock_of(webgpu.name).title


@pytest.fixture
def brief_warm_up(monkeypatch):
    monkeypatch.setattr(warming, "_STEADY_S", 0.02)


def warmer_that_reads(*times_us):
    """Its yardstick does nothing. Its clock gives these times, and then the last one for ever."""
    left, runs = list(times_us), []
    timed = lambda _: left.pop(0) if left[1:] else left[0]
    return warming.Warmer(lambda: runs.append(1), timed), left, runs


def test_a_warm_up_lasts_until_the_yardstick_is_as_quick_as_it_has_been(brief_warm_up):
    warmer, left, runs = warmer_that_reads(5000, 5000, 1000)
    assert not warmer.is_warm()
    warmer.warm_up()
    assert warmer.is_warm()

    runs.clear()
    warmer.warm_up()
    assert not runs

    left[:] = 5000, 5000, 5000, 2500, 1020, 7
    assert not warmer.is_warm()
    warmer.warm_up()
    assert left == [7] and len(runs) == 3 + 5  # bursts of 10 ms


def test_a_gpu_that_stays_slower_is_waited_for_only_once(brief_warm_up):
    warmer, left, runs = warmer_that_reads(1000)
    warmer.warm_up()
    left[:] = [1200]
    warmer.warm_up()
    runs.clear()
    warmer.warm_up()
    assert warmer.is_warm() and not runs


def test_samples_are_taken_again_if_the_clock_dropped_meanwhile(webgpu, monkeypatch, brief_warm_up):
    (warmer, left, _), resets = warmer_that_reads(1000), []
    monkeypatch.setattr(clocks, "_warmer", lambda _: warmer)
    warmer.warm_up()
    left[:] = 1000, 5000, 5000, 5000, 1000
    idle = yardsticks.idling(webgpu.connection)
    samples = clocks.sample(webgpu.connection, idle, lambda: resets.append(1), 0, 2**16)
    assert len(samples) == 3 and len(resets) == 1 + 2 * 4


def test_the_cache_is_emptied_and_every_pass_is_stamped(webgpu, monkeypatch, brief_warm_up):
    monkeypatch.setattr(clocks, "_warmer", lambda _: warmer_that_reads(1000)[0])
    connection, resets = webgpu.connection, []
    idle = yardsticks.idling(connection)
    samples = clocks.sample(connection, idle, lambda: resets.append(1), 0, 2**16)
    assert len(samples) == 3 and len(resets) == 5 and min(samples) > 0
    # More passes than one set of queries holds.
    assert clocks._by_timestamps(connection, lambda: [idle() for _ in range(300)]) > 0
    assert clocks._by_timestamps(connection, nothing) == 0 and connection.stamps is None


def test_check_compares_with_the_cpu_and_with_expect(webgpu):
    report = gl.check(call := call_for(dtype="bfloat16"), expect=squares)
    assert report and "compared with the CPU's in `out`" in str(report)
    [finding] = gl.check(call, expect=lambda args: {"out": args["x"]}).findings
    assert finding.kind == "mismatch" and not np.any(gl.to_numpy(call.args["out"]))


def test_sweep_debug_inspect_and_export_take_its_calls(webgpu):
    assert gl.sweep(call_for, sizes={"n": [1, 65]}, expect=squares).ok
    call = call_for()
    assert np.array_equal(gl.debug(call, block=(1,))["tile"], call.args["x"][64:128])
    assert "say nothing of the WebGPU shader" in webgpu.caveat(gl.inspect(call).arch)
    assert "def launch(" in gl.export(call)


def test_the_default_space_has_only_the_hint_that_counts(webgpu, no_tileiras):
    tuning = gl.tune(call := call_for(dtype="f2"))
    assert {name for trial in tuning.trials for name in trial.config} == {"num_worker_warps"}
    assert all(trial.status == "ok" and trial.median_us for trial in tuning.trials)
    assert tuning.verdict.endswith(f"on the {webgpu.name}") and gl.tune(call).cached
    assert ("of CPU time" in tuning.verdict) == webgpu.adapter.software
    tuning.best()
    assert np.array_equal(call.args["out"], gl.to_numpy(call.args["x"]) ** 2)


def test_a_search_finds_the_wrong_and_the_unfit(webgpu, no_tileiras):
    call = square[16].bind(*call_for().values)
    tuning = gl.tune(call, {"T": [64, 32, 100, 2**22]}, expect=squares)
    assert [trial.status for trial in tuning.trials] == ["ok", "wrong", "failed", "skipped"]


def test_what_a_scatter_leaves_is_kept_in_a_search(webgpu):
    call = place[1].bind(sent([5, 0, 2, 7], "i4"), sent([1, 2, 3, 4], "f4"), sent([9] * 8, "f4"))
    expect = {"out": [2, 9, 3, 9, 9, 1, 9, 4]}
    assert (tuning := gl.tune(call, [{}], expect=expect)).winner
    assert str(tuning).splitlines()[-1].strip().startswith("the call as it is")


def test_autotune_searches_automatically_and_keeps_its_choice(
    webgpu, no_tileiras, monkeypatch, tmp_path
):
    monkeypatch.setattr("gpulab.measure.auto.searching._rounds", lambda timed: (1, 3))
    x, out, _ = call_for(2000).values
    gl.autotune(square, table=tmp_path / "tuned.json")[grid](x, out, T=64)
    assert np.array_equal(out, gl.to_numpy(x) ** 2)
    text = json.dumps(json.loads((tmp_path / "tuned.json").read_text()))
    assert f'"gpu": "{webgpu.name}"' in text and "wgpu " in text and '"T": ' in text


def test_gradients_are_webgpu_arrays(webgpu):
    call = call_for()
    for seed in (2.0, sent(np.full(1001, 2), "f4")):
        found = gl.grad(call)({"out": seed})["x"]
        assert found.device is webgpu
        np.testing.assert_allclose(found, 4 * gl.to_numpy(call.args["x"]), rtol=1e-6)
    call = place[1].bind(sent([5, 0, 2, 7], "i4"), sent([1, 2, 3, 4], "f4"), sent([9] * 8, "f4"))
    assert np.array_equal(gl.grad(call)({"out": sent(range(8), "f4")})["x"], [5, 0, 2, 7])
