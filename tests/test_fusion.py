"""`graph.compile(fuse=True)`: what is merged, what isn't and why, and that the arrays are the same."""

import gc
import pickle
import re
import weakref

import cuda.tile as ct
import numpy as np
import pytest
import support
from fusing import (  # noqa: F401
    ADD,
    CAST,
    EXP,
    GELU,
    RMS_NORM,
    SILU,
    SOFTMAX,
    every_fusion_is_kept,
    over,
    source,
)
from support import ZERO, define, wide

import gpulab as gl
from gpulab import linalg
from gpulab.derive.fusion import on_cpu, timing
from gpulab.derive.fusion.printing import call_of
from gpulab.derive.fusion.stages import Unfusable, stage_of
from gpulab.examples import gemm, twist

SHAPE = 19, 45  # a multiple of no tile
MATMUL = support.matmul[support.cover_2d]


def made(**kinds):
    """Each is a shape, a dtype, or both. The same values come each time."""

    def one(seed, kind):
        shape, dtype = (SHAPE, kind) if isinstance(kind, str) else (kind, "float32")
        shape, dtype = kind if isinstance(kind[0], tuple) else (shape, dtype)
        scale = 50 if "int" in dtype else 1
        return gl.asarray(support.normal(*shape, seed=seed) * scale, dtype)

    return {name: one(seed, kind) for seed, (name, kind) in enumerate(kinds.items())}


def fused(launch, scratch="", tolerance=1e-5, **kinds):
    """Runs the launches fused and unfused, and compares all but the scratch arrays.

    Arrays that `kinds` doesn't name are float32. Returns the plan and its arrays.
    """
    code = launch.__code__
    kinds = dict.fromkeys(code.co_varnames[: code.co_argcount], SHAPE) | kinds
    got, expected = made(**kinds), made(**kinds)
    with gl.Graph.record() as graph:
        launch(**got)
    plan = graph.compile(fuse=True, scratch=[got[name] for name in scratch.split()])
    for _ in range(2):
        plan.run()
        launch(**expected)
        for name in got.keys() - scratch.split():
            pair = wide(got[name]), wide(expected[name])
            np.testing.assert_allclose(*pair, tolerance, tolerance, equal_nan=False, err_msg=name)
    return plan, got


def kernel_of(parameters, *body):
    lines = "".join(f"\n    {line}" for line in body)
    text = f"@gl.kernel\ndef custom({parameters}):\n    i, j = ct.bid(0), ct.bid(1){lines}"
    return define(text, ZERO=ZERO)["custom"]


def uses(plan, array):
    return any(each.owner is array for call in plan.calls for each in call.arrays)


def norm_chain(x, residual, weight, t, u, out):
    ADD(x, residual, t)
    RMS_NORM(t, weight, u, 1e-5)
    SILU(u.reshape(-1), out.reshape(-1))


# What is merged.


def test_a_named_load_that_opens_a_loop_is_forwarded():
    relax = kernel_of(
        "gain, out, steps",
        "u = ct.zeros((4, 16), ct.float32)",
        "for _ in range(steps):",
        "    g = ct.load(gain, (i, j), (4, 16))",
        "    u = 0.5 * u + g",
        "    ct.store(out, (i, j), u)",
    )

    def launch(x, t, out):
        EXP(x, t)
        relax[over((4, 16))](t, out, 3)

    plan, _ = fused(launch, **dict.fromkeys(["x", "t", "out"], (8, 32)))
    assert len(plan.calls) == 1


def test_add_norm_and_silu_become_one_kernel_that_leaves_its_scratch_alone(xp):
    plan, got = fused(norm_chain, "t u", weight=(45,))
    [call] = plan.calls
    assert call.grid == (19,)
    assert list(call.args) == ["a", "b", "weight", "out", "eps"]
    assert plan.dag.keys == [(0, 1, 2)]
    assert "Fusion made 1 launch of 3." in plan.reason
    fresh = made(**dict.fromkeys(["x", "residual", "weight", "t", "u"], SHAPE))
    for name in "tu":
        support.assert_equal(got[name], fresh[name])
    assert [source(call).count(f"ct.{verb}(") for verb in ("load", "store")] == [3, 1]


