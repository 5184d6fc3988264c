"""gl.objective under other libraries' minimisers, normalised likelihoods, and weights."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_work import CuPy, another_context, fill_late
from support import define

import gpulab as gl
from gpulab.stats import objectives, on_cuda

X = np.random.default_rng(0).exponential(2, 70_001)
START, LIMITS = (2.7, 2.7, 1.5), [(2.5, 9), (2.5, 9), (0, 2.3)]


def decay(p, t):
    return math.log(p[0]) + t / p[0]


def weighted(p, row):
    return row[1] * decay(p, row[0])


def total(tau, x=X):
    return len(x) * math.log(tau) + x.sum() / tau


def test_a_cost_is_the_sum_as_a_float(xp):
    cost = gl.objective(decay, data=xp.asarray(X))
    assert cost.errordef == 0.5
    assert "decay over 70,001 rows" in repr(cost)
    frozen = np.broadcast_to(3.0, 1)
    for p in [3], (3.0,), 3, np.float32([3]), frozen, xp.asarray([3.0, 9.0])[::2]:
        assert type(cost(p)) is float
        assert cost(p) == cost([3.0]) == pytest.approx(total(3), rel=1e-13)
    assert math.isnan(cost([-1]))
    assert math.isnan(cost([math.nan]))
    for rows in 1, 255, 2049:
        assert gl.objective(decay, xp.asarray(X[:rows]))([3]) == pytest.approx(total(3, X[:rows]))
    both = gl.objective(weighted, columns=(xp.asarray(X), xp.full(len(X), 2, "u1")))
    assert both([3]) == pytest.approx(2 * total(3), rel=1e-13)


def test_a_cost_with_no_data_follows_its_globals_and_any_number_of_parameters():
    space = define("def f(p): return K * p[-1]", K=2.0)
    cost = gl.objective(space["f"])
    assert (cost([1]), cost([1, 5])) == (2, 10)
    space["K"] = 3.0
    assert cost([1, 5]) == 15


def test_a_cost_owns_its_data_and_can_be_copied_and_shared_by_threads(xp):
    cost = gl.objective(decay, x := xp.array(X))
    x[:], cost.errordef = 0, 1
    for other in cost, copy.deepcopy(cost), pickle.loads(pickle.dumps(cost)):
        assert (other([3]), other.errordef) == (pytest.approx(total(3)), 1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cost, range(1, 41))) == [cost(tau) for tau in range(1, 41)]


def test_a_lazily_negated_tensor_is_summed_as_it_reads(xp):
    torch = pytest.importorskip("torch")
    x, p = (torch.tensor(-each, device="cpu" if xp is np else "cuda") for each in (X, np.ones(1)))
    assert gl.objective(decay, x._neg_view())(p._neg_view()) == pytest.approx(total(1))


def test_scipy_drives_it(xp):
    optimize, cost = pytest.importorskip("scipy.optimize"), gl.objective(decay, xp.asarray(X))
    for method in "L-BFGS-B", "Nelder-Mead":
        found = optimize.minimize(cost, [1], method=method, bounds=[(0.1, None)])
        assert found.x[0] == pytest.approx(X.mean(), rel=1e-4)
    assert optimize.minimize_scalar(cost, bounds=(1, 3)).x == pytest.approx(X.mean(), rel=1e-4)


def test_iminuit_finds_the_errors_the_interval_and_the_profile(xp):
    iminuit, x = pytest.importorskip("iminuit"), X[:20]
    minuit = iminuit.Minuit(gl.objective(decay, xp.asarray(x)), [1.0], name=["tau"])
    minuit.limits["tau"], minuit.tol, best = (0.1, None), 1e-4, total(x.mean(), x)
    assert minuit.migrad().hesse().minos().valid
    assert minuit.values["tau"] == pytest.approx(x.mean(), rel=1e-3)
    assert minuit.errors["tau"] == pytest.approx(x.mean() / math.sqrt(20), rel=1e-2)
    for end in minuit.merrors["tau"].lower, minuit.merrors["tau"].upper:
        assert total(minuit.values["tau"] + end, x) - best == pytest.approx(0.5, abs=0.01)
    taus, costs, _ = minuit.mnprofile("tau", size=5)
    assert costs == pytest.approx([total(tau, x) for tau in taus])


def test_iminuit_may_pass_the_parameters_by_name():
    iminuit = pytest.importorskip("iminuit")
    cost = gl.objective(lambda p: (p[0] - 1) ** 2 + (p[1] - 2) ** 2)
    for minuit in iminuit.Minuit(cost, name=["m", "s"], m=0, s=1), iminuit.Minuit(cost, [0, 1]):
        assert list(minuit.migrad().values) == pytest.approx([1, 2], abs=1e-3)


@pytest.mark.gpu
def test_a_tuple_of_gpu_arrays_is_pointed_to_columns():
    with pytest.raises(gl.LaunchError, match=r"tuple of GPU arrays.*`columns`"):
        gl.objective(weighted, data=(gl.xp.ones(3), gl.xp.ones(3)))


def scaled(x, a):
    return a * x[0]


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (
            lambda: gl.objective(lambda p, r: scaled(r, *p), X[:, None])([1]),
            r"write p\[0\], p\[1\]",
        ),
        (
            lambda: gl.objective(lambda p, r: scaled(r, p[0]), X)([1]),
            r"variable\. It .*x\[:, None\]",
        ),
        (lambda: gl.integrate(lambda x: math.exp(-x), [(0, 1)]), r"as in x\[0\]"),
        (lambda: gl.integrate(scaled, [(0, 1)], args=np.ones(2)), r"args=\(p,\)"),
    ],
)
def test_a_mistake_with_shapes_gets_its_cure(mistake, cure):
    with pytest.raises(gl.Error, match=cure):
        mistake()


def ridge(x, a, b, c):
    return math.exp(-(a * x[0] ** 2 + b * x[1] ** 2) / 2 + c * x[0] * x[1]) + 0.002


def ridge_term(p, row):
    return -math.log(ridge(row, p[0], p[1], p[2]))


def normalised_costs():
    """With the ridge's integral from gl.integrate, and from its formula."""
    box, count = [(-7, 7)] * 2, 20_000
    cost = gl.objective(ridge_term, gl.sample(ridge, box, count, args=(3.0, 3.0, 2.0), seed=1))
    first = gl.integrate(ridge, box, args=START, samples=400_000, seed=0)
    return (
        lambda p: cost(p) + count * math.log(gl.integrate(ridge, box, args=p, reuse=first).value),
        lambda p: cost(p) + count * math.log(math.tau / math.sqrt(p[0] * p[1] - p[2] ** 2) + 0.392),
    )


