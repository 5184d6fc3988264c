"""`args` of gl.integrate and gl.sample, and an integral that reuses another's grids."""

import ctypes
import math
import pickle

import numba
import numpy as np
import pytest
from numba.core import event

import gpulab as gl
from gpulab.backends.cuda import linking
from gpulab.stats import arguments, moments, objectives, on_cuda

BOX = [(0, 2)]


def decay(x, rate):
    return math.exp(-rate * x[0])


def area(rate):
    return -math.expm1(-2 * rate) / rate


def test_new_values_need_no_compile(xp, monkeypatch):
    first = gl.integrate(decay, BOX, args=(1.0,), samples=20_000, seed=0)
    gl.sample(decay, BOX, 10, args=(1.0,))
    monkeypatch.delattr(linking, "build")
    with event.install_recorder("numba:compile") as compiles:
        for args in (0.5,), [np.float32(2)], np.array([3.0]), xp.asarray([4.0]):
            rate = float(args[0])
            for options in {"samples": 20_000, "seed": 0}, {"reuse": first}:
                found = gl.integrate(decay, BOX, args=args, **options)
                assert abs(found.value - area(rate)) < 4 * found.error < 0.05 * found.value
        points = gl.sample(decay, BOX, 20_000, args=(20.0,), seed=0)
    assert not compiles.buffer
    assert float(points.mean()) == pytest.approx(1 / 20, rel=0.03)


def mixed(x, scale, index, doubled, reals, wholes):
    return (2 if doubled else 1) * scale * (reals[-1] * len(reals) + wholes[index] % 10)


MIXED = 0.5, 1, True, np.float32([1, 0, 3])[::2], [7, 2**60 + 1]


def test_each_kind_of_argument(xp):
    for args, height in (MIXED, 13), ((-1.0, 0, False, xp.ones(2), xp.full(2, 5, "u1")), -7):
        assert gl.integrate(mixed, BOX, args=args, samples=1000).value == pytest.approx(2 * height)
    with pytest.raises(gl.LaunchError, match="`mixed`, index 2 is out of bounds"):
        gl.integrate(mixed, BOX, args=(0.5, 2, *MIXED[2:]))


def test_a_gpus_kernel_unpacks_the_arguments_that_were_packed():
    args = arguments.extra(MIXED)
    words = on_cuda._words(args)
    reals, wholes = (
        words.ctypes.data_as(ctypes.POINTER(t)) for t in (ctypes.c_double, ctypes.c_int64)
    )
    found = eval(
        on_cuda._unpacking(args), {"carray": numba.carray, "reals": reals, "wholes": wholes}
    )
    np.testing.assert_equal(found, MIXED)
    image = on_cuda.image_around(objectives.guarded(mixed), "proposals.cu", "sm_90", 1, args=args)
    assert b".text.weigh" in image.cubin and b".text.moments" in image.cubin


def test_reused_grids_give_one_answer_that_is_far_within_its_error(xp):
    for seed in range(5):
        first = gl.integrate(decay, BOX, args=(1.0,), samples=50_000, seed=seed)
        found = gl.integrate(decay, BOX, args=(2.0,), reuse=first)
        assert abs(found.value - area(2)) < 0.05 * found.error
        for same in first, found, pickle.loads(pickle.dumps(first)):
            assert gl.integrate(decay, BOX, args=(2.0,), reuse=same) == found
    with pytest.warns(RuntimeWarning, match="was 0 .* `reuse` don't suit"):
        gl.integrate(decay, BOX, args=(math.inf,), reuse=first)
    for rate, word in (math.nan, "NaN"), (-400.0, "infinite"):
        with pytest.raises(gl.LaunchError, match=f"{word} at .* with the args {rate:.0f}"):
            gl.integrate(decay, BOX, args=(rate,), reuse=first)


@pytest.mark.gpu
def test_both_backends_fill_reused_grids_alike(monkeypatch):
    first = gl.integrate(decay, BOX, args=(1.0,), samples=100_001, seed=0)
    on_gpu = gl.integrate(decay, BOX, args=(2.0,), reuse=first)
    monkeypatch.setenv("GPULAB_DEVICE", "cpu")
    on_cpu = gl.integrate(decay, BOX, args=(2.0,), reuse=first)
    assert (on_gpu.value, on_gpu.error) == pytest.approx((on_cpu.value, on_cpu.error), rel=1e-11)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_moments_merge_at_any_scale(scale):
    values = np.r_[np.zeros(5), np.random.default_rng(0).normal(3, 2, 95)]
    rows = np.array([moments.of(part * scale) for part in np.split(values, [5, 6, 40])])
    peak = abs(values).max()
    expected = 100, peak * scale, values.mean() / peak, 100 * values.var() / peak**2
    np.testing.assert_allclose(moments.merged(rows), expected)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (1.0, r"`args` is a float. .* args=\(mu,\)"),
        ({"rate": 1.0}, "`args` is a dict"),
        ((), "given 1 argument"),
        ((1.0, 2.0), "given 3 arguments"),
        (("fast",), r"`args\[0\]` must hold real numbers"),
        ((1.0, 1j), r"`args\[1\]` must hold real numbers"),
        ((2**63,), "int64 can't"),
        ((10**30,), "at most 64 bits"),
        (([[1.0], [2.0, 3.0]],), "must hold real numbers"),
        ((np.eye(2),), "a number or a 1-D array"),
        (([True],), "array of bools"),
        ((np.ma.masked,), r"`args\[0\]` has masked"),
        (np.ma.masked_all(1), "`args` has masked"),
    ],
)
def test_bad_args(args, words):
    for job in gl.integrate, lambda *given, args: gl.sample(*given, 5, args=args):
        with pytest.raises(gl.Error, match=words):
            job(decay, BOX, args=args)


def test_bad_reuse():
    first = gl.integrate(decay, BOX, args=(1.0,), samples=1000, seed=0)
    for options, words in [
        ({"reuse": first.value}, "an earlier result"),
        ({"seed": 0}, "`seed` belongs"),
        ({"samples": 1000}, "`samples` belongs"),
        ({"bounds": [(0, 3)]}, r"cover \[\[0.0, 2.0\]\]"),
    ]:
        with pytest.raises(gl.LaunchError, match=words):
            gl.integrate(decay, **{"bounds": BOX, "args": (1.0,), "reuse": first, **options})
