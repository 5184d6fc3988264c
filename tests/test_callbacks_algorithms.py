import math

import numpy as np
import pytest
from support import define

import gpulab as gl

scipy = pytest.importorskip("scipy")
ROOT_2_PI = math.sqrt(2 * math.pi)
FIT_BOUNDS = [(0, 10), (0.01, 5), (0, 1), (0.01, 5)]


def rosenbrock(p):
    total = 0.0
    for i in range(len(p) - 1):
        total += 100 * (p[i + 1] - p[i] ** 2) ** 2 + (1 - p[i]) ** 2
    return total


def density(x, mean, width, share, rate):
    signal = np.exp(-0.5 * ((x - mean) / width) ** 2) / (width * ROOT_2_PI)
    return share * signal + (1 - share) * rate * np.exp(-rate * x) / (1 - np.exp(-10 * rate))


def nll(p, x):
    return -math.log(density(x, p[0], p[1], p[2], p[3]))


def events():
    random = np.random.default_rng(0)
    x = np.concatenate([random.normal(5, 0.5, 12_000), random.exponential(3, 30_000)])
    return x[x < 10]


def peak(x):
    distance = 0.0
    for each in x:
        distance += (each - 0.4) ** 2
    return math.exp(-distance / (2 * 0.02**2)) / (0.02 * ROOT_2_PI) ** len(x)


def shapes(p):
    """Many functions for one compilation: p[2] is fixed, and chooses."""
    x, y, which = p
    return (
        (x * x - 1) ** 2 + y * y,
        (x / 1e8 - 3) ** 2 + (y * 1e8 - 2) ** 2,
        1e-20 * rosenbrock(p[:2]),
        x - math.log(x) + y * y,
        x + y * y,
        (x - 1) ** 4 + y * y,
        math.exp(-x) + y * y,
        (x + y - 1) ** 2,
        y * y,
        math.sqrt(x) + y * y,
        math.nan,
        math.cos(3 * x) + (x - 3) ** 2 / 10 + y * y,
    )[int(which)]


def minimize_shape(which, start, x_bounds=None):
    start = np.insert(np.array(start, float), 2, which, axis=-1).tolist()
    return gl.minimize(shapes, start, bounds=[x_bounds, None, (which, which)])


def test_rosenbrock_agrees_with_scipy(xp):
    fit = gl.minimize(rosenbrock, [-1.2, 1, 0])
    covariance = np.linalg.inv(scipy.optimize.rosen_hess(np.ones(3)))
    assert fit.converged
    assert fit.fun < 1e-12
    np.testing.assert_allclose(fit.x, 1, atol=1e-6)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=1e-3)
    np.testing.assert_allclose(fit.errors, np.sqrt(covariance.diagonal()), rtol=1e-3)
    bounds = [(None, 0.5), (None, None), (0.3, 2)]
    fit = gl.minimize(rosenbrock, [0.4, 0.3, 1], bounds=bounds)
    theirs = scipy.optimize.minimize(rosenbrock, [0.4, 0.3, 1], bounds=bounds, tol=1e-14)
    assert fit.converged
    np.testing.assert_allclose(fit.x, theirs.x, atol=1e-5)


def test_a_fit_agrees_with_scipy(xp):
    x, start = events(), [4.5, 1, 0.5, 0.5]
    total = lambda p: -np.log(density(x, *p)).sum()
    fit = gl.minimize(nll, start, data=xp.asarray(x), bounds=FIT_BOUNDS)
    theirs = scipy.optimize.minimize(total, start, bounds=FIT_BOUNDS, jac="3-point", tol=1e-15)
    slope = lambda p: scipy.optimize.approx_fprime(p, total, 1e-4)
    covariance = np.linalg.inv(scipy.optimize.approx_fprime(theirs.x - 1e-4, slope, 1e-4))
    assert fit.converged
    assert fit.fun == pytest.approx(theirs.fun, abs=1e-5)
    assert (abs(fit.x - theirs.x) < 0.01 * fit.errors).all()
    np.testing.assert_allclose(fit.errors, np.sqrt(covariance.diagonal()), rtol=0.01)
    again = gl.minimize(nll, [[5, -1, 2, 1], start, start], data=xp.asarray(x), bounds=FIT_BOUNDS)
    assert (abs(again.x - fit.x) < 0.01 * fit.errors).all()


def test_a_fit_agrees_with_iminuit():
    iminuit, x = pytest.importorskip("iminuit"), events()
    theirs = iminuit.Minuit(lambda p: -np.log(density(x, *p)).sum(), [4.5, 1, 0.5, 0.5])
    theirs.errordef, theirs.limits, theirs.fixed[3] = 0.5, FIT_BOUNDS, True
    theirs.migrad().hesse()
    fit = gl.minimize(nll, [4.5, 1, 0.5, 9], data=x, bounds=[*FIT_BOUNDS[:3], (0.5, 0.5)])
    assert (abs(fit.x - theirs.values) <= 0.05 * fit.errors).all()
    np.testing.assert_allclose(fit.covariance, theirs.covariance, rtol=0.01, atol=1e-8)


