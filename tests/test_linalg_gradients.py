"""`gl.grad` through each of linalg's tile functions, against central differences of NumPy's."""

import functools

import numpy as np
import pytest
from support import define, wide

import gpulab as gl
from gpulab import linalg


def factor(a):
    return np.linalg.cholesky(np.tril(a) + np.tril(a, -1).mT)


def solved(l, b):
    return np.linalg.solve(l @ l.mT, b)


# Each on tiles and in NumPy. Only one triangle is read, so the other's gradient is zero.
FUNCTIONS = {
    "cholesky": ("tile_cholesky(t, n=n)", lambda a, b: factor(a)),
    "cholesky_solve": ("tile_cholesky_solve(t, y, n=n)", lambda a, b: solved(np.tril(a), b)),
    "lower": ("tile_solve_triangular(t, y, n=n)", lambda a, b: np.linalg.solve(np.tril(a), b)),
    "upper": (
        "tile_solve_triangular(t, y, lower=False, n=n)",
        lambda a, b: np.linalg.solve(np.triu(a), b),
    ),
    "both": (
        "tile_cholesky_solve(tile_cholesky(t, n=n), y, n=n)",
        lambda a, b: solved(factor(a), b),
    ),
}


@functools.cache
def kernel_of(expression, side, size):
    """A block takes two matrices. Its loads leave the padding undefined."""
    source = f"""
        @gl.kernel
        def kernel(a, b, out):
            index, n = (ct.bid(0), 0, 0), {side}
            t, y = ct.load(a, index, (2, {size}, {size})), ct.load(b, index, (2, {size}, 4))
            ct.store(out, index, {expression})
    """
    return define(source, **{name: getattr(linalg, name) for name in linalg.__all__})["kernel"]


def central_differences(loss, x, step=1e-6):
    """`loss` gives a number for each matrix of the batch, so they all move at once."""
    gradient = np.empty_like(x)
    for index in np.ndindex(x.shape[1:]):
        move = np.zeros(x.shape[1:])
        move[index] = step
        gradient[:, *index] = (loss(x + move) - loss(x - move)) / (2 * step)
    return gradient


def problem(name, side, n, size, dtype):
    """The backward, its seeds, and the gradients to expect, for three matrices."""
    expression, reference = FUNCTIONS[name]
    rng = np.random.default_rng(n)
    a, b = rng.normal(size=(3, n, n)) / n + 2 * np.eye(n), rng.normal(size=(3, n, 3))
    seed = rng.normal(size=reference(a, b).shape)
    loss = lambda a, b: (reference(a, b) * seed).sum((1, 2))
    expected = {"a": central_differences(lambda a: loss(a, b), a)}
    if name != "cholesky":
        expected["b"] = central_differences(lambda b: loss(a, b), b)
    arrays = (gl.asarray(x, dtype) for x in (a, b, np.zeros_like(seed)))
    call = kernel_of(expression, side, size)[2].bind(*arrays)
    return gl.grad(call, wrt=list(expected)), {"out": gl.asarray(seed, dtype)}, expected


def test_each_tile_function_is_covered():
    used = {expression.partition("(")[0] for expression, _ in FUNCTIONS.values()}
    assert used == {name for name in linalg.__all__ if name.startswith("tile_")}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("side", "n", "size", "dtype"),
    [
        ("None", 4, 4, "float64"),
        ("7", 7, 8, "float32"),
        ("a.shape[1]", 5, 8, "float64"),
        ("33", 33, 64, "float64"),  # past 32, a row is found by a mask and a sum
    ],
)
def test_it_matches_central_differences(xp, name, side, n, size, dtype):
    back, seeds, expected = problem(name, side, n, size, dtype)
    found, tolerance = back(seeds), 1e-7 if dtype == "float64" else 1e-5
    for each, gradient in expected.items():
        np.testing.assert_allclose(wide(found[each]), gradient, atol=tolerance, rtol=tolerance)


def test_the_backward_of_a_padded_solve_passes_the_checker_and_compiles_for_a_gpu():
    back, seeds, _ = problem("both", "a.shape[1]", 3, 4, "float32")
    calls = back.calls(seeds)
    assert calls
    for call in calls:
        assert gl.check(call).findings == ()
        assert gl.inspect(call, arch="sm_90").registers > 0
