"""`gl.grad` of the kernels that models use, at ragged sizes, against PyTorch in float64."""

import math

import cuda.tile as ct
import numpy as np
import pytest
from support import ZERO, cover_2d, define, matmul, normal, wide

import gpulab as gl
from gpulab.examples import attention, gemm, layer_norm, softmax, twist

torch = pytest.importorskip("torch")
F = torch.nn.functional
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def arrays(dtype, *shapes):
    return [gl.asarray(normal(*shape, seed=i), dtype) for i, shape in enumerate(shapes)]


def assert_matches(call, reference, wrt, dtype):
    """To a share of each gradient's largest element. Returns the calls of the backward pass."""
    out = call.args["out"]
    seed = gl.asarray(normal(*out.shape, seed=9), out.dtype.name)
    tensors = [torch.tensor(wide(call.args[name]), requires_grad=True) for name in wrt]
    reference(*tensors).backward(torch.tensor(wide(seed)))
    back = gl.grad(call, wrt)
    for (name, found), tensor in zip(back({"out": seed}).items(), tensors, strict=True):
        given, expected = call.args[name].dtype, tensor.grad.numpy()
        assert found.dtype == (given if given.itemsize > 1 else np.float32)
        allowed = TOLERANCES[dtype] * abs(expected).max()
        np.testing.assert_allclose(wide(found), expected, rtol=0, atol=allowed, err_msg=name)
    return back.calls({"out": seed})


def names(calls):
    return [call.kernel.__name__ for call in calls]


@gl.kernel
def rms(x, w, out, N: ct.Constant[int]):
    row = ct.load(x, (ct.bid(0), 0), (1, N), padding_mode=ZERO).astype(ct.float32)
    scale = ct.rsqrt(ct.sum(row * row) / x.shape[1] + 1e-6)
    ct.store(out, (ct.bid(0), 0), (row * scale * ct.load(w, (0,), (N,))).astype(out.dtype))


@gl.kernel
def cross_entropy(logits, labels, out, T: ct.Constant[int]):
    i, peak, total = ct.bid(0), ct.float32(-math.inf), ct.float32(0)
    for j in range(ct.cdiv(logits.shape[1], T)):
        part = ct.load(logits, (i, j), (1, T), padding_mode=ct.PaddingMode.NEG_INF)
        higher = ct.maximum(peak, ct.max(part))
        total = total * ct.exp(peak - higher) + ct.sum(ct.exp(part - higher))
        peak = higher
    label = ct.load(labels, (i,), ())
    loss = 0.0 if label < 0 else peak + ct.log(total) - ct.gather(logits, (i, label))
    ct.store(out, (i,), loss)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rms_norm(xp, dtype):
    call = rms[1700].bind(*arrays(dtype, (1700, 100), (100,), (1700, 100)), N=128)
    calls = assert_matches(call, lambda x, w: F.rms_norm(x, (100,), w, 1e-6), ["x", "w"], dtype)
    assert names(calls) == ["fill", "rms_backward", *["copy"] * (dtype == "bfloat16")]
    # Its blocks store to `d_x`, take several rows, and add to `d_w` once.
    source = gl.grad(call).source
    assert "\n        ct.store(d_x," in source and "\n    ct.atomic_add(d_w," in source
    assert source.count("atomic") == 1 and calls[1].grid[0] < 1700


def test_layer_norm(xp):
    call = layer_norm.bind(*arrays("float32", (37, 100), (100,), (100,), (37, 100)))
    reference = lambda x, w, b: F.layer_norm(x, (100,), w, b)
    assert_matches(call, reference, ["x", "weight", "bias"], "float32")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_softmax(xp, dtype):
    call = softmax.bind(*arrays(dtype, (37, 100), (37, 100)))
    calls = assert_matches(call, lambda x: x.softmax(1), ["x"], dtype)
    assert names(calls) == ["softmax_backward"] and "atomic" not in gl.grad(call).source


def test_cross_entropy(xp):
    labels = np.array([3, 0, -100, 149, 77])
    logits, out = arrays("float32", (5, 150), (5,))
    call = cross_entropy[5].bind(logits, gl.asarray(labels, "int32"), out, T=64)
    reference = lambda x: F.cross_entropy(x, torch.tensor(labels), reduction="none")
    assert_matches(call, reference, ["logits"], "float32")


