"""Ops that a random test doesn't reach, and blocks that wait for each other."""

import _thread
import threading
import tracemalloc

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from cases import kernels, mistakes
from support import add, assert_equal, elementwise, marked_lines, normal, run, wide

import gpulab as gl


def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


@gl.kernel
def recurrences(a, b, forward, backward, capped):
    index = (ct.bid(0), 0)
    pair = ct.load(a, index, (2, 8)), ct.load(b, index, (2, 8))
    ct.store(forward, index, ct.scan(pair, 1, compose, (1, 0))[1])
    ct.store(backward, index, ct.scan(pair, 1, compose, (1, 0), reverse=True)[1])
    cap = 10 + ct.bid(0)
    ct.store(capped, (ct.bid(0),), ct.reduce(pair[0], 1, lambda x, y: min(x + y, cap), 0))


def test_custom_scans_and_reductions(xp):
    a, b = np.random.default_rng(0).integers(1, 4, (2, 6, 8), "i4")
    *_, forward, backward, capped = run(recurrences, 3, a, b, 0 * a, 0 * a, 0 * a[:, 0])
    for got, order in ((forward, range(8)), (backward, range(7, -1, -1))):
        state = 0
        for column in order:
            state = state * a[:, column] + b[:, column]
            assert_equal(got[:, column], state)
    assert_equal(capped, np.minimum(a.sum(1), 10 + np.arange(6) // 2))


@gl.kernel
def rearranges(x, out):
    i = ct.bid(0)
    t = ct.load(x, (0, 0), (4, 4))
    row = ct.extract(t, (i, 0), (1, 4))
    t = ct.insert(t, (0, 3 - i), row.reshape((4, 1)))
    ct.store(out, (i, 0), ct.cat((t, ct.transpose(t)), 1))


def test_subtiles_chosen_by_each_block(xp):
    x = normal(4, 4)
    for i, got in enumerate(run(rearranges, 4, x, np.zeros((16, 8), "f4"))[1].reshape(4, 4, 8)):
        t = x.copy()
        t[:, 3 - i] = x[i]
        assert_equal(got, np.hstack([t, t.T]))


@gl.kernel
def counts_turns(out, start, stop, step):
    count = 0
    for i in range(start, stop, step):
        count += 1
        ct.store(out, (1,), i)
    ct.store(out, (0,), count)


@pytest.mark.parametrize(
    ("bounds", "turns"), [((5, 0, -1), 0), ((9, 2, -3), 0), ((3, 3, -1), 0), ((0, 7, 3), 3)]
)
def test_a_step_that_is_negative_at_run_time_doesnt_count_down(xp, bounds, turns):
    assert run(counts_turns, 1, np.zeros(2, "i4"), *bounds)[0][0] == turns


@pytest.mark.parametrize("step", [0, -1])
def test_a_loop_that_steps_away_from_its_end_is_stopped(step):
    with pytest.raises(gl.LaunchError, match="step that isn't positive"):
        counts_turns[1](np.zeros(2, "i4"), 0, 5, step)


@gl.kernel
def adds_tiles(x, total, peak):
    t = ct.load(x, (ct.bid(0),), (8,))
    total.tiled_view((8,)).atomic_store_add((0,), t.astype(total.dtype))
    peak.tiled_view((8,)).atomic_store_max((0,), t)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", ml_dtypes.bfloat16])
def test_atomic_tile_updates(xp, dtype):
    x = np.arange(40, dtype="i4")
    _, total, peak = run(adds_tiles, 5, x, np.zeros(7, dtype), np.zeros(8, "i4"))
    assert_equal(wide(total), x.reshape(5, 8).sum(0)[:7])
    assert_equal(peak, x[-8:])


@gl.kernel
def claims(slots, keys, found, last):
    i = ct.bid(0) * 32 + ct.arange(32, dtype=ct.int32)
    ct.scatter(found, i, ct.atomic_cas(slots, ct.gather(keys, i), 0, i + 1))
    ct.scatter(keys, i, ct.atomic_xchg(last, 0 * i, i + 1))


@pytest.mark.parametrize("count", [3, 40])
def test_one_lane_wins_each_compare_and_swap(xp, count):
    keys = (np.arange(128) % count).astype("i4")
    slots, swapped, found, last = run(
        claims, 4, np.zeros(count, "i4"), keys, 0 * keys, np.zeros(1, "i4")
    )
    winners = np.flatnonzero(found == 0)
    assert sorted(winners + 1) == sorted(slots)
    assert_equal(np.delete(found, winners), np.delete(slots[keys], winners))
    assert sorted([*swapped, *last]) == list(range(129))


def test_fp4_and_scale_types_round_saturate_and_pack():
    x = np.array([0.2, 0.75, -1.3, 2.5, 5.1, 100, -np.inf, 3], "f4")

    def through(expression):
        return run(elementwise(expression), 1, x, x, x, np.zeros_like(x), 8)[-1].tolist()

    fp4 = [0, 1, -1.5, 2, 6, 6, -6, 3]
    assert through("x.astype(ct.float4_e2m1fn).astype(ct.float32)") == fp4
    packed = "ct.pack_to_bytes(x.astype(ct.float4_e2m1fn))"
    assert through(f"ct.unpack_from_bytes({packed}, ct.float4_e2m1fn).astype(ct.float32)") == fp4
    assert through(f"ct.cat(({packed}, {packed}), 0).astype(ct.float32)")[:2] == [0x20, 0x4B]
    scale = "ct.astype(abs(x), ct.float8_e8m0fnu, rounding_mode={}).astype(ct.float32)"
    assert through(scale.format("RZ")) == [0.125, 0.5, 1, 2, 4, 64, 2.0**127, 2]
    assert through(scale.format("RP")) == [0.25, 1, 2, 4, 8, 128, 2.0**127, 4]


def test_scaled_matrix_product():
    @gl.kernel
    def kernel(a, a_scale, b, b_scale, out):
        x, y = ct.load(a, (0, 0), (4, 64)), ct.load(b, (0, 0), (64, 8))
        scales = ct.load(a_scale, (0, 0), (4, 2)), ct.load(b_scale, (0, 0), (2, 8))
        ct.store(
            out, (0, 0), ct.mma_scaled(x, scales[0], y, scales[1], ct.ones((4, 8), ct.float32))
        )

    a, b = (
        normal(4, 64).astype(ml_dtypes.float8_e4m3fn),
        normal(64, 8).astype(ml_dtypes.float8_e4m3fn),
    )
    scales = [
        (2.0 ** np.rint(normal(*s))).astype(ml_dtypes.float8_e8m0fnu) for s in ((4, 2), (2, 8))
    ]
    got = run(kernel, 1, a, scales[0], b, scales[1], np.zeros((4, 8), "f4"))[-1]
    expected = (wide(a) * wide(scales[0]).repeat(32, 1)) @ (
        wide(b) * wide(scales[1]).repeat(32, 0)
    ) + 1
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_blocks_print_in_order(capsys):
    @gl.kernel
    def kernel():
        ct.printf("block %d: ", ct.bid(0))
        ct.printf("%x %5.1f%%\n", ct.bid(0) - 1, ct.arange(2, dtype=ct.float16))

    kernel[2]()
    assert (
        capsys.readouterr().out == "block 0: ffffffff [  0.0,   1.0]%\nblock 1: 0 [  0.0,   1.0]%\n"
    )


def test_a_failed_assertion_names_its_line_and_block():
    @gl.kernel
    def kernel(x):
        ct.assert_(ct.load(x, (ct.bid(0),), (2,)) < 5, "too large")  # <-

    with pytest.raises(gl.LaunchError, match=r"failed in block \(2,\): too large") as caught:
        kernel[4](np.arange(8))
    assert {caught.value.line} == marked_lines(kernel)


@pytest.mark.parametrize("view", [np.s_[8:12], np.s_[8:16:2]])
def test_a_wild_access_never_leaves_its_array(view):
    @gl.kernel
    def kernel(x, out):
        wild = ct.arange(32, dtype=ct.int32) - 8
        ct.store(out, (0,), ct.gather(x, wild, check_bounds=False))
        x.get_raw_memory().store_offset(wild, -1)
        ct.atomic_add(x, wild * 2**24, 0, check_bounds=False)
        ct.store(x.slice(0, 2, 20), (0,), ct.full((16,), -1, ct.int32), check_bounds=False)

    whole, out = np.arange(100, 124, dtype="i4"), np.zeros(32, "i4")
    expected = whole.copy()
    kernel[1](whole[view], out)
    assert set(out) == {0, *expected[view]}
    expected[view] = -1
    assert_equal(whole, expected)


def wait_for(flags, index, value):
    for_at_most = 2**22  # turns, so that it ends on a GPU whatever happens
    while ct.atomic_add(flags, index, 0, memory_order=ct.MemoryOrder.ACQUIRE) < value:
        for_at_most -= 1
        if for_at_most == 0:
            break


def test_a_long_for_loop_ends_at_its_break():
    @gl.kernel
    def kernel(out):
        for i in range(2**31 - 1):
            if i > ct.bid(0):
                break
            ct.store(out, (ct.bid(0),), i)

    assert run(kernel, 3, np.zeros(3, "i4"))[0].tolist() == [0, 1, 2]


@gl.kernel
def passes_it_on(values, flags, STEP: ct.Constant[int]):
    i = ct.bid(0)
    total = 1
    if i - STEP >= 0 and i - STEP < ct.num_blocks(0):
        wait_for(flags, i - STEP, 1)
        total += ct.load(values, (i - STEP,), ())
    ct.store(values, (i,), total)
    ct.atomic_xchg(flags, i, 1, memory_order=ct.MemoryOrder.RELEASE)


@gl.kernel
def meets_at_a_barrier(values, arrived, out):
    i, n = ct.bid(0), ct.num_blocks(0)
    ct.store(values, (i,), i + 1)
    ct.atomic_add(arrived, 0, 1)
    wait_for(arrived, 0, n)
    ct.store(out, (i,), ct.load(values, (n - 1 - i,), ()))


@pytest.mark.parametrize("step", [1, -1])
def test_blocks_wait_for_earlier_and_for_later_ones(xp, step):
    zeros = np.zeros(130, "i4")
    assert_equal(run(passes_it_on, 130, zeros, zeros, step)[0], np.arange(1, 131)[::step])
    assert gl.check(passes_it_on[130].bind(xp.array(zeros), xp.array(zeros), step)).ok


def test_a_barrier_across_the_grid(xp):
    zeros = np.zeros(130, "i4")
    assert_equal(run(meets_at_a_barrier, 130, zeros, zeros, zeros)[2], np.arange(130, 0, -1))
    assert gl.check(meets_at_a_barrier[130].bind(*(xp.array(zeros) for _ in range(3)))).ok


def test_many_blocks_share_a_lock():
    x = np.arange(8 * 300, dtype="i4")
    total = run(kernels.locked_sum, 300, x, np.zeros(1, "i4"), np.zeros(8, "i4"))[2]
    assert_equal(total, x.reshape(-1, 8).sum(0))


@pytest.mark.parametrize(("blocks", "cause"), [(3, "no other block"), (10**6, "can't start")])
def test_a_certain_hang_is_an_error(blocks, cause):
    with pytest.raises(gl.LaunchError, match=cause):
        gl.launch(None, blocks, mistakes.waits_for_nobody, (np.zeros(1, "i4"),))


def test_an_interrupt_stops_a_kernel_and_the_next_one_runs():
    out = np.zeros(2, "i4")
    counts_turns[1](out, 0, 1, 1)
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        counts_turns[1](out, 0, 2**31 - 1, 1)
    counts_turns[1](out, 0, 4, 1)
    assert out[0] == 4


def test_a_launch_holds_a_few_batches_and_not_the_whole_grid():
    x = np.ones(2**24, "f4")
    add[1](x, x, x, 1024)
    tracemalloc.start()
    add[2**14](x, x, x, 1024)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x[-1] == 2
    assert peak < x.nbytes / 4
