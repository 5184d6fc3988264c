import itertools

import cuda.tile as ct
import numpy as np
import pytest
from support import assert_equal, define, marked_lines, wide

import gpulab as gl
from gpulab import linalg

scipy = pytest.importorskip("scipy")
DTYPES = ["float32", "float64"]


def matrices(shape, n, dtype, ill=False):
    """Random, or with a condition number that leaves about two digits."""
    random = np.random.default_rng(n)
    x = random.standard_normal((*shape, n, n))
    if not ill:
        return (x @ x.swapaxes(-1, -2) / n + np.eye(n) / 4).astype(dtype)
    q = np.linalg.qr(x)[0]
    a = q * np.geomspace(1, 100 * np.finfo(dtype).eps, n) @ q.swapaxes(-1, -2)
    return ((a + a.swapaxes(-1, -2)) / 2).astype(dtype)


def sides(*shape, dtype):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def with_nan_above(a):
    return np.where(np.tri(a.shape[-1], dtype=bool), a, np.nan).astype(a.dtype)


def within_ten_times(ours, lapacks, dtype):
    """LAPACK may be exact by luck on a tiny matrix, so it counts as a quarter of an ulp at least."""
    assert max(ours) <= 10 * max(*lapacks, np.finfo(dtype).eps / 4)


def assert_factors(a, l):
    l, n = gl.to_numpy(l), a.shape[-1]
    assert (l.shape, l.dtype) == (a.shape, a.dtype)
    assert not np.triu(l, 1).any()
    a, l = a.reshape(-1, n, n), l.reshape(-1, n, n)
    residual = lambda a, l: np.linalg.norm(wide(l) @ wide(l).T - a) / np.linalg.norm(a)
    lapacks = [residual(each, scipy.linalg.cholesky(each, lower=True)) for each in a]
    assert np.isfinite(l).all()
    within_ten_times(list(map(residual, a, l)), lapacks, a.dtype)


def assert_solves(a, b, x):
    x, n = gl.to_numpy(x), a.shape[-1]
    assert (x.shape, x.dtype) == (b.shape, b.dtype)
    a = a.reshape(-1, n, n)
    b, x = b.reshape(len(a), n, -1), x.reshape(len(a), n, -1)
    norm = np.linalg.norm
    residual = lambda a, b, x: norm(wide(a) @ wide(x) - b) / (norm(a) * norm(wide(x)))
    solved = lambda a, b: scipy.linalg.cho_solve(scipy.linalg.cho_factor(a, lower=True), b)
    lapacks = list(map(residual, a, b, map(solved, a, b)))
    assert np.isfinite(x).all()
    within_ten_times(list(map(residual, a, b, x)), lapacks, a.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 2, 3, 8, 13, 16, 31, 32, 33, 64, 65, 128, 200, 1000])
def test_the_residual_is_near_lapacks(xp, n, dtype):
    shape = (3, 7) if n < 100 else (2,) if n < 1000 else ()
    for ill in (False, True):
        a = matrices(shape, n, dtype, ill)
        l = linalg.cholesky(xp.asarray(with_nan_above(a)))
        assert isinstance(l, xp.ndarray)
        assert_factors(a, l)
        l = xp.asarray(with_nan_above(gl.to_numpy(l)))
        for b in (sides(*shape, n, dtype=dtype), sides(*shape, n, 5, dtype=dtype)):
            assert_solves(a, b, linalg.cholesky_solve(l, xp.asarray(b)))


@pytest.mark.parametrize("n", [5, 40, 70])
def test_strided_input_is_read_and_left_alone(xp, n):
    a = matrices((4, 6), n, "float64")
    spread = xp.zeros((4, 6, 2 * n, n + 3))
    spread[:, :, ::-2, 1:-2] = xp.asarray(a)
    before = spread.copy()
    for pick in (np.s_[:], np.s_[1], np.s_[::-1, 1::2], np.s_[:, 2]):
        view, b = spread[:, :, ::-2, 1:-2][pick], sides(4, 6, n, 4, dtype="float64")
        assert_factors(a[pick], l := linalg.cholesky(view))
        assert_factors(a[pick], linalg.cholesky(view.swapaxes(-1, -2)))
        x = linalg.cholesky_solve(xp.asfortranarray(l), xp.asarray(b)[pick][..., ::-2])
        assert_solves(a[pick], b[pick][..., ::-2], x)
    assert_equal(spread, before)