def test_a_normalised_likelihood_is_smooth(xp):
    cost, steps = normalised_costs()[0], np.linspace(-0.03, 0.03, 30)
    values = [cost([3 + step, 3.0, 2.0]) for step in steps]
    assert abs(np.polynomial.Polynomial.fit(steps, values, 6)(steps) - values).max() < 1e-6


def test_migrad_fits_a_normalised_likelihood_as_it_does_the_exact_one(xp):
    iminuit, fits = pytest.importorskip("iminuit"), []
    for cost in normalised_costs():
        fits.append(minuit := iminuit.Minuit(cost, START))
        minuit.errordef, minuit.limits = 0.5, LIMITS
        assert minuit.migrad().hesse().minos("x2").valid
        assert minuit.accurate and minuit.merrors["x2"].is_valid
    ours, exact = fits
    assert (abs(np.subtract(ours.values, exact.values)) < 0.1 * np.array(exact.errors)).all()
    np.testing.assert_allclose(ours.errors, exact.errors, rtol=0.01)
    assert ours.merrors["x2"].upper == pytest.approx(exact.merrors["x2"].upper, rel=0.02)


def weighted_events(kind, random):
    t = random.exponential(1, 2000)
    if kind == "efficiency":
        chance = 0.1 + 0.9 * np.exp(-t)
        return t[kept := random.random(2000) < chance], 1 / chance[kept]
    return t, np.full(2000, 4.0) if kind == "equal" else random.exponential(1, 2000)


