import statistics

import cuda.tile as ct
import numpy as np
import pytest
from support import add, add_call, assert_equal, cover_2d, increment, matmul_call, normal

import gpulab as gl
from gpulab.backends.cuda.architectures import ARCHITECTURES
from gpulab.examples import attention, gemm, histogram, stencil
from gpulab.measure import on_cpu, roofline
from gpulab.measure.copies import Copy
from gpulab.measure.timing import timing_of
from gpulab.measure.traffic import traffic_of
from gpulab.results import percent
from gpulab.runtime.devices import host


def test_a_timing_says_where_it_was_taken(xp):
    call = add_call()
    timing = gl.bench(call)
    assert (timing.device == "cpu") == ("CPU time" in str(timing)) == (xp is np)
    assert len(timing.samples_us) >= 3
    assert 0 < timing.median_us == statistics.median(timing.samples_us)
    assert (timing.bytes_moved, timing.flops, timing.speedup) == (12_000, 1024, None)
    assert timing.gb_per_s == pytest.approx(12 / timing.median_us)
    assert timing.tflops == pytest.approx(1024e-6 / timing.median_us)
    assert not call.args["out"].any()


def test_any_callable_and_a_baseline(xp):
    x, runs = xp.zeros(100), []
    timing = gl.bench(lambda: runs.append(x + 1), baseline=add_call())
    assert len(runs) >= len(timing.samples_us)
    assert timing.speedup > 0
    assert timing.bytes_moved is timing.flops is timing.gb_per_s is timing.tflops is None
    with pytest.raises(gl.LaunchError, match="takes a Call or a function, not NoneType"):
        gl.bench(None)
    with pytest.raises(gl.LaunchError, match="takes a Call or a function, not ndarray"):
        gl.bench(add_call(), baseline=x + 1)


def test_each_run_of_an_update_in_place_starts_from_the_inputs(xp):
    @gl.kernel
    def once(x):
        value = ct.load(x, (0,), ())
        ct.assert_(value == 0, "the state of an earlier run")
        ct.store(x, (0,), value + 1)

    x = xp.zeros(1, "i4")
    assert gl.bench(once[1].bind(x)).bytes_moved == 8
    assert x[0] == 0


def test_copies_keep_strides_alignment_and_aliasing(xp):
    whole = xp.arange(64, dtype="f4")
    call = add[1].bind(whole[1:33:2], xp.ones(16, "f4"), whole[3:19], 16)
    copy = Copy(call, everything=True).call
    assert copy.binding.key == call.binding.key
    assert copy.arrays[2].address - copy.arrays[0].address == 8
    copy()
    assert_equal(whole, np.arange(64))
    assert_equal(copy.args["out"], np.arange(2, 34, 2))
    assert copy.args["a"][1] == copy.args["out"][0]


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


@gl.kernel
def gathers_a_range(x, out):
    i = ct.bid(0) * 64 + ct.arange(64, dtype=ct.int32)
    ct.scatter(out, i, ct.gather(x, 2 * i) * 2.0)


@gl.kernel
def stops_by_data(x):
    while ct.load(x, (0,), ()) < 9:
        ct.store(x, (0,), ct.load(x, (0,), ()) + 1)


@gl.kernel
def skips_odd_blocks(items, out):
    if ct.bid(0) % 2:
        return
    ct.store(out, (ct.bid(0),), ct.exp(ct.load(items[ct.bid(0)], (0,), (4,))))


