"""Seeded random shapes and values, against NumPy, on each backend."""

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import FLOATS, INTEGERS
from support import ZERO, assert_equal, elementwise, matmul_call, normal, run, wide

import gpulab as gl
from gpulab.examples import gemm
from gpulab.runtime.arrays import named_dtype

seeds = st.integers(0, 2**16)
sizes = st.integers(1, 70)
tiles = st.sampled_from([1, 4, 16])
few = settings(max_examples=12)

INTEGER_OPS = {
    "x + y": np.add, "x - y": np.subtract, "x * y": np.multiply, "x ^ y": np.bitwise_xor,
    "x // y": np.floor_divide, "x % y": np.mod, "ct.maximum(x, y)": np.maximum,
    "x >> (y & 7)": lambda x, y: x >> (y & 7), "ct.where(x < y, x, y)": np.minimum,
}  # fmt: skip
FLOAT_OPS = {
    "x + y": np.add, "x * y": np.multiply, "x / y": np.divide, "ct.minimum(x, y)": np.fmin,
    "ct.sqrt(abs(x))": lambda x, y: np.sqrt(abs(x)), "ct.floor(x)": lambda x, y: np.floor(x),
}  # fmt: skip


def apply(expression, x, y, dtype):
    return run(elementwise(expression), ct.cdiv(len(x), 16), x, y, y, np.zeros(len(x), dtype), 16)[
        -1
    ]


@given(st.sampled_from(list(INTEGER_OPS)), st.sampled_from(INTEGERS), sizes, seeds)
def test_integer_ops(xp, expression, dtype, n, seed):
    x, y = np.random.default_rng(seed).integers(-(2**63), 2**63, (2, n)).astype(dtype)
    y[y == 0] = 1
    assert_equal(apply(expression, x, y, dtype), INTEGER_OPS[expression](x, y))


@given(st.sampled_from(list(FLOAT_OPS)), st.sampled_from(FLOATS), sizes, seeds)
def test_float_ops(xp, expression, name, n, seed):
    dtype = named_dtype(name)
    x, y = (normal(2, n, seed=seed) * 9).astype(dtype)
    with np.errstate(all="ignore"):
        expected = wide(FLOAT_OPS[expression](x, y))
    np.testing.assert_allclose(
        wide(apply(expression, x, y, dtype)), expected, float(ml_dtypes.finfo(dtype).eps)
    )


@given(st.sampled_from(INTEGERS + FLOATS), st.sampled_from(INTEGERS + FLOATS), sizes, seeds)
def test_casts(xp, source, target, n, seed):
    x = np.random.default_rng(seed).uniform(0, 127, n).astype("f4").astype(named_dtype(source))
    assert_equal(
        wide(apply(f"x.astype(ct.{target})", x, x, named_dtype(target))),
        wide(x.astype(named_dtype(target))),
    )


def test_bfloat16_is_multiplied_as_numbers_and_rounds_after_each_op(xp):
    x, y = np.array([[1.5, 256, -3], [2.0, 1, 0.25]], ml_dtypes.bfloat16)
    assert wide(apply("x * y", x, y, x.dtype)).tolist() == [3, 256, -0.75]
    assert wide(apply("(x + y) + y", x, y, x.dtype))[1] == 256
    call = matmul_call(16, 16, 16, (16, 16, 16))
    call()
    np.testing.assert_allclose(
        wide(call.args["out"]), wide(call.args["a"]) @ wide(call.args["b"]), atol=1e-5
    )


@gl.kernel
def folds(x, total, peak, place, running, T: ct.Constant[int]):
    i = ct.bid(0)
    t = ct.load(x, (i, 0), (T, 128), padding_mode=ZERO)
    ct.store(total, (i,), ct.sum(t, 1))
    ct.store(peak, (i,), ct.max(t, 1))
    ct.store(place, (i,), ct.argmax(t, 1))
    ct.store(running, (i, 0), ct.cumsum(t, 1, reverse=True))