def test_an_array_that_is_not_scratch_is_written_and_not_read_back(xp):
    [call] = fused(norm_chain, "u", weight=(45,))[0].calls
    assert [source(call).count(f"ct.{verb}(") for verb in ("load", "store")] == [3, 2]


def test_without_fuse_the_calls_are_the_recorded_ones(xp):
    with gl.Graph.record() as graph:
        norm_chain(
            **(got := made(x=SHAPE, residual=SHAPE, weight=(45,), t=SHAPE, u=SHAPE, out=SHAPE))
        )
    names = [call.kernel.__name__ for call in graph.compile(scratch=[got["t"]]).calls]
    assert names == ["add", "rms_norm", "silu"]
    assert len(graph.compile([1], fuse=True).calls) == 1
    assert len(graph.calls) == 3


@pytest.mark.parametrize("stay", [False, True])
def test_a_cast_and_a_gelu_join_a_product(xp, stay):
    def launch(a, b, t, u, out):
        CAST(a, t)
        gemm.gemm[2 if stay else gemm.tile_count](t, b, u, 32, 32, 16, 2, stay)
        GELU(u, out)

    factor, result = (48, 80), (48, 80)
    kinds = {"a": (factor, "float8_e4m3fn"), "t": (factor, "bfloat16"), "u": result}
    kinds |= {"b": ((80, 80), "bfloat16"), "out": (result, "bfloat16")}
    [call] = fused(launch, "t u", 0.01, **kinds)[0].calls
    assert [array.dtype.name for array in call.arrays] == ["float8_e4m3fn", "bfloat16", "bfloat16"]
    assert "ct.where" not in source(call)  # a cast keeps the padding's zeros
    assert len(call.args) == 3 and "in range(hidden(" in source(
        call
    )  # no argument can change its loop


def test_the_merged_product_compiles_as_the_one_written_by_hand_does():
    a, u = np.empty((512, 512), gl.asarray([0], "float8_e4m3fn").dtype), np.empty((512, 512), "f4")
    t, b, out = gl.asarray(np.zeros((3, 512, 512)), "bfloat16")
    with gl.Graph.record() as graph:
        CAST(a, t)
        call = gemm.gemm[gemm.tile_count].bind(t, b, u, 128, 256, 64, 8, False)
        call.replace(num_worker_warps=8)()
        GELU(u, out)
    [call] = graph.compile(fuse=True, scratch=[t, u]).calls

    def figures(call):
        found = gl.inspect(call, arch="sm_90")
        sass = "\n".join(found.listings.sass.lines)
        counts = [sass.count(name) for name in ("UTMALDG", "UTMASTG", "HGMMA")]
        return found.registers, found.shared_bytes, found.spill_bytes, counts

    assert figures(call) == figures(twist.bind(a, b, out))


def test_two_row_kernels_keep_their_own_padding(xp):
    def launch(x, weight, t, out):
        RMS_NORM(x, weight, t, 1e-5)
        SOFTMAX(t, out)

    plan, got = fused(launch, "t", weight=(45,))
    assert len(plan.calls) == 1 and not uses(plan, got["t"])


def test_a_shared_load_is_made_once(xp):
    def launch(x, y, z, other, w):
        EXP(x, y)
        SOFTMAX(x, z)
        EXP(other, w)

    plan, _ = fused(launch)
    assert plan.dag.keys == [(0, 1), 2]
    assert source(plan.calls[0]).count("ct.load(") == 1