def test_batch_axes_broadcast_and_types_promote(xp):
    a, b = matrices((1,), 6, "float32"), sides(5, 6, dtype="float64")
    x = linalg.cholesky_solve(linalg.cholesky(xp.asarray(a)), xp.asarray(b))
    assert x.dtype == np.float64
    np.testing.assert_allclose(gl.to_numpy(x), np.linalg.solve(a[0], b.T).T, atol=1e-4)
    x = linalg.cholesky_solve(linalg.cholesky([[4, 2], [2, 5]]), [8, 12])
    np.testing.assert_allclose(gl.to_numpy(x), [1, 2])


@pytest.mark.parametrize("shape", [(0, 4, 4), (3, 0, 100, 100), (2, 0, 0)])
def test_empty_batches(xp, shape):
    l = linalg.cholesky(xp.zeros(shape))
    assert l.shape == shape
    for b in (shape[:-1], (*shape[:-1], 0)):
        assert linalg.cholesky_solve(l, xp.zeros(b)).shape == b


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [3, 32, 50, 150])
def test_a_bad_matrix_is_named_and_harms_no_other(xp, n, dtype):
    good, p = matrices((2, 5), n, dtype), n - 2
    for place, value, words in (
        ((p, p), -1, f"isn't positive definite: pivot {p} is -"),
        ((0, 0), 0, "isn't positive definite: pivot 0 is 0"),
        ((p, 0), np.nan, f"holds NaN or infinity, which reaches pivot {p}"),
        ((n - 1, n - 1), np.inf, f"holds NaN or infinity, which reaches pivot {n - 1}"),
    ):
        a = good.copy()
        a[(1, 3, *place)] = value
        with pytest.raises(np.linalg.LinAlgError, match=rf"^Matrix \(1, 3\) {words}"):
            linalg.cholesky(xp.asarray(a))
        l = gl.to_numpy(linalg.cholesky(xp.asarray(a), check=False))
        broken = np.isnan(l).any(axis=(2, 3))
        assert np.argwhere(broken).tolist() == [[1, 3]]
        assert not np.triu(l, 1).any()
        assert_factors(good[~broken], l[~broken])
    linalg.cholesky(xp.asarray(good))  # the failure isn't remembered


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "n"), [(100_003, 7), (3000, 100), (1, 3001)])
def test_more_blocks_than_the_gpu_holds(count, n):
    xp = gl.xp
    x = xp.random.default_rng(0).standard_normal((count, n, n), "f4")
    a = x @ x.swapaxes(1, 2) / n + xp.eye(n, dtype="f4")
    l = linalg.cholesky(a)
    assert float(abs(l @ l.swapaxes(1, 2) - a).max()) < 3e-5
    assert all(bool((linalg.cholesky(a) == l).all()) for _ in range(5))
    assert float(abs(a @ linalg.cholesky_solve(l, x[..., :2]) - x[..., :2]).max()) < 1e-4


@pytest.mark.gpu
def test_tensors_stay_tensors():
    torch, a = pytest.importorskip("torch"), matrices((9,), 20, "float32")
    with torch.cuda.stream(torch.cuda.Stream()):
        l = linalg.cholesky(torch.tensor(a).cuda())
        x = linalg.cholesky_solve(l, torch.ones(9, 20, device="cuda"))
        assert isinstance(x, torch.Tensor)
        assert_solves(a, np.ones((9, 20), "f4"), x)
    with pytest.raises(gl.LaunchError, match="`b` is on the host"):
        linalg.cholesky_solve(l, np.ones((9, 20), "f4"))


@pytest.mark.smoke
def test_the_gpus_kernels_compile_without_one():
    from gpulab.linalg import on_cuda

    for file, dtype, arch in (("small.cu", "f4", "sm_80"), ("large.cu", "f8", "sm_120")):
        assert on_cuda.image(file, np.dtype(dtype), 8, arch).cubin.startswith(b"\x7fELF")


@gl.kernel
def fused(a, b, l, x, N: ct.Constant[int], K: ct.Constant[int]):
    i = ct.bid(0)
    factor = linalg.tile_cholesky(ct.load(a, (i, 0, 0), (1, N, N)).reshape((N, N)))
    ct.store(l, (i, 0, 0), factor.reshape((1, N, N)))
    if K:
        solved = linalg.tile_cholesky_solve(
            factor, ct.load(b, (i, 0, 0), (1, N, K)).reshape((N, K))
        )
        ct.store(x, (i, 0, 0), solved.reshape((1, N, K)))
    else:
        solved = linalg.tile_cholesky_solve(factor, ct.load(b, (i, 0), (1, N)).reshape((N,)))
        ct.store(x, (i, 0), solved.reshape((1, N)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(8, 0), (16, 4), (32, 1), (64, 0), (64, 8)])