def test_the_twist(xp):
    [a], (b, out) = arrays("float8_e4m3fn", (150, 70)), arrays("bfloat16", (70, 300), (150, 300))
    reference = lambda a, b: F.gelu(a @ b, approximate="tanh")
    calls = assert_matches(twist.bind(a, b, out), reference, ["a", "b"], "bfloat16")
    assert names(calls) == ["twist_backward", "product", "product"]
    assert gl.grad(twist.bind(a, b, out)).saved_bytes == out.nbytes


def test_a_bias_beside_a_product_needs_no_loop_over_blocks(xp):
    @gl.kernel
    def linear(a, b, bias, out):
        i, j, acc = ct.bid(0), ct.bid(1), ct.zeros((32, 32), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 16)):
            x = ct.load(a, (i, k), (32, 16), padding_mode=ZERO)
            acc = ct.mma(x, ct.load(b, (k, j), (16, 32), padding_mode=ZERO), acc)
        ct.store(out, (i, j), ct.sin(acc + ct.load(bias, (j,), (32,), padding_mode=ZERO)))

    call = linear[3, 2].bind(*arrays("float32", (70, 20), (20, 50), (50,), (70, 50)))
    reference = lambda a, b, bias: torch.sin(a @ b + bias)
    calls = assert_matches(call, reference, ["a", "b", "bias"], "float32")
    assert names(calls) == ["fill", "linear_backward", "product", "product"]
    assert "blocks" not in calls[1].args


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_causal_attention(xp, dtype):
    call = attention.bind(*arrays(dtype, *[(3, 77, 24)] * 4)).replace(TQ=32, TK=16)
    reference = lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)
    assert_matches(call, reference, ["q", "k", "v"], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_gemm_becomes_two_products(xp, dtype):
    call = gemm.bind(*arrays(dtype, (300, 70), (70, 150), (300, 150)))
    calls = assert_matches(call, torch.matmul, ["a", "b"], dtype)
    assert names(calls) == ["product", "product"]
    assert all(gl.check(each).ok for each in calls)


def test_a_grid_that_leaves_tiles_out_keeps_its_own_backward(xp):
    call = matmul[1, 2].bind(*arrays("float32", (40, 24), (24, 20), (40, 20)), 16, 16, 16)
    reference = lambda a, b: F.pad((a @ b)[:16], (0, 0, 0, 24))
    assert "product" not in names(assert_matches(call, reference, ["a", "b"], "float32"))


def test_the_gradient_of_one_factor_takes_one_product(xp):
    call = matmul[cover_2d].bind(*arrays("float32", (40, 24), (24, 20), (40, 20)), 16, 16, 16)
    a = torch.tensor(wide(call.args["a"]))
    assert names(assert_matches(call, a.matmul, ["b"], "float32")) == ["product"]


def test_a_product_of_an_array_with_itself(xp):
    @gl.kernel
    def gram(a, out):
        i, j, acc = ct.bid(0), ct.bid(1), ct.zeros((16, 16), ct.float64)
        for k in range(ct.cdiv(a.shape[0], 8)):
            x = ct.load(a, (k, i), (8, 16), padding_mode=ZERO).transpose()
            acc = ct.mma(x, ct.load(a, (k, j), (8, 16), padding_mode=ZERO), acc)
        ct.store(out, (i, j), acc + ct.load(a, (i, j), (16, 16), padding_mode=ZERO))

    call = gram[2, 2].bind(*arrays("float64", (37, 20), (20, 20)))
    assert (
        names(assert_matches(call, lambda a: a.T @ a + a[:20], ["a"], "float64"))[-1] == "product"
    )


def test_a_batch_of_products_with_a_transposed_factor(xp):
    @gl.kernel
    def scores(a, b, out):
        h, i, j, acc = ct.bid(2), ct.bid(0), ct.bid(1), ct.zeros((16, 16), ct.float32)
        for k in range(ct.cdiv(a.shape[2], 8)):
            x = ct.load(a, (h, i, k), (1, 16, 8), padding_mode=ZERO).reshape((16, 8))
            y = ct.load(b, (h, k, j), (1, 8, 16), order=(0, 2, 1), padding_mode=ZERO)
            acc = ct.mma(x, y.reshape((8, 16)), acc)
        ct.store(out, (h, i, j), acc[None])

    call = scores[2, 3, 3].bind(*arrays("float32", (3, 20, 13), (3, 35, 13), (3, 20, 35)))
    calls = assert_matches(call, lambda a, b: a @ b.mT, ["a", "b"], "float32")
    assert names(calls) == ["product", "product"]


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        ("acc = ct.mma(x, y, acc)", "float32"),
        ("acc += x @ y", "bfloat16"),
        ("acc = ct.mma(x, y, ct.zeros((16, 16), ct.float32)) + acc", "float16"),
    ],
)
def test_a_linear_layer_on_a_batch_in_each_spelling(xp, step, dtype):
    source = f"""
        @gl.kernel
        def linear(a, b, out):
            h, i, j, acc = ct.bid(2), ct.bid(0), ct.bid(1), ct.zeros((16, 16), ct.float32)
            for k in range(ct.cdiv(a.shape[2], 8)):
                x = ct.load(a, (h, i, k), (1, 16, 8), padding_mode=ZERO).reshape((16, 8))
                y = ct.load(b, (j, k), (16, 8), padding_mode=ZERO).transpose()
                {step}
            ct.store(out, (h, i, j), acc[None].astype(out.dtype))
    """
    given = arrays(dtype, (3, 70, 13), (35, 13), (3, 70, 35))
    call = define(source, ZERO=ZERO)["linear"][5, 3, 3].bind(*given)
    assert names(assert_matches(call, F.linear, ["a", "b"], dtype)) == ["product", "product"]