def test_rows_of_a_strided_float32_table(xp):
    x = np.linspace(0, 1, 70_001)
    table = np.stack([x, 2 + 3 * x + np.random.default_rng(0).normal(size=len(x))]).astype("f4")
    half_chi2 = lambda p, row: (row[1] - p[0] - p[1] * row[0]) ** 2 / 2
    fit = gl.minimize(half_chi2, [0, 0], data=xp.asarray(table).T)
    line, covariance = np.polyfit(*table.astype("f8"), 1, cov="unscaled")
    np.testing.assert_allclose(fit.x, line[::-1], rtol=1e-6)
    np.testing.assert_allclose(fit.covariance, covariance[::-1, ::-1], rtol=1e-4)


@pytest.mark.parametrize(
    ("which", "start", "bounds", "answer", "tolerance"),
    [
        pytest.param(0, (0, 0), None, (1, 0), 1e-6, id="from a saddle"),
        pytest.param(1, (0, 0), None, (3e8, 2e-8), 1e-14, id="unlike scales"),
        pytest.param(2, (-1.2, 1), None, (1, 1), 1e-5, id="tiny values"),
        pytest.param(3, (30, 1), None, (1, 0), 1e-6, id="NaN on the way"),
        pytest.param(4, (1, 1), (0, 5), (0, 0), 1e-6, id="held by a bound"),
        pytest.param(5, (3, 1), None, (1, 0), 1e-2, id="quartic"),
    ],
)
def test_awkward_minima(xp, which, start, bounds, answer, tolerance):
    fit = minimize_shape(which, start, bounds)
    assert fit.converged
    assert fit.errors[2] == 0
    np.testing.assert_allclose(abs(fit.x[:2]), answer, rtol=1e-6, atol=tolerance)


@pytest.mark.parametrize("which", [4, 6, 7, 8, 9, 10])
def test_no_minimum_never_passes_for_one(xp, which):
    fit = minimize_shape(which, (3, 1))
    assert not fit.converged
    assert np.isnan(fit.errors).all()
    assert np.isnan(fit.covariance).all()
    assert "NOT CONVERGED" in str(fit)


def test_nan_in_the_data_fails_the_fit(xp):
    x = events()
    x[777] = np.nan
    fit = gl.minimize(nll, [5, 0.5, 0.3, 0.3], data=xp.asarray(x))
    assert not fit.converged
    assert "NaN" in fit.message


def test_the_best_of_many_starts_wins(xp):
    assert minimize_shape(11, (-5, 1)).fun > 0
    fit = minimize_shape(11, [(x, 1) for x in np.linspace(-9, 9, 300)])
    assert fit.converged
    assert fit.x[0] == pytest.approx(3.1385, abs=1e-3)
    assert minimize_shape(3, [(-1, 0), (2, 0)]).converged  # the first start is NaN


def test_todays_globals_are_used(xp):
    space = define("def f(x): return K * TABLE[0]", K=1.0, TABLE=np.ones(1))
    area = lambda: gl.integrate(space["f"], [(0, 2)], samples=1000).value
    assert area() == pytest.approx(2)
    space["K"] = 3.0
    assert area() == pytest.approx(6)
    space["TABLE"][0] = 5
    assert area() == pytest.approx(30)


def test_an_array_that_is_a_default_is_read_as_it_is_today(xp):
    table = np.ones(1)
    area = lambda: gl.integrate(lambda x, t=table: t[0], [(0, 2)], samples=1000).value
    assert area() == pytest.approx(2)
    table[0] = 5
    assert area() == pytest.approx(10)


@pytest.mark.parametrize(
    ("f", "bounds", "truth", "samples"),
    [
        (lambda x: math.sin(x[0]) * x[1], [(0, 5), (-1, 3)], 4 * (1 - math.cos(5)), 10_000),
        (lambda x: x[0] ** 2 + x[1] ** 2 + x[2] ** 2 < 1, [(-1, 1)] * 3, 4 * math.pi / 3, 10_000),
        (peak, [(0, 1)] * 5, 1, 60_000),
    ],
)
def test_the_error_covers_as_often_as_it_claims(xp, f, bounds, truth, samples):
    results = [gl.integrate(f, bounds, samples=samples, seed=seed) for seed in range(100)]
    pulls = np.array([abs(each.value - truth) / each.error for each in results])
    assert 55 <= (pulls < 1).sum() <= 81  # 68, within 2.8 standard deviations
    assert (pulls < 2).sum() >= 89
    assert pulls.max() < 4.5


def test_adapting_beats_plain_sampling_on_a_narrow_peak(xp):
    mean_square = (1 / (2 * math.sqrt(math.pi) * 0.02)) ** 5
    plain_error = math.sqrt((mean_square - 1) / 10**6)
    result = gl.integrate(peak, [(0, 1)] * 5, samples=1e6, seed=0)
    assert result.error < plain_error / 100
    assert abs(result.value - 1) < 4 * result.error