def test_a_users_kernel_fuses_the_tile_functions(xp, n, k, dtype):
    for ill in (False, True):
        a, b = matrices((6,), n, dtype, ill), sides(6, n, *[k] * (k > 0), dtype=dtype)
        l, x = xp.empty(a.shape, dtype), xp.empty(b.shape, dtype)
        fused[6](xp.asarray(with_nan_above(a)), xp.asarray(b), l, x, n, k)
        assert_factors(a, l)
        assert_solves(a, b, x)


@gl.kernel
def several(a, b, x, M: ct.Constant[int], N: ct.Constant[int]):
    l = linalg.tile_cholesky(ct.load(a, (ct.bid(0), 0, 0), (4, 8, M)))
    ct.store(x, (ct.bid(0), 0), linalg.tile_cholesky_solve(l, ct.load(b, (ct.bid(0), 0), (4, N))))


def test_a_tile_may_hold_a_batch(xp):
    a, b = matrices((8,), 8, "float32"), sides(8, 8, dtype="float32")
    a[5, 2, 2] = 0
    call = several[2].bind(xp.asarray(a), xp.asarray(b), x := xp.zeros_like(xp.asarray(b)), 8, 8)
    call()
    good = np.arange(8) != 5
    assert np.isnan(gl.to_numpy(x)[5]).all()
    assert_solves(a[good], b[good], gl.to_numpy(x)[good])
    for change, words in (
        ({"M": 4}, r"\(..., n, n\), not \(4, 8, 4\)"),
        ({"N": 4}, r"takes b of shape \(4, 8\)"),
        ({"a": xp.asarray(a, "f2")}, "float32 or float64"),
    ):
        with pytest.raises(gl.CompileError, match=words):
            call.replace(**change)()


def padded_solve(a, b, l, x, n, N: ct.Constant[int]):
    i = ct.bid(0)
    factor = linalg.tile_cholesky(ct.load(a, (i, 0, 0), (2, N, N)), n=n)  # <-
    ct.store(l, (i, 0, 0), factor)
    ct.store(x, (i, 0), linalg.tile_cholesky_solve(factor, ct.load(b, (i, 0), (2, N)), n=n))


@gl.kernel
def with_constant_n(a, b, l, x, n: ct.Constant, N: ct.Constant[int]):
    padded_solve(a, b, l, x, n, N)


with_run_time_n = gl.kernel(padded_solve)


def padded_call(kernel, a, n, size):
    a, b = gl.asarray(a), gl.asarray(sides(*a.shape[:-1], dtype=a.dtype))
    l, x = gl.xp.zeros((2, size, size), a.dtype), gl.xp.ones((2, size), a.dtype)
    return kernel[1].bind(a, b, l, x, n, size)


@pytest.mark.parametrize("kernel", [with_constant_n, with_run_time_n])
@pytest.mark.parametrize(("n", "size", "dtype"), [(7, 8, "f4"), (1, 4, "f8"), (37, 64, "f8")])
def test_only_the_leading_part_of_a_tile_is_read(xp, kernel, n, size, dtype):
    a = matrices((2,), n, dtype)
    call = padded_call(kernel, with_nan_above(a), n, size)
    b = gl.to_numpy(call.args["b"])
    l, x = np.tile(np.eye(size), (2, 1, 1)), np.zeros((2, size))
    l[:, :n, :n], x[:, :n] = np.linalg.cholesky(a), np.linalg.solve(a, b[..., None])[..., 0]
    assert gl.check(call, expect={"l": l, "x": x})  # this padding is undefined
    with_nan = lambda v: np.pad(
        v, [(0, 0)] + [(0, size - n)] * (v.ndim - 1), constant_values=np.nan
    )
    call.replace(a=xp.asarray(with_nan(a)), b=xp.asarray(with_nan(b)))()
    np.testing.assert_allclose(wide(call.args["l"]), l, atol=1e-5)
    np.testing.assert_allclose(wide(call.args["x"]), x, atol=1e-4)


def test_a_failure_leaves_the_padding_and_the_other_matrix_alone(xp):
    a = matrices((2,), 7, "f4")
    a[1, 3, 3] = -1
    (call := padded_call(with_run_time_n, a, 7, 8))()
    l, x = wide(call.args["l"]), wide(call.args["x"])
    assert np.isnan(l[1, 3:7, 3]).all() and np.isnan(x[1, :7]).all() and np.isfinite(x[0]).all()
    assert_equal(l[:, 7], [np.eye(8)[7]] * 2)
    assert_equal(x[:, 7], [0, 0])
    call.replace(n=0)()
    assert_equal(call.args["l"], [np.eye(8)] * 2)