@pytest.mark.parametrize("inner", [32, 16], ids=["whole", "in part"])
@pytest.mark.parametrize(
    "store",
    [
        "ct.store(out, (0, 0), ct.where(rows < 10, acc, 0.0))",
        "ct.scatter(out, (rows, rows.transpose()), acc, mask=rows < 10)",
    ],
)
def test_masked_rows_of_a_product_may_hold_nan(xp, store, inner):
    source = f"""
        @gl.kernel
        def kernel(a, b, out):
            acc, rows = ct.zeros((16, 16), ct.float32), ct.arange(16, dtype=ct.int32)[:, None]
            for k in range({inner} // 8):
                acc = ct.mma(ct.load(a, (0, k), (16, 8)), ct.load(b, (k, 0), (8, 16)), acc)
            {store}
    """
    a, b, out = arrays("float32", (16, 32), (32, 16), (16, 16))
    a[10:] = np.nan
    call = define(source)["kernel"][1].bind(a, b, out)
    reference = lambda a, b: F.pad(a[:10, :inner] @ b[:inner], (0, 0, 0, 6))
    calls = assert_matches(call, reference, ["a", "b"], "float32")
    assert ("product" in names(calls)) == (inner == 32)
    if inner == 32:  # a factor is copied without its NaNs, for the other's gradient
        assert gl.grad(call).saved_bytes - gl.grad(call, "a").saved_bytes == a.nbytes


def test_a_float16_gradient_is_summed_in_float32(xp):
    ones = gl.asarray(np.ones((5000, 4)), "float16")  # in float16, 2048 + 1 is 2048
    back = gl.grad(rms[5000].bind(ones, ones[0].copy(), ones.copy(), N=4), "w")
    np.testing.assert_array_equal(wide(back({"out": 1})["w"]), 5000)


def test_a_product_with_scales():
    @gl.kernel
    def scaled(a, a_scale, b, b_scale, out):
        x, y = ct.load(a, (0, 0), (4, 64)), ct.load(b, (0, 0), (64, 8))
        s, t = ct.load(a_scale, (0, 0), (4, 2)), ct.load(b_scale, (0, 0), (2, 8))
        ct.store(out, (0, 0), ct.mma_scaled(x, s, y, t, ct.zeros((4, 8), ct.float32)))

    a, b = arrays("float8_e4m3fn", (4, 64), (64, 8))
    s, t = (gl.asarray(2 ** np.rint(normal(*n)), "float8_e8m0fnu") for n in ((4, 2), (2, 8)))
    call = scaled[1].bind(a, s, b, t, np.zeros((4, 8), "f4"))
    reference = lambda a, s, b, t: (
        (a * s.repeat_interleave(32, 1)) @ (b * t.repeat_interleave(32, 0))
    )
    assert_matches(call, reference, ["a", "a_scale", "b", "b_scale"], "float16")
