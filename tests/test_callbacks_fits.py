"""gl.minimize on hard problems, beside iminuit; its columns; masks; and printed digits."""

import math

import hard_minima
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import define

import gpulab as gl
from gpulab.stats.digits import with_error


@pytest.mark.parametrize("name", hard_minima.MINIMA)
def test_standard_minima(xp, name):
    start, least = hard_minima.MINIMA[name]
    fit = hard_minima.minimize(name, start)
    assert fit.converged
    assert fit.fun == pytest.approx(least, rel=1e-5, abs=1e-10)


@pytest.mark.parametrize("name", hard_minima.MINIMA)
def test_standard_minima_beside_iminuit(name):
    iminuit, (start, _) = pytest.importorskip("iminuit"), hard_minima.MINIMA[name]
    fit, rest = hard_minima.minimize(name, start), hard_minima.fixed(name, start)
    theirs = iminuit.Minuit(lambda p: hard_minima.objective(np.r_[p, rest]), np.array(start, float))
    theirs.errordef, theirs.tol = 0.5, 1e-4
    with np.errstate(all="ignore"):
        theirs.migrad(20_000).hesse()
    assert fit.fun <= theirs.fval * (1 + 1e-10) + 1e-12
    if name not in ("Powell, badly scaled", "Meyer", "Box"):  # there Minuit's Hessian is far out
        np.testing.assert_allclose(fit.errors[: len(start)], theirs.errors, rtol=0.01)


def test_meyers_errors_are_those_of_its_exact_hessian(xp):
    fit = hard_minima.minimize("Meyer", hard_minima.MINIMA["Meyer"][0])
    (a, b, c), y = fit.x[:3], np.array(hard_minima.MEYER)
    t = 1 / (50 + 5 * np.arange(16) + c)
    model, zero = a * np.exp(b * t), 0 * t
    slopes = np.array([zero + 1 / a, t, -b * t**2])  # of the model's logarithm
    bends = np.array(
        [[zero - a**-2, zero, zero], [zero, zero, -t * t], [zero, -t * t, 2 * b * t**3]]
    )
    hessian = 2 * (slopes * model * (2 * model - y)) @ slopes.T + 2 * bends @ (model * (model - y))
    np.testing.assert_allclose(fit.errors[:3], np.linalg.inv(hessian).diagonal() ** 0.5, rtol=0.01)


@pytest.mark.parametrize("name", hard_minima.NO_MINIMA)
def test_a_slope_that_levels_off_is_no_minimum(xp, name):
    fit = hard_minima.minimize(name, hard_minima.NO_MINIMA[name])
    assert not fit.converged
    assert np.isnan(fit.errors).all()


def test_a_minimum_with_a_singular_hessian_is_found_but_has_no_errors(xp):
    fit = hard_minima.minimize("Powell, singular", (3, -1, 0, 1))
    assert abs(fit.x[:4]).max() < 1e-2
    assert not fit.converged


def polynomial(p, row):
    return (row[1] - p[0] - p[1] * row[0] - p[2] * row[0] ** 2) ** 2 / 2


@pytest.mark.parametrize(
    ("origin", "degree", "reachable"),
    [(0, 1, True), (1e6, 1, True), (1.7e9, 1, True), (2000, 2, True), (1e13, 1, False), (1e7, 2, False)],
)  # fmt: skip
def test_a_fit_far_from_the_origin_is_right_or_says_that_it_failed(xp, origin, degree, reachable):
    for seed, count in enumerate([50] * 6 + [2000]):
        x = np.linspace(0, 49, count)
        y = 3 + 2 * x + np.random.default_rng(seed).normal(size=count)
        columns, bounds = (xp.asarray(origin + x), xp.asarray(y)), [None, None, None]
        bounds[2] = None if degree == 2 else (0, 0)
        fit = gl.minimize(polynomial, [0, 0, 0], columns=columns, bounds=bounds)
        (top, *_), covariance = np.polyfit(x, y, degree, cov="unscaled")
        assert fit.converged or not reachable
        if fit.converged:
            error = math.sqrt(covariance[0, 0])
            assert abs(fit.x[degree] - top) < error * (0.02 if reachable else 0.5)
            assert fit.errors[degree] == pytest.approx(error, rel=0.02)


def weighted(p, row):
    return row[1] * (row[0] - p[0]) ** 2 / 2


X, W = np.linspace(1, 5, 100) ** 2, np.arange(100) % 3
MEAN = np.average(X, weights=W)


def test_columns_of_different_dtypes(xp):
    for columns in (xp.asarray(X), xp.asarray(W)), [xp.asarray(X.repeat(2))[::2], W.tolist()]:
        fit = gl.minimize(weighted, [0], columns=columns)
        assert (fit.x[0], fit.errors[0]) == pytest.approx((MEAN, W.sum() ** -0.5), rel=1e-5)