@pytest.mark.parametrize(
    ("kernel", "n", "size", "words"),
    [
        (with_constant_n, 9, 8, "`n` is 9. Give a whole number from 0 to 8"),
        (with_constant_n, -1, 8, "`n` is -1"),
        (with_constant_n, 7.0, 8, "`n` is 7.0"),
        (with_run_time_n, 7.0, 8, "`n` must be one integer, not a tile of float32"),
        (with_constant_n, 7, 7, "Use 8; .* pass n=7 to each of linalg's tile functions"),
    ],
)
def test_a_bad_side_is_refused_at_the_users_line(kernel, n, size, words):
    with pytest.raises(gl.CompileError, match=words) as caught:
        padded_call(kernel, matrices((2,), 7, "f4"), n, size)()
    assert {caught.value.line} == marked_lines(with_run_time_n)


@pytest.mark.parametrize("n", [-1, 9])
def test_a_bad_side_at_run_time_fails_an_assertion(n):
    with pytest.raises(gl.LaunchError, match="`n` must be from 0 to the side of the tile"):
        padded_call(with_run_time_n, matrices((2,), 7, "f4"), n, 8)()


@gl.kernel
def triangular(t, b, x, lower: ct.Constant, n: ct.Constant, N: ct.Constant[int]):
    l, sides = ct.load(t, (0, 0), (N, N)), ct.load(b, (0, 0), (N, 4))
    ct.store(x, (0, 0), linalg.tile_solve_triangular(l, sides, lower=lower, n=n))


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(("n", "size"), [(8, 8), (5, 8), (40, 64)])
def test_a_triangular_solve_reads_one_triangle(xp, lower, n, size):
    l, b = np.linalg.cholesky(matrices((), n, "f8")), sides(n, 3, dtype="f8")
    t = with_nan_above(l) if lower else with_nan_above(l).T
    arrays = xp.asarray(t), xp.asarray(b), xp.zeros((n, 3))
    call = triangular[1].bind(*arrays, lower, n if n < size else None, size)
    assert gl.check(call, expect={"x": np.linalg.solve(l if lower else l.T, b)})
    with pytest.raises(gl.CompileError, match="`lower` must be a constant True or False"):
        call.replace(lower="U")()


def test_the_padded_tile_functions_compile_for_a_gpu():
    for kernel in (with_constant_n, with_run_time_n):
        call = padded_call(kernel, matrices((2,), 3, "f4"), 3, 4)
        assert gl.inspect(call, arch="sm_90").spill_bytes == 0


@pytest.mark.parametrize(
    ("n", "block", "dtype"), [(300, 128, "float32"), (150, 64, "float64"), (50, 24, "float32")]
)
def test_the_blocked_graph_factors_a_ragged_matrix_in_place(xp, n, block, dtype):
    plan = linalg.cholesky_graph(target := xp.zeros((n, n), dtype), block=block).compile()
    for ill in (False, True):
        target[:] = xp.asarray(with_nan_above(a := matrices((), n, dtype, ill)))
        plan.run(trace=ill)
        assert_factors(a, target)
    assert len(plan.trace.keys) == 10


def test_the_updates_of_one_step_are_independent():
    graph = linalg.cholesky_graph(a := np.ones((70, 70)), block=16)
    assert (a == 1).all()  # nothing has run
    steps = itertools.groupby(range(len(graph.calls)), lambda key: graph.calls[key].kernel.__name__)
    updates = [set(keys) for name, keys in steps if name == "update"]
    assert list(map(len, updates)) == [10, 6, 3, 1]
    for keys in updates:
        assert all(
            graph.dependencies[key] and graph.dependencies[key].isdisjoint(keys) for key in keys
        )


@pytest.mark.parametrize("n", [3, 32, 40, 150])
@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e-40), ("f4", 1e38), ("f8", 1e-310), ("f8", 1e307)]
)
def test_matrices_at_the_ends_of_the_range(xp, n, dtype, scale):
    unscaled = np.eye(n) * 1.5 + 0.5
    l = gl.to_numpy(linalg.cholesky(xp.asarray((unscaled * scale).astype(dtype))))
    np.testing.assert_allclose(wide(l) / scale**0.5, np.linalg.cholesky(unscaled), atol=2e-3)


@pytest.mark.parametrize("name", ["cholesky", "cholesky_solve", "cholesky_graph"])
def test_a_function_for_arrays_is_named_inside_a_kernel(name):
    kernel = define(f"@gl.kernel\ndef k(x):\n    linalg.{name}(x)", linalg=linalg)["k"]
    with pytest.raises(
        gl.CompileError, match=rf"linalg.{name} works on .* linalg.tile_ch"
    ) as caught:
        kernel[1](EYE.copy())
    assert caught.value.line == 3