@few
@given(sizes, sizes, tiles, st.sampled_from(["i4", "u4", "f4", "f2"]), seeds)
def test_reductions_and_scans(xp, m, n, tile, dtype, seed):
    x = np.random.default_rng(seed).integers(1, 9, (m, n)).astype(dtype)
    column = np.zeros(m, dtype)
    _, *got = run(folds, ct.cdiv(m, tile), x, column, column, column.astype("i4"), 0 * x, tile)
    for each, expected in zip(
        got, [x.sum(1), x.max(1), x.argmax(1), x[:, ::-1].cumsum(1)[:, ::-1]], strict=True
    ):
        assert_equal(each, expected)


@gl.kernel
def transposes(x, out, TM: ct.Constant[int], TN: ct.Constant[int]):
    b, i, j = ct.bid(2), ct.bid(1), ct.bid(0)
    ct.store(out, (b, j, i), ct.load(x, (b, j, i), (1, TN, TM), order=(0, 2, 1)))


@few
@given(st.integers(1, 3), sizes, sizes, tiles, tiles)
def test_loads_in_another_order(xp, batch, m, n, tm, tn):
    x, grid = normal(batch, m, n), (ct.cdiv(n, tn), ct.cdiv(m, tm), batch)
    assert_equal(
        run(transposes, grid, x, np.zeros((batch, n, m), "f4"), tm, tn)[1], x.transpose(0, 2, 1)
    )


@gl.kernel
def window_sums(x, out, count, STEP: ct.Constant[int]):
    view = x.tiled_view((4,), padding_mode=ZERO, traversal_steps=(STEP,))
    ct.store(out, (ct.bid(0),), ct.sum(view.load((ct.bid(0),))))
    if ct.bid(0) == 0:
        ct.store(count, (0,), view.num_tiles(0))


@few
@given(sizes, st.sampled_from([1, 3, 6]))
def test_windows_that_overlap_or_leave_gaps(xp, n, step):
    x = np.arange(n, dtype="i4")
    expected = [x[start : start + 4].sum() for start in range(0, n, step)]
    _, got, count = run(
        window_sums, len(expected), x, np.zeros(len(expected), "i4"), np.zeros(1, "i4"), step
    )
    assert (got.tolist(), count[0]) == (expected, len(expected))


@gl.kernel
def segment_sums(x, starts, out):
    i = ct.bid(0)
    part = x.slice(0, ct.load(starts, (i,), ()), ct.load(starts, (i + 1,), ()))
    total = 0
    for k in range(ct.cdiv(part.shape[0], 4)):
        total += ct.sum(ct.load(part, (k,), (4,), padding_mode=ZERO))
    ct.store(out, (i,), total)


@few
@given(st.lists(st.integers(1, 20), min_size=1, max_size=30))
def test_slices_and_loops_that_differ_between_blocks(xp, lengths):
    starts = np.cumsum([0, *lengths]).astype("i4")
    x = np.arange(starts[-1], dtype="i4")
    got = run(segment_sums, len(lengths), x, starts, np.zeros(len(lengths), "i4"))[-1]
    assert_equal(got, np.add.reduceat(x, starts[:-1]))


@gl.kernel
def moves_rows(x, source, target, gathered, scattered):
    i, columns = ct.bid(0), ct.arange(8, dtype=ct.int32)
    rows = ct.load(source, (i,), (4,))
    ct.store(gathered, (i, 0), ct.gather(x, (rows[:, None], columns[None, :]), padding_value=-1))
    t = ct.load_advanced_indexing(
        x, (ct.maximum(rows, 0) % x.shape[0], ct.Slice(0, 8)), padding_mode=ZERO
    )
    ct.store_advanced_indexing(scattered, (ct.load(target, (i,), (4,)), ct.Slice(0, 8)), t)


@few
@given(st.integers(1, 9), st.integers(1, 8), seeds)
def test_gathers_and_advanced_indexing(xp, blocks, n, seed):
    random, x = np.random.default_rng(seed), normal(10, n)
    source, target = (
        random.integers(-2, 13, 4 * blocks, "i4"),
        random.permutation(4 * blocks).astype("i4"),
    )
    out = np.zeros((4 * blocks, n), "f4")
    *_, gathered, scattered = run(moves_rows, blocks, x, source, target, out, out)
    assert_equal(gathered, np.where(((source >= 0) & (source < 10))[:, None], x[source % 10], -1))
    assert_equal(scattered[target], x[np.maximum(source, 0) % 10])