TRAFFIC = {
    "gemm": (
        lambda: matmul_call(128, 64, 96),
        2 * 96 * (128 + 64) + 4 * 128 * 64,
        2 * 128 * 64 * 96,
    ),
    "large gemm": (
        lambda: gemm.bind(*(zeros(8192, 8192, dtype="f2") for _ in "abc")),
        6 * 8192**2,
        2 * 8192**3,
    ),
    "ragged": (lambda: increment[cover_2d].bind(zeros(10, 9), zeros(10, 9), 4, 8), 720, 6 * 32),
    "part": (lambda: increment[1, 2].bind(zeros(10, 9), zeros(10, 9), 4, 8), 2 * 4 * 36, 64),
    "passed twice": (lambda: add[2].bind(a := zeros(8), a, zeros(8), 4), 64, 8),
    "empty grid": (lambda: add[0].bind(zeros(8), zeros(8), zeros(8), 4), 0, 0),
    "stencil": (lambda: stencil.bind(zeros(10, 258), zeros(8, 256)), 4 * (2576 + 2048), 7 * 2048),
    "known gather": (lambda: gathers_a_range[2].bind(zeros(200), zeros(100)), 800, 128),
    "list": (lambda: skips_odd_blocks[3].bind([zeros(4), zeros(4), zeros(3)], zeros(12)), 60, 8),
    "histogram": (
        lambda: histogram.histogram[1].bind(zeros(9, dtype="i4"), zeros(1, 4, dtype="i4"), 1024),
        36 + 8,
        0,
    ),
    "lookup": (
        lambda: looks_up[1].bind(zeros(50), np.arange(20, dtype="i4") % 5, zeros(20)),
        180,
        0,
    ),
    "loop by data": (lambda: stops_by_data[1].bind(zeros(1)), 8, 9),
}


@pytest.mark.parametrize("name", TRAFFIC)
def test_bytes_and_flops(name):
    make, *expected = TRAFFIC[name]
    found = traffic_of(make())
    assert [found.bytes_moved, found.flops] == expected
    assert found.on_data == (name in ("histogram", "lookup", "loop by data"))


@gl.kernel
def looks_up(table, keys, out):
    ct.store(out, (ct.bid(0),), ct.gather(table, ct.load(keys, (ct.bid(0),), (1024,))))


@pytest.mark.parametrize("entries", [100, 2**22])
def test_a_large_gather_is_estimated_from_a_sample(xp, entries, monkeypatch):
    monkeypatch.setattr("gpulab.backends.cpu.tracing.SAMPLE_LANES", 2**19)
    keys = np.random.default_rng(0).integers(0, entries, 2**22, "i4")
    call = looks_up[4096].bind(xp.zeros(entries, "f4"), xp.asarray(keys), xp.zeros(2**22, "f4"))
    timing = timing_of(call, [1.0])
    distinct = np.count_nonzero(np.bincount(keys))
    assert timing.bytes_moved == pytest.approx(4 * (2**23 + distinct), rel=0.03)
    assert "estimated on this data, from" in str(timing)


def test_the_roof(monkeypatch):
    h100 = ARCHITECTURES["sm_90"]
    assert roofline.peak_flops(h100, "f64", True) == 2 * roofline.peak_flops(h100, "f64", False)
    assert (percent(0.00004), percent(0.999), percent(4.66)) == ("0.004%", "99%", "466%")
    monkeypatch.setattr(on_cpu, "_best_on_host", [1e-6, 1e-6])
    roof = on_cpu.roof(host(), ("f32", False), 1e-3, 0)
    assert roof.gb_per_s > 1e-3
    assert "measured again" in roof.beyond


def test_flops_follow_loops_that_differ_between_blocks():
    q = normal(1, 1024, 64)
    products = 4 * 128 * 128 * 64 * sum(range(1, 9))
    assert products < traffic_of(attention.bind(q, q, q, q.copy())).flops < 1.05 * products


def test_compare(xp):
    found = gl.compare(
        {"tiles": add_call, "<plain>": lambda n: lambda: xp.ones(n)}, over=iter([256, 512])
    )
    assert [list(row) for row in found.timings.values()] == [[256, 512]] * 2
    assert found.timings["tiles"][512].bytes_moved == 12 * 512
    assert str(found).splitlines()[1].split() == ["size", "tiles", "<plain>"]
    assert str(found).count("(1.00×)") >= 2


@pytest.mark.parametrize(
    ("makers", "sizes", "message"),
    [
        ({}, [1], "dict of names"),
        ({"a": add_call}, [], "one or more sizes"),
        ({"a": str}, [1], "'a' returned str"),
    ],
)
def test_what_cant_be_compared(makers, sizes, message):
    with pytest.raises(gl.LaunchError, match=message):
        gl.compare(makers, over=sizes)