EYE = np.eye(4)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: linalg.cholesky(np.ones(3)), r"must be \(..., n, n\)"),
        (lambda: linalg.cholesky(np.ones((3, 4))), r"shape \(3, 4\)"),
        (lambda: linalg.cholesky(EYE.astype(int)), "float32 or float64"),
        (lambda: linalg.cholesky("a"), "float32 or float64"),
        (lambda: linalg.cholesky([[1], [1, 2]]), "array of numbers"),
        (lambda: linalg.cholesky_solve(EYE, np.ones(3)), r"must be \(4\) or \(4, k\), not \(3,\)"),
        (lambda: linalg.cholesky_solve(EYE, np.ones((4, 4, 4))), "must be"),
        (lambda: linalg.cholesky_solve(np.ones((2, 4, 4)), np.ones((3, 4))), "must be"),
        (lambda: linalg.cholesky_solve(np.ones((2, 4, 4)), np.ones(4)), "must be"),
        (lambda: linalg.cholesky_graph(EYE[None]), "For a batch"),
        (lambda: linalg.cholesky_graph([[1.0]]), "in place"),
        (lambda: linalg.cholesky_graph(np.broadcast_to(1.0, (4, 4))), "read-only"),
        (lambda: linalg.cholesky_graph(EYE, block=0), "from 1 to"),
        (lambda: linalg.cholesky_graph(EYE, block=np.array([2, 4])), "`block` is array"),
        (lambda: linalg.cholesky_graph(np.eye(100), block=1), "171,700 launches"),
    ],
)
def test_bad_input(job, words):
    with pytest.raises(gl.LaunchError, match=words):
        job()


@pytest.mark.parametrize("n", [5, 40, 150])
def test_a_graph_records_a_factorisation_and_a_solve(xp, n):
    a, b = xp.zeros((3, n, n)), xp.ones((3, n))
    with gl.Graph.record() as graph:
        x = linalg.cholesky_solve(linalg.cholesky(a, check=False), b)
    assert graph.dependencies == {0: set(), 1: {0}}
    plan = graph.compile()
    for scale, trace in (2, False), (4, False), (8, True):
        a[...] = scale * (xp.eye(n) + 1)
        plan.run(trace=trace)
        np.testing.assert_allclose(gl.to_numpy(x), 1 / (scale * (n + 1)))


def test_a_graph_refuses_what_it_could_not_replay(xp):
    eye = xp.eye(4)
    with gl.Graph.record() as graph:
        with pytest.raises(gl.GraphError, match="check=False"):
            linalg.cholesky(eye)
        with pytest.raises(gl.GraphError, match="`b` would be copied"):
            linalg.cholesky_solve(eye, xp.ones(4, "f4"))
    assert not graph.calls


def test_a_recorded_call_can_be_timed_inspected_and_given_other_arrays(xp):
    with gl.Graph.record() as graph:
        l = linalg.cholesky(4 * xp.eye(8)[None].repeat(100, 0), check=False)
    [call] = graph.calls
    assert gl.bench(call).median_us > 0 and gl.inspect(call).threads == 128
    call.replace(a=9 * xp.eye(8)[None].repeat(100, 0))()
    assert (l == 3 * xp.eye(8)).all()
    with pytest.raises(gl.LaunchError, match="can't replace"):
        call.replace(a=xp.eye(8))


@pytest.mark.parametrize("flag", ["", "--safe"])
def test_a_cell_gets_a_panel_for_it_and_still_hears_of_a_failure(xp, shell, flag):
    shell.ok("import gpulab as gl\nfrom gpulab import linalg")
    shown = shell.ok(f"%%tile {flag}\nl = linalg.cholesky(4 * gl.xp.eye(8))\nassert l[7, 7] == 2")
    assert "cholesky[1] on the" in shown.text and "registers" in shown.text
    failed = shell.run(f"%%tile {flag}\nlinalg.cholesky(-gl.xp.eye(8))")
    assert isinstance(failed.error, np.linalg.LinAlgError)


def test_tuning_a_cell_passes_over_it(xp, shell):
    cell = """%%tile --tune space
@ct.kernel
def double(x, T: ct.Constant[int]):
    ct.store(x, (0,), 2 * ct.load(x, (0,), (T,)))
from gpulab import linalg
space = {"T": [8]}
linalg.cholesky(gl.xp.eye(8))
double[1](gl.xp.ones(8, "f4"), 8)"""
    assert "T=8" in shell.ok(cell).text
