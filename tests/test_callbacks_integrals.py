"""gl.integrate and gl.sample on standard hard problems, beside the vegas package."""

import math
import warnings

import numpy as np
import pytest

import gpulab as gl
from gpulab.callbacks.python_code import code_of
from gpulab.stats.grids import Mixture
from gpulab.stats.proposals import WHOLE_SHARE
from gpulab.stats.vegas import key_of, sampler_for

stats = pytest.importorskip("scipy.stats")
hard = pytest.importorskip("hard_integrals")
SAMPLES = 200_000
# Each with a bound on its relative error.
CASES = [
    ("gaussian", 24, 0.003),
    ("narrow gaussian", 12, 0.003),
    ("oscillatory", 20, 0.003),
    ("product peak", 20, 0.003),
    ("corner peak", 10, 0.003),
    ("cusp", 20, 0.003),
    ("step", 20, 0.003),
    ("singular", 10, 0.003),
    ("two peaks", 8, 0.003),
    ("three peaks", 8, 0.003),
    ("ball", 10, 0.01),
]


def integral(name, dims, samples=SAMPLES, seed=0):
    return gl.integrate(hard.integrand, hard.bounds(name, dims), samples=samples, seed=seed)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("name", "dims", "bound"), [*CASES, ("gaussian", 63, 0.003)])
def test_standard_integrals(xp, name, dims, bound):
    result, exact = integral(name, dims, 10**6 if dims > 50 else SAMPLES), hard.exact(name, dims)
    assert abs(result.value - exact) < 4 * result.error < 4 * bound * abs(exact)


@pytest.mark.parametrize(("name", "dims"), [case[:2] for case in CASES])
def test_the_error_is_no_larger_than_that_of_the_vegas_package(name, dims):
    vegas, gvar = pytest.importorskip("vegas"), pytest.importorskip("gvar")
    batch, which = code_of(hard.at_each).dispatcher, hard.NAMES.index(name)
    f = vegas.lbatchintegrand(lambda x: batch(np.array(x), which))
    gvar.ranseed(0)
    integrator = vegas.Integrator([(0, 1)] * dims)
    integrator(f, nitn=10, neval=SAMPLES // 20)
    theirs = integrator(f, nitn=10, neval=SAMPLES // 20)
    their_error = max(theirs.sdev, abs(theirs.mean - hard.exact(name, dims)) / 3)
    assert integral(name, dims).error < 1.25 * their_error


def test_the_error_of_several_grids_covers_as_often_as_it_claims(xp):
    results = [integral("two peaks", 5, 20_000, seed) for seed in range(40)]
    pulls = [(each.value - hard.exact("two peaks", 5)) / each.error for each in results]
    assert stats.kstest(pulls, "norm").pvalue > 0.01


@pytest.mark.parametrize("name", ["gaussian", "narrow gaussian", "cusp", "corner peak", "ball"])
def test_with_too_few_samples_it_is_right_or_warns(xp, name):
    for dims in (10, 24, 50):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", ".*Use more samples")
            result = integral(name, dims, 5000)
        assert caught or abs(result.value - hard.exact(name, dims)) < 4 * result.error


def test_a_sample_has_each_peak_in_its_proportion(xp):
    points = gl.to_numpy(gl.sample(hard.integrand, hard.bounds("two peaks", 8), 20_000, seed=0))
    upper = points[:, :8].mean(axis=1) > 0.5
    assert stats.binomtest(int(upper.sum()), len(upper)).pvalue > 0.001
    offsets = points[:, :8] - (1 + upper[:, None]) / 3
    assert stats.kstest(offsets.ravel() * 200**0.5, "norm").pvalue > 0.001


def test_the_seed_decides_the_answer_of_several_grids(xp):
    assert integral("three peaks", 6).value == integral("three peaks", 6).value


def ramp(x):
    return x[0] * x[1] - 0.5


@pytest.mark.parametrize("count", [300, 4096, 20_001])
@pytest.mark.parametrize("exponent", [0.01, 1, 4])
def test_a_rounds_shares_picks_and_tally(xp, count, exponent):
    rng, box = np.random.default_rng(count), np.array([[0.0, 0], [1, 1]])
    values, weights = rng.normal(size=count) * 1e-200, rng.uniform(0.5, 2, count)
    values[: count // 3] = weights[:5] = 0  # at the largest count, all the values of a GPU's block
    heights = abs(values) * 1e200 / np.maximum(weights, 0.5)
    right = heights**exponent * weights ** max(exponent, 1)
    with sampler_for(ramp, box, key_of(0), (), signed=True) as sampler:
        own, even = sampler.proposals, Mixture.even(box, 8)
        shares, worth = own.tempering(xp.asarray(values), xp.asarray(weights))(exponent)
        points = gl.to_numpy(own.locate(even, 7 + xp.arange(count)))
        picks, totals = own.picks(7, shares, 500), own.tally(even, 7, shares)
    shares = gl.to_numpy(shares)
    np.testing.assert_allclose(shares, right / right.max() * WHOLE_SHARE, rtol=1e-9, atol=2)
    assert worth == pytest.approx(right.sum() ** 2 / (right**2).sum())
    chosen = abs(picks[0][:, None] - points[:, 0]).argmin(axis=1)
    np.testing.assert_allclose(picks[:2].T, points[chosen], rtol=1e-12)
    assert abs(np.bincount(chosen, minlength=count) - 500 * right / right.sum()).max() < 1
    bins = (points[:, 1] * 8).astype(int)
    sums = [[shares[bins == n].sum(), (bins == n).sum()] for n in range(8)]
    assert totals[0, 1].tolist() == sums


def unlike_peaks(x):
    total = 0.0
    for centre, width, mass in ((0.2, 0.01, 0.2), (0.5, 0.03, 0.5), (0.8, 0.005, 0.3)):
        distance = ((x[0] - centre) ** 2 + (x[1] - centre) ** 2) / width**2
        total += mass * math.exp(-distance / 2) / (2 * math.pi * width**2)
    return total


def test_a_narrow_peak_beside_wide_ones_is_seldom_lost(xp):
    box = [(0, 1)] * 2
    results = [gl.integrate(unlike_peaks, box, samples=150_000, seed=seed) for seed in range(20)]
    assert sum(abs(each.value - 1) > 5 * each.error for each in results) <= 1
