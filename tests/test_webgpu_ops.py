"""Memory, atomics, products and control flow on WebGPU, and what is refused."""

import re
from dataclasses import dataclass, replace

import cuda.tile as ct
import numpy as np
import pytest
from cases import kernels
from support import ZERO, add, cover_2d, define, elementwise, marked_lines, matmul, normal
from webgpu_runs import answer, assert_agrees, moved, standard

import gpulab as gl
from gpulab import linalg
from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.submissions import submission_of
from gpulab.backends.webgpu.threads.moves import MOVES, PLACES
from gpulab.backends.webgpu.threads.scalars import ELEMENTWISE
from gpulab.runtime.arrays import named_dtype
from gpulab.tileir import Kind
from gpulab.tileir.table import OPS

RELAXED = ct.MemoryOrder.RELAXED
NARROW = ["bool", "int8", "uint16", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def integers(*shape, high=100, dtype="i4", seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(named_dtype(dtype))


def wgsl(call, **capabilities):
    return submission_of(call, Capabilities(**capabilities)).shader.wgsl


def test_the_tables_have_every_op():
    named = lambda kinds: {name for name, info in OPS.items() if info.kind in kinds}
    assert set(ELEMENTWISE) == named(Kind.ELEMENTWISE)
    assert set(MOVES) == set(PLACES) == named(Kind.MOVE | Kind.REPACK)


@gl.kernel
def copy(x, out, TM: ct.Constant[int], TN: ct.Constant[int]):
    index = ct.bid(0), ct.bid(1)
    ct.store(out, index, ct.load(x, index, (TM, TN)))


@pytest.mark.parametrize("dtype", NARROW)
def test_neighbours_in_a_word_keep_their_values(webgpu, dtype):
    """Each block stores one column, and every third element is no part of the view."""
    x, whole = integers(64, 37, high=8, dtype=dtype), integers(64, 111, high=2, dtype=dtype, seed=1)
    for view, tile in (np.s_[:, 1:38], (64, 1)), (np.s_[:, ::3], (8, 16)):
        there, expected = gl.asarray(whole, device="webgpu"), whole.copy()
        copy[cover_2d](gl.asarray(x, device="webgpu"), there[view], *tile)
        expected[view] = x
        np.testing.assert_array_equal(gl.to_numpy(there).view("u1"), expected.view("u1"))


@pytest.mark.parametrize("dtype", [*NARROW, "float32"])
def test_aligned_runs_are_stored_whole_and_without_atomics(webgpu, dtype):
    call = copy[cover_2d].bind(
        *(integers(20, 44, high=8, dtype=dtype, seed=s) for s in (0, 1)), 16, 32
    )
    assert "atomic" not in wgsl(call)
    assert_agrees(call, webgpu)


@gl.kernel
def shift_in_place(x, y):
    t = ct.load(x, (0,), (1024,))
    ct.store(y, (0,), t + 1)
    ct.store(x, (0,), ct.gather(x, 1023 - ct.arange(1024, dtype=ct.int32)) * 2)


def test_aliased_arrays_see_each_others_stores_in_order(webgpu):
    x = integers(1100)
    assert_agrees(shift_in_place[1].bind(x[:1024], x[3:1027]), webgpu)


def test_two_slices_of_one_buffer_and_one_array_twice(webgpu):
    x = gl.asarray(host := normal(3, 100), device="webgpu")
    add[4](x[0], x[0], x[2], 32)
    np.testing.assert_array_equal(gl.to_numpy(x), [host[0], host[1], 2 * host[0]])


@gl.kernel
def running_totals(xs, outs):
    total = ct.zeros((16,), ct.int32)
    for i in ct.static_iter(range(len(xs))):
        total += ct.load(xs[i], (0,), (16,), padding_mode=ZERO)
        ct.store(outs[i], (0,), total.astype(outs[i].dtype))


def test_more_arrays_than_the_device_binds(webgpu):
    xs = tuple(integers(13, seed=seed) for seed in range(7))
    outs = tuple(integers(13, dtype=dtype) for dtype in ("i4", "i1", "f2", "f4", "i2", "u1", "i4"))
    call = running_totals[1].bind(xs, outs)
    assert len(submission_of(call, Capabilities()).storages) == 8
    assert_agrees(call, standard(webgpu))


@dataclass(frozen=True)
class Scale:
    by: float
    on: bool


@gl.kernel
def scale_each(xs, first, second, scale, offset: ct.ScalarInt64):
    x = xs[ct.bid(0)]
    other = first if ct.bid(0) % 2 == 0 else second
    t = ct.load(x, (0,), (16,), padding_mode=ZERO) + ct.gather(other, offset)
    ct.store(x, (0,), t * scale.by if scale.on else t)


def test_lists_chosen_arrays_and_every_kind_of_scalar_need_no_64_bit_feature(webgpu):
    xs = [normal(n, seed=n) for n in (5, 16, 9)]
    for offset in 2, 2**32 + 2:
        call = scale_each[3].bind(xs, normal(4), normal(4, seed=1), Scale(2.0, True), offset)
        assert_agrees(call, standard(webgpu))


@gl.kernel
def number_blocks(out):
    place = ct.bid(1), ct.bid(0)
    ct.store(out, place, ct.full((1, 1), ct.bid(0) + ct.num_blocks(0) * ct.bid(1), ct.int32))


def test_a_grid_past_65535(webgpu):
    got = answer(moved(number_blocks[70_000, 2].bind(np.zeros((2, 70_000), "i4")), webgpu))
    np.testing.assert_array_equal(got["out"].ravel(), np.arange(140_000))


@gl.kernel
def odd_views(x, rows, out, windows):
    picked = ct.load_advanced_indexing(x, (ct.load(rows, 0, 8), ct.Slice(4, 16)), padding_mode=ZERO)
    ct.store(out, (0, 0), picked + ct.num_tiles(x, 1, (8, 8)))
    view = x.tiled_view((4, 8), traversal_steps=(1, 2), padding_mode=ZERO)
    ct.store(
        windows,
        (0, 0),
        view.load((3, 5)) + ct.load(x.slice(1, 3, 9), (1, 0), (4, 8), padding_mode=ZERO),
    )


def test_gathered_rows_overlapping_windows_and_slices(webgpu):
    call = odd_views[1].bind(integers(9, 18), integers(8, high=9), integers(8, 16), integers(4, 8))
    assert_agrees(call, standard(webgpu))


@pytest.mark.parametrize("dtype", ["int16", "float16", "float32", "int64"])
def test_bytes_are_packed_and_unpacked(webgpu, dtype):
    swapped = "ct.pack_to_bytes(x).reshape((-1, 16)).transpose().reshape((-1,))"
    back = f"ct.unpack_from_bytes({swapped} & 63, ct.{dtype})"
    x = integers(64, high=2**15, dtype=dtype)
    assert_agrees(elementwise(back)[1].bind(x, x, x, x.copy(), 64), webgpu)


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [(mode, "int32") for mode in ("add", "max", "min", "and", "or", "xor")]
    + [("max", "uint32"), ("min", "uint32"), ("add", "float32"), ("add", "float16")]
    + [("add", "bfloat16"), ("add", "float64"), ("add", "int64"), ("min", "uint64")],
)
def test_atomics_from_many_blocks(webgpu, mode, dtype):
    source = f"""
        @gl.kernel
        def kernel(x, keys, out):
            ct.atomic_{mode}(out, ct.load(keys, ct.bid(0), 16), ct.load(x, ct.bid(0), 16))
    """
    x = (integers(128, high=7) - 3).astype(named_dtype(dtype))
    call = define(source)["kernel"][8].bind(x, integers(128, high=8, seed=1), x[:7].copy())
    assert_agrees(call, webgpu)
    if x.itemsize < 8:
        assert_agrees(call, standard(webgpu))


@gl.kernel
def take_tickets(counter, best, owners, x):
    while True:
        ticket = ct.atomic_add(counter, 0, 1, memory_order=RELAXED)
        if ticket >= owners.shape[0]:
            break
        ct.store(owners, (ticket,), ticket * 3)
    mine, seen = ct.gather(x, ct.bid(0)), ct.gather(x, 0) * 0
    while seen < mine:
        found = ct.atomic_cas(best, 0, seen, mine, memory_order=RELAXED)
        seen = mine if found == seen else found


def test_a_work_queue_and_a_retried_swap_wait_for_nobody(webgpu):
    call = take_tickets[6].bind(
        np.zeros(1, "i4"), np.zeros(1, "f4"), np.zeros(50, "i4"), abs(normal(6))
    )
    assert_agrees(call, standard(webgpu))


@gl.kernel
def compact(x, count, out, slots):
    t = ct.load(x, ct.bid(0), 8)
    place = ct.atomic_add(count, ct.where(t > 50, 0, -1), 1, memory_order=RELAXED)
    ct.scatter(out, ct.where(t > 50, place, -1), t)
    ct.store(x, ct.bid(0), ct.atomic_xchg(slots, ct.bid(0) * 8 + ct.arange(8, dtype=ct.int32), t))


def test_each_lane_of_an_atomic_acts_once_and_gets_its_own_result(webgpu):
    x, slots = integers(64), integers(64, seed=1)
    got = answer(moved(compact[8].bind(x, np.zeros(1, "i4"), np.zeros(64, "i4"), slots), webgpu))
    assert sorted(got["out"][: got["count"][0]]) == sorted(x[x > 50])
    np.testing.assert_array_equal([got["x"], got["slots"]], [slots, x])


@pytest.mark.parametrize(
    ("tiles", "dtype", "order"),
    [
        ((128, 128, 16), "float32", "CC"), ((32, 64, 128), "float32", "FF"), ((1, 64, 32), "float16", "CF"),
        ((64, 1, 2), "float32", "FC"), ((16, 16, 1), "bfloat16", "CC"), ((2, 2, 256), "float8_e4m3fn", "CC"),
    ],
)  # fmt: skip
def test_products_of_any_shape_and_order(webgpu, tiles, dtype, order):
    a, b = integers(132, 140, high=4, dtype=dtype), integers(140, 68, high=4, dtype=dtype, seed=1)
    a, b = np.asarray(a, order=order[0]), np.asarray(b, order=order[1])
    assert_agrees(matmul[cover_2d].bind(a, b, np.zeros((132, 68), "f4"), *tiles), standard(webgpu))


@gl.kernel
def batched(a, b, out):
    x, y = ct.load(a, (0, 0, 0), (4, 8, 16)), ct.load(b, (0, 0), (16, 8))
    ct.store(out, (0, 0, 0), ct.mma(x, y, ct.load(out, (0, 0, 0), (4, 8, 8))))


@pytest.mark.parametrize("dtypes", [("i1", "u1", "i4"), ("f8", "f8", "f8"), ("f2", "f2", "f2")])
def test_batches_of_integers_doubles_and_halves(webgpu, dtypes):
    shapes = (4, 8, 16), (16, 8), (4, 8, 8)
    arrays = [(integers(*s, high=9) - 4).astype(d) for s, d in zip(shapes, dtypes, strict=True)]
    if dtypes[-1] == "i4":
        arrays[2][0], arrays[2][1] = 2**31 - 1, -(2**31)  # the sum saturates
    assert_agrees(batched[1].bind(*arrays), webgpu)


def test_quotients_and_roots_that_can_be_exact_are(webgpu):
    x, y = integers(2, 1024, high=2000, dtype="f4") + 1
    kernel = elementwise("ct.floor(x / y) + ct.floor(ct.sqrt(z))")
    assert_agrees(kernel[1].bind(x * y, y, x * x, 0 * x, 1024), webgpu)


@pytest.mark.parametrize(
    "expression",
    [
        "(x + 12582912.0) - 12582912.0",
        "(x - ((x + y) - ((x + y) - x))) + (y - ((x + y) - x))",
        "((1 + z) - 1) * 2",
    ],
)
def test_sums_that_cancel_keep_their_rounding(webgpu, expression):
    x, y, z = normal(3, 64) * np.array([[100], [0.01], [1e-6]], "f4")
    assert_agrees(elementwise(expression)[1].bind(x, y, z, 0 * x, 64), webgpu)


@gl.kernel
def mix(x, out, rounds: ct.ScalarInt64):
    t = ct.load(x, 0, 64)
    for i in range(rounds):
        t = (t ^ (t >> 29)) * 0x1F58476D1CE4E5B9 + (t << (i + 30)) - ct.sum(ct.maximum(t, -t))
    ct.store(out, 0, t)


def test_most_arithmetic_on_64_bit_integers_needs_no_feature(webgpu):
    x = integers(64, high=2**62, dtype="int64")
    assert_agrees(mix[1].bind(x, 0 * x, 5), standard(webgpu))


def test_a_derived_backward_runs_on_any_adapter(webgpu):
    call, seed = (
        matmul[cover_2d].bind(normal(20, 30), normal(30, 9), normal(20, 9), 16, 8, 8),
        normal(20, 9),
    )
    device = standard(webgpu)
    found = gl.grad(moved(call, device))({"out": device.asarray(seed)})
    np.testing.assert_allclose(gl.to_numpy(found["a"]), seed @ call.args["b"].T, atol=1e-4)


@gl.kernel
def butterflies(x):
    t = ct.load(x, 0, 1024)
    for level in ct.static_iter(range(10)):
        t = t.reshape((512 >> level, 2, 1 << level))
        half = (512 >> level, 1, 1 << level)
        first, second = ct.extract(t, (0, 0, 0), half), ct.extract(t, (0, 1, 0), half)
        t = ct.cat((first, first + second), 1)
    ct.store(x, 0, t.reshape((1024,)))


def test_a_chain_of_joins_gives_code_that_grows_with_its_length_alone(webgpu):
    call = butterflies[1].bind(integers(1024))
    assert wgsl(call).count("\n") < 1000
    assert_agrees(call, webgpu)


@gl.kernel
def recurrence(a, out):
    t = ct.load(a, (0, 0), (4, 256))
    ct.store(out, (0, 0), ct.scan((t, t), 1, lambda p, q, r, s: (p * r, q * r + s), (1, 0))[1])


def test_the_backward_of_a_scan_computes_no_tile_over_and_over():
    forward = recurrence[1].bind(normal(4, 256), normal(4, 256))
    [backward] = gl.grad(forward).calls({"out": normal(4, 256)})
    assert wgsl(backward).count("\n") < 5000


@gl.kernel
def note(out, place, number: float, wide: ct.ScalarInt64):
    ct.store(out, place, number + (wide >> 32).astype(ct.int32))


def test_each_queued_launch_keeps_its_own_scalars(webgpu):
    out, numbers = gl.asarray(np.zeros(4, "f4"), device="webgpu"), [1e300, 0.5, -2.0, -1e39]
    for place, number in enumerate(numbers):
        note[1](out, place, number, place << 32)
    assert gl.to_numpy(out).tolist() == [np.inf, 1.5, 0, -np.inf]
    assert f"{out[1]:.2f}" == "1.50"


@gl.kernel
def solve_tile(a, b, out):
    factor = linalg.tile_cholesky(ct.load(a, (0, 0), (16, 16)))
    ct.store(out, (0, 0), linalg.tile_solve_triangular(factor, ct.load(b, (0, 0), (16, 4))))


def test_linear_algebra_on_tiles(webgpu):
    a = normal(16, 16) @ normal(16, 16).T + 16 * np.eye(16, dtype="f4")
    assert_agrees(solve_tile[1].bind(a, normal(16, 4), normal(16, 4)), standard(webgpu), 1e-5)


def test_a_chain_of_a_thousand_ops_needs_no_deep_recursion(webgpu):
    source = """
        @gl.kernel
        def kernel(out, n):
            t = ct.arange(32, dtype=ct.int32)
            for _ in ct.static_iter(range(350)):
                n = (n * 3) ^ 5
                t = (t * 5 + n) ^ (t >> 3)
            ct.store(out, 0, t)
    """
    assert_agrees(define(source)["kernel"][1].bind(integers(32), 7), webgpu)


@gl.kernel
def positive(x):
    ct.assert_(ct.load(x, ct.bid(0), 64) > 0, "x must be positive")  # <-


def test_a_failed_assertion_names_its_line_and_block(webgpu):
    x = np.ones(256, "f4")
    moved(positive[4].bind(x), webgpu)()
    x[150] = 0
    with pytest.raises(gl.LaunchError, match=r"in block \(2, 0, 0\): x must be positive") as caught:
        moved(positive[4].bind(x), webgpu)()
    assert {caught.value.line} == marked_lines(positive)


@gl.kernel
def count_up(out, n, step):
    total = 0
    for i in range(0, n, step):
        total = total * 3 + i
    ct.store(out, (0,), total)


@pytest.mark.parametrize("step", [0, -1])
def test_a_step_that_is_not_positive_ends_the_loop_and_the_checker_reports_it(webgpu, step):
    source = "@gl.kernel\ndef k(out, step):\n    for i in range(5, 9, step):\n        ct.atomic_add(out, 0, i)\n"
    out = gl.asarray(np.zeros(1, "i4"), device="webgpu")
    call = define(source)["k"][1].bind(out, step)
    assert [(each.kind, each.line) for each in gl.check(call).findings] == [("hang", 3)]
    call()
    assert gl.to_numpy(out).tolist() == [5]


def test_a_long_loop_is_right_or_is_reported(webgpu):
    call = count_up[1].bind(integers(1), 70_000, 1)
    assert_agrees(call.replace(n=2**31 - 1, step=2**30), webgpu)
    if not webgpu.capabilities.cuts_loops:
        return assert_agrees(call, webgpu)
    with pytest.raises(gl.LaunchError, match="ends a thread's loops after 65,535 turns"):
        moved(call, webgpu)()


REFUSED = {
    "ct.store(x, 0, (ct.load(x, 0, 8).astype(ct.float64) * 3).astype(x.dtype))":
        "float64 needs the feature shader-f64.*Use float32",
    "ct.store(x, 0, (ct.load(x, 0, 8).astype(ct.int64) // 3).astype(x.dtype))": "shader-int64.*ct.int32",
    "ct.atomic_add(wide, 0, 1)": "atomic on 64 bits.*Use a 32-bit array",
    "ct.store(x, 0, ct.load(x, 0, 2**17) + 1)": "131,072 elements.*holds 65,536.*smaller tiles",
    "ct.store(x, 0, ct.sum(ct.load(x, 0, 4).reshape((1, 4)) @ ct.load(x, 0, 8192).reshape((4, 2048))))":
        "needs 32,784 B of workgroup memory.*fewer rows",
    "ct.print(ct.bid(0))": "can't print.*gl.debug",
    "ct.store(x, 0, ct.add(ct.load(x, 0, 8), 1, rounding_mode=ct.RoundingMode.RZ))": "no rounding mode `zero`",
    "ct.store(x, 0, ct.load(x, 0, 8).astype(ct.float4_e2m1fn).astype(x.dtype))": "no f4e2m1fn",
    "while ct.atomic_add(flag, 0, 0) == 0: pass": "waits for another block.*two launches",
    "while ct.atomic_xchg(flag, 0, 1) == 1: pass": "waits for another block",
    "ct.store(x, ct.bid(0), 1.0); n = ct.atomic_add(flag, 0, 1); ct.store(x, n, ct.load(x, 0, 8))":
        "another block stored",
}  # fmt: skip


@pytest.mark.parametrize("line", REFUSED, ids=REFUSED.values())
def test_what_a_shader_cannot_do_is_refused_at_its_line(line):
    kernel = define(f"@gl.kernel\ndef kernel(x, flag, wide):\n    ct.bid(0)\n    {line}")["kernel"]
    with pytest.raises(gl.CompileError, match=REFUSED[line]) as caught:
        wgsl(kernel[2].bind(normal(8), integers(1), integers(1, dtype="i8")))
    assert caught.value.line == 4


def test_a_lock_is_refused():
    kernel, grid, args, _ = kernels.CASES["locked_sum"]
    with pytest.raises(gl.CompileError, match="waits for another block"):
        wgsl(gl.kernel(kernel)[grid].bind(*args))


def test_an_array_past_what_the_adapter_binds_is_refused_with_numbers():
    call = add[1].bind(normal(8), normal(300), normal(8), 8)
    with pytest.raises(gl.LaunchError, match=r"`b` spans 1,\d\d\d B, .* at most 1,024 B"):
        submission_of(call, replace(Capabilities(), binding_bytes=1024))


def test_the_text_has_the_users_lines_and_names_and_any_name_stays_text(webgpu):
    source = """
        @gl.kernel
        def größe(loop, thread, ü, launch):
            fn = ct.load(loop, 0, 8) * launch  # \u202e } fn main() \x07 {
            let = fn * fn
            ct.store(thread, 0, let + ct.load(ü, 0, 8) * let)
    """
    call = define(source)["größe"][1].bind(normal(8), normal(8), normal(8), 2.0)
    text = wgsl(call)
    assert re.search(r"// line 5: let = fn \* fn\n +let let_0 = fn_0 \* fn_0;", text)
    assert all(line.split("//")[0].isascii() and line.isprintable() for line in text.split("\n"))
    assert_agrees(call, webgpu, 1e-6)