def test_an_error_that_cannot_be_trusted_says_so(xp):
    with pytest.warns(RuntimeWarning, match="few points"):
        gl.integrate(peak, [(0, 1)] * 5, samples=1000, seed=0)
    with pytest.warns(RuntimeWarning, match="was 0"):
        gl.integrate(peak, [(9, 10)] * 5, samples=1000, seed=0)


def ridge(x):
    return 1e-200 * math.exp(-(x[0] ** 2 - 1.6 * x[0] * x[1] + x[1] ** 2) / (2 * 0.36))


def test_samples_pass_kolmogorov_smirnov(xp):
    points = gl.sample(ridge, [(-7, 7), (-8, 9)], 200_000, seed=1)
    assert isinstance(points, xp.ndarray)
    assert points.shape == (200_000, 2)
    x, y = gl.to_numpy(points).T
    for standard in (x, y, (y - 0.8 * x) / 0.6, (x[1:] - x[:-1])[::2] / math.sqrt(2)):
        assert scipy.stats.kstest(standard, "norm").pvalue > 0.001
    narrow = gl.to_numpy(gl.sample(peak, [(0, 1)] * 5, 20_000, seed=2))
    assert scipy.stats.kstest((narrow.ravel() - 0.4) / 0.02, "norm").pvalue > 0.001
    assert gl.sample(ridge, [(0, 1)] * 2, 0).shape == (0, 2)


def test_the_seed_decides_the_answer(xp):
    for run in (
        lambda seed: gl.integrate(peak, [(0, 1)] * 5, samples=300_000, seed=seed).value,
        lambda seed: gl.sample(peak, [(0, 1)] * 5, 1000, seed=seed).tolist(),
    ):
        assert run(1) == run(1) != run(2)
        assert run(None) != run(None)


@pytest.mark.gpu
def test_both_backends_draw_the_same_points(monkeypatch):
    run = lambda: gl.integrate(ridge, [(-3, 3)] * 2, samples=10**5, seed=3)
    on_gpu = run()
    monkeypatch.setenv("GPULAB_DEVICE", "cpu")
    assert abs(run().value - on_gpu.value) < 1e-3 * on_gpu.error


@pytest.mark.gpu
def test_a_fit_takes_a_tensor():
    torch, x = pytest.importorskip("torch"), events()
    fits = [gl.minimize(nll, [5, 0.5, 0.3, 0.3], data=d) for d in (torch.tensor(x).cuda(), x)]
    np.testing.assert_allclose(fits[0].x, fits[1].x, rtol=1e-5)


def root(x):
    return math.sqrt(x[0]) - 0.5


def test_values_that_are_no_density_or_no_number(xp):
    with pytest.raises(gl.LaunchError, match=r"NaN at \[-0\."):
        gl.integrate(root, [(-1, 1)])
    with pytest.raises(gl.LaunchError, match="NaN at"):
        gl.sample(root, [(-1, 1)], 10)
    with pytest.raises(gl.LaunchError, match=r"negative at \[0\.[012]"):
        gl.sample(root, [(0, 1)], 10)
    with pytest.raises(gl.LaunchError, match="was 0 at all"):
        gl.sample(peak, [(9, 10)] * 5, 10)


def overwrite(p):
    p[0] = 1
    return p[0]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: gl.minimize(rosenbrock, []), "shape"),
        (lambda: gl.minimize(rosenbrock, [0] * 65), "1 to 64"),
        (lambda: gl.minimize(rosenbrock, [1, math.nan]), "NaN"),
        (lambda: gl.minimize(rosenbrock, ["a"]), "real numbers"),
        (lambda: gl.minimize(rosenbrock, [1, 1], bounds=[(0, 1)]), "1 pairs"),
        (lambda: gl.minimize(rosenbrock, [1], bounds=[(2, 1)]), "below its high"),
        (lambda: gl.minimize(rosenbrock, [1], bounds=(0, 1)), "list of pairs"),
        (lambda: gl.minimize(rosenbrock, [1], data=[1.0]), "given 2 arguments"),
        (lambda: gl.minimize(nll, [1] * 4, data=[]), "one row or more"),
        (lambda: gl.minimize(nll, [1] * 4, data=[1j]), "real numbers"),
        (lambda: gl.minimize(nll, [1] * 3, data=[1.0]), "line .*index 3 is out of bounds"),
        (lambda: gl.minimize(overwrite, [0]), "may not change"),
        (lambda: gl.minimize(math.sin, [0]), "Expected a Python function"),
        (lambda: gl.integrate(lambda x: x, [(0, 1)]), "float64 is needed"),
        (lambda: gl.integrate(root, [(0, math.inf)]), "finite"),
        (lambda: gl.integrate(root, [(0, 1e200)] * 2), "volume .* 1e400"),
        (lambda: gl.sample(root, [(0, 1e-6)] * 64, 9), "volume .* 1e-384"),
        (lambda: gl.integrate(root, [(0, 1)], samples=10), "from 1,000"),
        (lambda: gl.integrate(root, [(0, 1)], seed=-1), "seed"),
        (lambda: gl.sample(root, [(0, 1)], 2.5), "whole number"),
    ],
)
def test_bad_input(job, words):
    with pytest.raises(gl.Error, match=words):
        job()