@few
@given(sizes, sizes, sizes, st.sampled_from(["float32", "float16", "bfloat16", "float8_e4m3fn"]))
def test_matrix_products(xp, m, n, k, dtype):
    call = matmul_call(m, n, k, (16, 32, 32), dtype)
    call()
    expected = wide(call.args["a"]) @ wide(call.args["b"])
    np.testing.assert_allclose(
        wide(call.args["out"]), expected, atol=2e-2 if "8" in dtype else 1e-4
    )


@few
@given(
    st.sampled_from([16, 40, 64, 128, 130]),
    st.sampled_from([16, 50, 64, 128]),
    st.sampled_from([1, 3, 4]),
)
def test_matrix_products_on_a_swizzled_grid(xp, m, n, group):
    a, b = normal(m, 40), normal(40, n, seed=1)
    got = run(
        gemm.gemm, gemm.grid if m != 40 else 2, a, b, np.zeros((m, n), "f4"), 16, 16, 16, group
    )[2]
    np.testing.assert_allclose(got, a @ b, atol=1e-4)


@gl.kernel
def takes_tickets(keys, counts, tickets, peaks, bits):
    i = ct.bid(0) * 16 + ct.arange(16, dtype=ct.int32)
    key = ct.gather(keys, i, padding_value=-1)
    ct.scatter(tickets, i, ct.atomic_add(counts, key, 1))
    ct.atomic_max(peaks, key, i)
    ct.atomic_xor(bits, key, i)


@few
@given(st.integers(1, 300), st.sampled_from([1, 5, 60]), seeds)
def test_atomics_act_one_after_another(xp, n, bins, seed):
    keys, zeros = np.random.default_rng(seed).integers(0, bins, n, "i4"), np.zeros(bins, "i4")
    _, counts, tickets, peaks, bits = run(
        takes_tickets, ct.cdiv(n, 16), keys, zeros, 0 * keys, zeros, zeros
    )
    for key in range(bins):
        places = np.flatnonzero(keys == key)
        assert sorted(tickets[places]) == list(range(counts[key])) == list(range(len(places)))
        assert (peaks[key], bits[key]) == (places.max(initial=0), np.bitwise_xor.reduce(places))


@gl.kernel
def collatz(starts, steps):
    i = ct.bid(1) * ct.num_blocks(0) + ct.bid(0)
    n, count = ct.load(starts, (i,), ()), 0
    if n == 7:
        return
    while n != 1:
        count += 1
        ct.store(steps, (i,), count)
        if n % 2:
            n = 3 * n + 1
            continue
        n = n // 2
        if count >= 40:
            break


@few
@given(st.integers(1, 6), st.integers(1, 6), seeds)
def test_blocks_that_take_different_paths(xp, width, height, seed):
    def expected(n):
        count = 0
        while n not in (1, 7 * (count == 0)):
            count, odd, n = count + 1, n % 2, 3 * n + 1 if n % 2 else n // 2
            if count >= 40 and not odd:
                break
        return count

    starts = np.random.default_rng(seed).integers(1, 40, width * height, "i4")
    assert run(collatz, (width, height), starts, 0 * starts)[1].tolist() == list(
        map(expected, starts)
    )


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_integer_matrix_products(xp, dtype):
    @gl.kernel
    def kernel(a, b, acc):
        shape = (32, 32)
        ct.store(
            acc,
            (0, 0),
            ct.mma(
                ct.load(a, (0, 0), shape), ct.load(b, (0, 0), shape), ct.load(acc, (0, 0), shape)
            ),
        )

    a, b = np.random.default_rng(0).integers(-128, 128, (2, 32, 32)).astype(dtype)
    acc = np.full((32, 32), 5, "i4")
    acc[0] = 2**31 - 1
    exact = a.astype("i8") @ b + acc
    assert_equal(run(kernel, 1, a, b, acc)[2], np.minimum(exact, 2**31 - 1))