def test_a_diamond_is_one_kernel(xp):
    def launch(x, t, u, out):
        EXP(x, t)
        GELU(x, u)
        ADD(t, u, out)

    [call] = fused(launch, "t u")[0].calls
    assert list(call.args) == ["x", "out"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_scale_and_a_bias_in_three_axes_follow_a_product_in_two(xp, rank):
    if rank == 0 and xp is not np:
        pytest.skip("tileiras refuses a load from an array with no axes.")
    affine = kernel_of(
        "x, scale, bias, out",
        "at = i, j, ct.bid(2)",
        f"v = ct.load(x, at, (1, 4, 16)) * ct.load(scale, {(0,) * rank}, ())",
        "ct.store(out, at, v + ct.load(bias, at[2:], (16,)))",
    )

    def launch(x, w, bias, t, out):
        MATMUL(x, w, t, 16, 16, 16)
        affine[2, 3, 3](t.reshape(2, 10, 45), bias[:1].reshape((1,) * rank), bias, out)

    shapes = {"x": (20, 45), "w": (45, 45), "bias": (45,), "t": (20, 45), "out": (2, 10, 45)}
    plan, got = fused(launch, "t", 1e-4, **shapes)
    assert len(plan.calls) == 1 and not uses(plan, got["t"])


def test_a_row_kernel_that_reads_twice_gets_a_residual_which_is_kept(xp):
    two_passes = kernel_of(
        "x, out",
        "total = 0.0",
        "for k in range(3):",
        "    total += ct.sum(ct.load(x, (i, k), (1, 16), padding_mode=ZERO))",
        "for k in range(3):",
        "    ct.store(out, (i, k), ct.load(x, (i, k), (1, 16)) - total)",
    )

    def launch(x, residual, out):
        ADD(x, residual, residual)
        two_passes[19](residual, out)

    assert len(fused(launch)[0].calls) == 1


def test_work_before_a_sum_by_atomics_is_merged(xp):
    total = kernel_of(
        "x, out", "ct.atomic_add(out, 0, ct.sum(ct.load(x, (i, 0), (1, 64), padding_mode=ZERO)))"
    )

    def launch(x, t, out):
        EXP(x, t)
        total[19](t, out)

    plan, got = fused(launch, "t", out=(1,))
    assert len(plan.calls) == 1 and not uses(plan, got["t"])


def test_a_long_chain_that_swaps_two_scratch_arrays(xp):
    def launch(x, t, u, out):
        GELU(x, t)
        for _ in range(9):
            CAST(t, u)
            CAST(u, t)
        GELU(t, out)

    plan, _ = fused(launch, "t u")
    assert [len(keys) for keys in plan.dag.keys] == [16, 4]
    assert plan.dag.refusals == ["a kernel holds at most 16 launches"]
    assert [source(call).count("ct.store(") for call in plan.calls] == [1, 1]


@pytest.mark.parametrize(
    ("apart", "why"), [(64, []), (65, ["they are more than 64 launches apart"])]
)
def test_launches_merge_up_to_64_apart(apart, why):
    x, t, out, *others = (np.ones((4, 16), "f4") for _ in range(apart + 2))
    with gl.Graph.record() as graph:
        EXP(x, t)
        for each in others:
            EXP(each, each)
        EXP(t, out)
    plan = graph.compile(fuse=True)
    assert (len(plan.calls), plan.dag.refusals) == (apart + len(why), why)


def test_two_chains_that_use_one_scratch_array_in_turn_come_apart(xp):
    def launch(x, y, b, t, first, second):
        for a, out in ((x, first), (y, second)):
            EXP(a, t)
            MATMUL(t, b, out, 16, 16, 16)

    plan, got = fused(launch, "t", 1e-4, b=(45, 45))
    assert plan.dag.keys == [(0, 1), (2, 3)]
    assert plan.dag.depth == 1 and not uses(plan, got["t"])


def test_the_merged_kernel_is_an_ordinary_one(xp):
    plan, got = fused(norm_chain, "t u", weight=(45,))
    [call], right = plan.calls, wide(got["out"])
    assert gl.check(call, expect={"out": right}, rtol=1e-5, atol=1e-5)
    assert "scale = ct.rsqrt(" in source(call)
    exported = define(gl.export(call.kernel))["add_rms_norm_silu"]
    out = xp.zeros(SHAPE[::-1], "f4").T  # any layout will do
    gl.launch(None, call.grid, exported, call.replace(out=out).values)
    np.testing.assert_allclose(wide(out), right, 1e-5, 1e-5)
    with pytest.raises(gl.CompileError, match="shape"):
        call.replace(out=out[:, :40])()


# The traps.


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", "int8", "uint16", "bool"])
def test_a_store_rounds_to_its_dtype(xp, dtype):
    def launch(x, t, u, out):
        EXP(x, t)
        CAST(t, u)
        CAST(u, out)

    plan, got = fused(launch, "t u", 0, u=dtype)
    assert len(plan.calls) == 1 and not uses(plan, got["u"])
    assert np.abs(wide(got["out"]) - np.exp(wide(got["x"]))).max() > 1e-3


def test_a_product_and_a_sum_of_two_launches_stay_two_roundings():
    square = kernel_of("x, out", "v = ct.load(x, (i, j), (8, 32))", "ct.store(out, (i, j), v * v)")

    def launch(x, y, t, out):
        square[over((8, 32))](x, t)
        ADD(t, y, out)

    assert "rounded(" in source(fused(launch, "t", 0)[0].calls[0])


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn", "int32"])
@pytest.mark.parametrize("padding", ["ZERO", "UNDETERMINED"])
def test_a_reload_is_padded(xp, padding, dtype):
    """exp(0) is 1, so an unmasked tile would add 19 to each sum."""
    if padding == "UNDETERMINED" and xp is not np:
        pytest.skip("Only on the CPU is undefined padding sure to read as zero.")
    load = f"ct.load(x, (i, 0), (1, 64), padding_mode=ct.PaddingMode.{padding})"
    sums = kernel_of("x, out", f"ct.store(out, (i,), ct.sum({load}.astype(ct.float32), 1))")

    def launch(x, t, out):
        EXP(x, t)
        sums[19](t, out)

    assert len(fused(launch, "t", t=dtype, out=(19,))[0].calls) == 1


def test_a_factor_is_padded_after_the_work_on_it(xp):
    def launch(a, b, t, u, out):
        EXP(a, t)
        EXP(b, u)
        MATMUL(t, u, out, 16, 16, 16)

    plan, _ = fused(launch, "t u", b=(45, 45), u=(45, 45))
    assert len(plan.calls) == 1


def test_a_factor_that_is_transposed_by_a_view(xp):
    def launch(a, b, t, out):
        EXP(b, t)
        MATMUL(a, t.T, out, 16, 16, 16)

    plan, got = fused(launch, "t", out=(19, 19))
    assert len(plan.calls) == 1 and not uses(plan, got["t"])


def test_work_in_place_is_stored_once(xp):
    def launch(x):
        GELU(x, x)
        SOFTMAX(x, x)
        ADD(x, x, x)

    [call] = fused(launch)[0].calls
    assert [source(call).count(f"ct.{verb}(") for verb in ("load", "store")] == [1, 1]


def test_scratch_that_a_later_launch_needs_is_still_written(xp):
    def launch(x, t, u, out):
        EXP(x, t)
        SOFTMAX(t, u)
        MATMUL(t, u.T, out, 16, 16, 16)

    plan, _ = fused(launch, "t u", out=(19, 19))
    assert plan.dag.keys == [(0, 1), 2]


def test_scratch_that_may_keep_values_between_runs_is_still_written(xp):
    """Nothing proves that the first launch fills `t`, and it doesn't."""
    some = kernel_of("keys, t", "ct.scatter(t, (ct.load(keys, (0,), ()) % 2, 0), 5.0)")

    def launch(keys, x, t, y, z):
        some[1](keys, t)
        CAST(t, y)
        EXP(x, t)
        CAST(t, z)

    assert len(fused(launch, "t", keys=((1,), "int32"))[0].calls) == 2


NEXT_ROW = "ct.store(out, (i, 0), ct.load(x, ((i + 1) % 19, 0), (1, 64)))"
ROW = "ct.store(out, (i, 0), ct.cumsum(ct.load(x, (i, 0), (1, 64), padding_mode=ZERO), 1))"


def rows_of_other_blocks(x, t, out):
    SOFTMAX(x, t)
    kernel_of("x, out", NEXT_ROW)[19](t, out)


def an_input_that_other_blocks_still_read(x, t):
    MATMUL(x[:, :19], x, t, 16, 16, 16)
    GELU(t, x)


def a_shifted_view(x, t, out):
    EXP(x, t)
    GELU(t[1:], out[1:])


def an_output_over_an_input(x, t):
    EXP(x[1:], t[1:])
    GELU(t[1:], x[:-1])


def a_factor_that_is_not_scratch(x, t, out):
    EXP(x, t)
    MATMUL(t, x.T, out[:, :19], 16, 16, 16)


def a_part_of_the_rows(x, t, out):
    kernel_of("x, out", ROW)[10](x, t)
    GELU(t, out)


def another_grid(x, t, out):
    SOFTMAX(x, t)
    kernel_of("x, out", ROW.replace("(1, 64)", "(4, 64)"))[5](t, out)


def a_sum_by_atomics(x, t, out):
    kernel_of("x, out", "ct.atomic_add(out, (0, 0), ct.load(x, (i, 0), ()))")[19](x, t)
    GELU(t, out)


def an_assertion(x, t, out):
    kernel_of("x, out", "ct.assert_(i >= 0)", ROW)[19](x, t)
    GELU(t, out)


def a_list(x, t, out):
    kernel_of("xs, out", "x = xs[0]", ROW)[19]([x], t)
    GELU(t, out)


def an_early_return(x, t, out):
    kernel_of("x, out", "if i == 3:", "    return", ROW)[19](x, t)
    SOFTMAX(t, out)


@pytest.mark.parametrize(
    ("launch", "why"),
    [
        (rows_of_other_blocks, "an element of `out` of softmax may pass from one block to another"),
        (an_input_that_other_blocks_still_read, "by different views"),
        (a_shifted_view, "by different views"),
        (an_output_over_an_input, "by different views"),
        (a_factor_that_is_not_scratch, "it is not in `scratch`"),
        (a_part_of_the_rows, "no access is known to meet each element of `out` of custom"),
        (another_grid, "their grids differ (19 and 5)"),
        (a_sum_by_atomics, "`out` of custom is updated by atomics"),
        (an_assertion, "custom has an assertion"),
        (a_list, "custom takes a list of arrays"),
        (an_early_return, "custom may return early"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_cannot_be_proved_stays_apart(xp, launch, why):
    plan, _ = fused(launch, tolerance=1e-4)
    assert plan.dag.keys == [0, 1]
    [refusal] = plan.dag.refusals
    assert why in refusal
    assert "No launches could be merged." in plan.reason
    assert re.fullmatch(
        r"Launches 0 \(\w+\) and 1 \(\w+\) stay apart: .*", str(plan).split("\n")[1]
    )


def test_the_manuals_ways_around_three_limits_merge(xp):
    gate = kernel_of(
        "a, b, out",
        "ct.store(out, (i, j), ct.load(a, (i, j), (8, 32)) * ct.load(b, (i, j), (8, 32)))",
    )

    def gated(x, w, t, u, out):
        MATMUL(x, w[:, :45], t, 16, 16, 16)
        MATMUL(x, w[:, 45:], u, 16, 16, 16)
        gate[3, 2](t, u, out)

    def cast_twice(x, w, t, first, second):
        for out in (first, second):
            CAST(x, t)
            MATMUL(t, w, out, 16, 16, 16)

    def expanded(x, row, t, out):
        EXP(xp.broadcast_to(row, SHAPE), t)
        ADD(x, t, out)

    assert fused(gated, "t u", 1e-3, w=(45, 90))[0].dag.keys == [(0, 1, 2)]
    assert len(fused(cast_twice, "t", 1e-4, w=(45, 45))[0].calls) < 3
    assert fused(expanded, "t", row=(1, 45))[0].dag.keys == [(0, 1)]


def test_a_reason_names_what_keeps_a_kernel_from_being_elementwise():
    @gl.kernel
    def clip(x, out, on):
        tile = ct.load(x, (ct.bid(0), 0), (4, 64))
        if on:
            tile = ct.maximum(tile, 0)
        ct.store(out, (ct.bid(0), 0), tile)

    plan, _ = fused(lambda x, t, out: (SOFTMAX(x, t), clip[5](t, out, True)), "t")
    assert "softmax has a reduction or a scan and clip has a branch" in str(plan)


def test_a_result_that_is_given_as_scratch_gets_a_warning():
    with pytest.warns(UserWarning, match=r"Launch 1 \(exp\) writes only to `scratch`") as caught:
        fused(lambda x, t, out: (ADD(x, x, t), EXP(t, out)), "out")
    assert [each.filename for each in caught] == [__file__]


def test_a_launch_that_is_no_tile_kernel_stays(xp):
    a, t = xp.eye(8, dtype="f4")[None] * 4, xp.zeros((1, 8, 8), "f4")
    with gl.Graph.record() as graph:
        CAST(a[0], t[0])
        factor = linalg.cholesky(t, check=False)
    plan = graph.compile(fuse=True, scratch=[t])
    plan.run()
    support.assert_equal(factor, a / 2)
    assert plan.dag.refusals[0].endswith("is not a tile kernel")


def test_an_epilogue_may_not_write_a_factor(xp):
    def launch(a, b, t):
        MATMUL(a, b, t, 16, 16, 16)
        GELU(t, a)

    plan, _ = fused(launch, "t", 1e-4, b=(45, 45))
    assert len(plan.calls) == 2


def test_a_launch_in_between_keeps_its_place(xp):
    def launch(x, t, u, out):
        SOFTMAX(x, t)
        kernel_of("x, out", NEXT_ROW)[19](t, u)
        ADD(t, u, out)

    assert fused(launch, "t u")[0].dag.keys == [0, (1, 2)]


def test_an_integer_that_steers_the_merged_kernel_is_fixed_in_it(xp):
    shifted = kernel_of("x, out, by", "i += by", ROW)

    def launch(x, t, out):
        shifted[19](x, t, 0)
        GELU(t, out)

    [call] = fused(launch, "t")[0].calls
    with pytest.raises(gl.CompileError, match=r"(?s)`by` with the value 0, not 1.*by == 0"):
        call.replace(by=1)()


def test_a_merged_kernel_says_how_other_arguments_differ(xp):
    [call] = fused(norm_chain, "t u", weight=(45,))[0].calls
    for name, kind, words in [
        ("b", (20, 45), r"shape \(19, 45\), not \(20, 45\)\. Record the launches"),
        ("weight", (44,), r"shape \(45,\), not \(44,\)"),
        ("out", "float16", "dtype float32, not float16"),
        ("weight", (45, 1), "ndim 1, not 2"),
    ]:
        with pytest.raises(gl.CompileError, match=f"merged for `{name}` with the {words}"):
            call.replace(**made(**{name: kind}))()


def test_arguments_of_one_name_say_which_launch_they_came_from(xp):
    scale = kernel_of("x, out, by", "ct.store(out, (i, j), by * ct.load(x, (i, j), (8, 32)))")

    def launch(x, a, b, c):
        scale[3, 2](x, a, 2.0)
        SILU(a.reshape(-1), b.reshape(-1))
        scale[3, 2](b, c, 3.0)

    plan, got = fused(launch)
    [call] = plan.calls
    assert (call.args["custom_1_by"], call.args["custom_2_by"]) == (2, 3)
    names = {"x": "x", "custom_1_out": "a", "silu_out": "b", "custom_2_out": "c"}
    assert {array.name for array in call.arrays} == names.keys()
    for name, given in names.items():
        support.assert_equal(call.args[name].reshape(SHAPE), got[given])


def test_tensors_are_fused_and_their_writes_counted(xp):
    torch = pytest.importorskip("torch")
    x, t, u, out = (torch.rand(SHAPE, device="cpu" if xp is np else "cuda") for _ in range(4))
    with gl.Graph.record() as graph:
        norm_chain(x, x, x[0], t, u, out)
    plan = graph.compile(fuse=True, scratch=[t, u])
    versions = out._version, t._version
    plan.run()
    assert len(plan.calls) == 1 and out._version > versions[0] and t._version == versions[1]
    normed = torch.nn.functional.rms_norm(2 * x, (45,), x[0], 1e-5)
    torch.testing.assert_close(out, torch.nn.functional.silu(normed))


def test_a_trace_names_the_merged_launches_and_keeps_no_array():
    plan, got = fused(norm_chain, "t u", weight=(45,))
    plan.run(trace=True)
    trace, out = plan.trace, weakref.ref(got.pop("out"))
    assert list(trace.keys) == [(0, 1, 2)]
    assert pickle.loads(pickle.dumps(trace.dag)).mergers[0].kernels == ("add", "rms_norm", "silu")
    del plan
    gc.collect()
    assert out() is None


# Timing.


def test_a_fusion_is_timed_on_copies_and_dropped_if_it_is_slower(xp, monkeypatch):
    """The CPU is given the GPU's judge. The factor's work is repeated for each tile of the result."""
    monkeypatch.setattr(on_cpu, "fastest", timing.fastest)
    heavy = kernel_of(
        "x, out",
        "v = ct.load(x, (i, j), (16, 64))",
        *["v = ct.sin(v * 3)"] * 12,
        "ct.store(out, (i, j), v)",
    )
    got = made(a=(256, 256), b=(256, 4096 if xp is not np else 512), t=(256, 256))
    got["out"] = xp.zeros_like(got["b"])
    before = {name: wide(array) for name, array in got.items()}
    with gl.Graph.record() as graph:
        heavy[over((16, 64))](got["a"], got["t"])
        gemm.gemm[gemm.tile_count](got["t"], got["b"], got["out"], 32, 16, 32, 2, False)
    [refusal] = graph.compile(fuse=True, scratch=[got["t"]]).dag.refusals
    assert re.fullmatch("that is no faster: .* merged, and .* apart", refusal)
    for name, array in got.items():
        np.testing.assert_array_equal(wide(array), before[name])


@pytest.mark.gpu
def test_a_gpu_has_timed_each_pair():
    plan, _ = fused(
        norm_chain,
        "t u",
        **dict.fromkeys(["x", "residual", "t", "u", "out"], (2**17, 64)),
        weight=(64,),
    )
    verdicts = [*(merger.timed for merger in plan.dag.mergers.values()), *plan.dag.refusals]
    assert verdicts and all(" merged, and " in each for each in verdicts)


def test_the_variants_that_a_gpu_tries_give_the_same_arrays(xp):
    x, out = made(x=(8, 4096), out=(8, 4096)).values()
    call = kernel_of("x, out", ROW.replace("64", "4096"))[8].bind(x, out)
    calls = [call_of(each) for each in timing.variants(stage_of(call))]
    assert len({source(each) for each in calls}) == 3
    for each in calls:
        assert gl.check(each, expect={"out": wide(x).cumsum(1)})


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("for _ in range(ct.load(keys, (0,), ())): v += 1", "how long it loops"),
        ("while ct.sum(v) < ct.load(keys, (0,), ()): v += 1", "how long it loops"),
        ("v = ct.gather(x, ct.load(keys, (0,), (16,)), check_bounds=False)", "unchecked addresses"),
        (
            "v = ct.load(x.slice(0, ct.load(keys, (0,), ()), 16), (0,), (16,))",
            "unchecked addresses",
        ),
    ],
)
def test_a_kernel_that_stale_data_could_derail_is_not_timed(line, why):
    kernel = kernel_of("x, keys", "v = ct.load(x, (0,), (16,))", line, "ct.store(x, (0,), v)")
    call = kernel[1].bind(np.zeros(16, "f4"), np.zeros(16, "i4"))
    with pytest.raises(Unfusable, match=why):
        timing.fastest([stage_of(call)], [call], [call])


# Bad input.


def never_written(x, t, out):
    ADD(x, t, out)


def written_later(x, t, out):
    EXP(t, out)
    EXP(x, t)


def updated_in_place(x, t, out):
    EXP(t, t)


def written_in_part(x, t, out):
    EXP(x[:10], t[:10])
    EXP(t, out)


def written_by_too_few_blocks(x, t, out):
    kernel_of("x, out", ROW)[18](x, t)
    SOFTMAX(t, out)


def read_through_a_view(x, t, out):
    EXP(x[:, :20], t[:, :20])
    EXP(t[:, 20:], out[:, 20:])


def summed_by_atomics(x, t, out):
    kernel_of("x, out", "ct.atomic_add(out, (0, 0), ct.load(x, (i, 0), ()))")[19](x, t)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (never_written, r"Launch 0 \(add\) reads `scratch\[1\]`, as `b`, before .* written it\."),
        (written_later, r"Launch 0 \(exp\) reads `scratch\[1\]`, as `x`"),
        (updated_in_place, r"Launch 0 \(exp\) reads `scratch\[1\]`"),
        (written_in_part, r"Launch 1 \(exp\) reads `scratch\[1\]`.* all of it"),
        (written_by_too_few_blocks, r"Launch 1 \(softmax\) reads `scratch\[1\]`.* all of it"),
        (read_through_a_view, r"Launch 1 \(exp\) reads `scratch\[1\]`"),
        (summed_by_atomics, r"Launch 0 \(custom\) reads `scratch\[1\]`, as `out`"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_scratch_that_is_read_before_it_is_written_is_refused(xp, launch, message, fuse):
    got = made(x=SHAPE, t=SHAPE, out=SHAPE)
    with gl.Graph.record() as graph:
        launch(**got)
    with pytest.raises(gl.GraphError, match=message):
        graph.compile(fuse=fuse, scratch=[xp.zeros(0), got["t"]])


@pytest.mark.parametrize("fuse", [True, False])
def test_scratch_that_no_launch_uses_is_refused(xp, fuse):
    x, out, room = *xp.ones((2, *SHAPE), "float32"), xp.ones((19, 90), "float32")
    t, beside = room[:, :45], room[:, 45:]
    with gl.Graph.record() as graph:
        EXP(x, out)
        EXP(x, t)
        EXP(t, x)
    for unused in (t.copy(), beside):
        with pytest.raises(gl.GraphError, match=r"No launch uses `scratch\[1\]`.*2\[19, 45\]"):
            graph.compile(fuse=fuse, scratch=[t, unused])
    assert (
        len(graph.compile(0, fuse=fuse, scratch=[t]).calls) == 1
    )  # a launch that is left out does


def test_scratch_may_be_written_in_parts_or_hold_several_arrays(xp):
    def halves(x, t, out):
        EXP(x[:10], t[:10])
        EXP(x[10:], t[10:])
        SOFTMAX(t, out)

    def arena(x, room, out):
        EXP(x, room[0])
        SOFTMAX(room[0], room[1])
        GELU(room[1], out)

    assert len(fused(halves, "t")[0].calls) == 3
    [call] = fused(arena, "room", room=(2, *SHAPE))[0].calls
    assert list(call.args) == ["x", "out"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuse": "yes"}, "`fuse` is True or False, not 'yes'"),
        ({"scratch": np.zeros((2, 3))}, r"not a ndarray. Write scratch=\[t\]"),
        ({"scratch": ["t"]}, r"`scratch\[0\]` is a str, not an array"),
    ],
)
def test_bad_options(options, message):
    with gl.Graph.record() as graph:
        support.add_call()()
    with pytest.raises(gl.GraphError, match=message):
        graph.compile(**options)


def test_a_graph_of_functions_is_not_fused():
    with pytest.raises(gl.GraphError, match="`fuse` is for recorded launches"):
        gl.Graph({"x": 1.0}).compile(fuse=True)


@pytest.mark.gpu
def test_scratch_on_another_device_is_refused():
    with gl.Graph.record() as graph:
        support.add_call()()
    with pytest.raises(gl.GraphError, match=r"`scratch\[0\]` is on .*, and the launches are on"):
        graph.compile(fuse=True, scratch=[np.zeros(3)])


def test_empty_graphs_and_empty_launches(xp):
    with gl.Graph.record() as graph:
        pass
    assert graph.compile(fuse=True).calls == []

    def launch(x, t, out):
        EXP(x, t)
        kernel_of("x, out", ROW)[0](t, out)

    assert fused(launch)[0].dag.refusals == ["custom has an empty grid or an empty array"]