def solved(t, w):
    """The minimum of `weighted`, and its error from the Hessian."""
    return (tau := w @ t / w.sum()), tau / math.sqrt(w.sum())


@pytest.mark.parametrize(
    ("kind", "documented"),
    [
        ("equal", (0.49, 0.98, 0.98)),
        ("random", (0.71, 1.01, 1.0)),
        ("efficiency", (0.42, 0.67, 1.03)),
    ],
)
def test_what_weights_do_to_the_errors(kind, documented):
    """The table in docs/callbacks.md: each error over the scatter of the fitted values."""
    random, rows = np.random.default_rng(0), []
    for _ in range(1000):
        t, w = weighted_events(kind, random)
        tau, error = solved(t, w)
        slopes = w * (1 / tau - t / tau**2)
        sandwich = error**2 * math.sqrt(slopes @ slopes)
        rows.append((tau, error, solved(t, w * w.sum() / (w @ w))[1], sandwich))
    fit = gl.minimize(weighted, [1], columns=(t, w))
    assert (*fit.x, *fit.errors) == pytest.approx((tau, error), rel=1e-3)
    taus, *errors = np.array(rows).T
    assert taus.mean() == pytest.approx(1, abs=0.01)
    assert np.sqrt(np.square(errors).mean(axis=1)) / taus.std() == pytest.approx(
        documented, abs=0.05
    )
    resampled = [solved(t, w * random.poisson(1, len(t)))[0] for _ in range(500)]
    assert np.std(resampled) == pytest.approx(sandwich, rel=0.1)


MASKED = np.ma.masked_greater([1.0, 2.0], 1)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: gl.objective(decay), "given 1 argument"),
        (lambda: gl.objective(math.sin, X), "Expected a Python function"),
        (lambda: gl.objective(decay, X, (X, X)), "not both"),
        (lambda: gl.objective(decay, []), "one row or more"),
        (lambda: gl.objective(decay, MASKED), "`data` has masked"),
        (lambda: gl.objective(weighted, columns=(X, X[1:])), "of one length"),
        (lambda: gl.objective(weighted, columns=(X,))([1]), "index 1 is out of bounds"),
        (lambda: gl.objective(ridge_term, [[0, 1]])([1, 2]), "index 2 is out of bounds"),
        (lambda: gl.objective(decay, X)([]), r"`p` has shape \(0,\)"),
        (lambda: gl.objective(decay, X)([[1], [2]]), r"`p` has shape \(2, 1\)"),
        (lambda: gl.objective(decay, X)([1] * 65), "1 to 64"),
        (lambda: gl.objective(decay, X)([1j]), "`p` must hold real numbers"),
        (lambda: gl.objective(decay, X)({"tau": 1}), "`p` must hold real numbers"),
        (lambda: gl.objective(decay, X)(MASKED), "`p` has masked"),
    ],
)
def test_bad_input(job, words):
    with pytest.raises(gl.Error, match=words):
        job()


def test_the_kernel_of_a_cost_links():
    row = np.dtype("f8"), (2,)
    image = on_cuda.image_around(objectives.guarded(weighted), "fitting.cu", "sm_90", 1, row)
    assert b".text.sum_at" in image.cubin


@pytest.mark.gpu
def test_a_kept_cost_follows_the_rule_for_streams_and_contexts():
    library, x = CuPy(), gl.xp.zeros(len(X))
    gl.objective(decay, x)([3])  # a compile would outlast the delay
    with library.side_stream():
        fill_late(library, x, X)
        cost = gl.objective(decay, x)
    del x
    assert cost([3]) == pytest.approx(total(3))
    with library.side_stream():
        library.delay()
        assert cost([4]) == pytest.approx(total(4))
    with another_context():
        assert cost([5]) == pytest.approx(total(5))

    def refused():
        with pytest.raises(gl.LaunchError, match="capture"):
            cost([3])
        library.delay(0)

    library.capture(refused)[1]()