def test_a_lazily_negated_tensor_is_fitted_as_it_reads(xp):
    torch = pytest.importorskip("torch")
    x, w = (torch.tensor(each, device="cpu" if xp is np else "cuda") for each in (-X, W))
    fit = gl.minimize(weighted, x[:1]._neg_view(), columns=(x._neg_view(), w))
    assert fit.x[0] == pytest.approx(MEAN)


def test_data_that_looks_like_columns_is_warned_of(recwarn):
    for data in (X, W), [X, W], (X.tolist(), W.tolist()):
        with pytest.warns(RuntimeWarning, match="2 rows of 100 values.*`columns`") as caught:
            gl.minimize(weighted, [0], data=data)
        assert caught[0].filename == __file__
    recwarn.clear()
    assert gl.minimize(weighted, [0], data=tuple(np.c_[X, W])).x[0] == pytest.approx(MEAN)
    assert not recwarn


MASKED = np.ma.masked_greater(X, 20)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": X, "columns": (X, W)}, "not both"),
        ({"columns": X}, "a tuple of arrays"),
        ({"columns": ()}, "a tuple of arrays"),
        ({"columns": (X, W[1:])}, r"`columns\[1\]` has shape \(99,\)"),
        ({"columns": (np.c_[X, X], W)}, "must be 1-D"),
        ({"columns": (X, None)}, "real numbers"),
        ({"columns": (X,)}, "index 1 is out of bounds"),
        ({"columns": (W, MASKED)}, r"`columns\[1\]` has masked"),
        ({"data": np.ma.stack([MASKED, W], axis=1)}, "`data` has masked"),
        ({"data": [[1.0, np.ma.masked]]}, "`data` has masked"),
        ({"columns": (X, W), "start": MASKED[-1:]}, "`start` has masked"),
        ({"columns": (X, W), "bounds": [MASKED[::99]]}, "`bounds` has masked"),
    ],
)
def test_bad_data(options, words):
    with pytest.raises(gl.LaunchError, match=words):
        gl.minimize(weighted, **{"start": [0], **options})


def test_masks_are_refused_by_every_other_entry_point():
    first = gl.cfunc("float64(CPointer(float64), float64)")(lambda x, y: x[0] + y)
    kernel = gl.CudaModule("__global__ void k(const void* x, double y) {}")["k"][1, 1]
    global_ = define("def f(x): return TABLE[0] * x[0]", TABLE=MASKED)["f"]
    for job in (
        lambda: first(MASKED, 1),
        lambda: kernel.bind(MASKED, 1),
        lambda: kernel.bind(MASKED * 1j, 1),
        lambda: gl.integrate(global_, [(0, 1)]),
        lambda: gl.integrate(lambda x, table=MASKED: table[0], [(0, 1)]),
        lambda: gl.sample(lambda x: x[0], [MASKED[::99]], 5),
        lambda: gl.cfunc("float64(CPointer(float64))")(global_),
    ):
        with pytest.raises(gl.Error, match=r"[Mm]asked"):
            job()
    for job in (lambda: first(X, np.ma.masked), lambda: kernel.bind(X, np.ma.masked)):
        with pytest.raises(gl.LaunchError, match="`y`"):
            job()


def test_a_mask_that_hides_nothing_is_no_obstacle():
    clear = np.ma.masked_less(X, 0)
    assert gl.minimize(weighted, [0], columns=(clear, W)).x[0] == pytest.approx(MEAN)
    space = define("def f(x): return TABLE[0]", TABLE=clear)
    assert gl.integrate(space["f"], [(0, 2)], samples=1000).value == pytest.approx(2)
    clear[0] = np.ma.masked
    with pytest.raises(gl.CompileError, match="masked"):
        gl.integrate(space["f"], [(0, 2)], samples=1000)


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (3.14159265, 0.00123, ("3.1416", "0.0012")),
        (1234567.891, 0.0996, ("1234567.89", "0.10")),
        (-2000.7, 345, ("-2000", "340")),
        (-1e-9, 0.5, ("0.00", "0.50")),
        (3.791234e-15, 1.3e-18, ("3.7912e-15", "1.3e-18")),
        (2.5, 0, ("2.5", "0")),
        (2.5, math.nan, ("2.5", "nan")),
    ],
)
def test_digits(value, error, shown):
    assert with_error(value, error) == shown


@given(st.floats(-9, 9), st.floats(1, 9.99), st.integers(-280, 280), st.integers(-12, 3))
def test_printing_loses_no_more_than_a_twentieth_of_the_error(value, error, scale, gap):
    value, error = value * 10.0**scale, error * 10.0 ** (scale + gap)
    shown = [*map(float, with_error(value, error))]
    assert shown == pytest.approx([value, error], rel=0, abs=0.051 * error)


def test_results_print_those_digits():
    assert "± 0.10" in (text := str(gl.minimize(weighted, [0], columns=(X, W))))
    assert f" {MEAN:.2f} " in text
    value, error = str(gl.integrate(lambda x: math.sin(x[0]), [(0, 9)], samples=9000)).split(" ± ")
    assert len(value) == len(error)
