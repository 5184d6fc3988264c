"""Each example is right on ragged shapes, and has no finding."""

import numpy as np
import pytest
from support import normal, wide

import gpulab as gl
from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, stencil, twist


def assert_clean(call, **expect):
    report = gl.check(call, expect=expect)
    assert report.ok, report


def bf16(*shape, seed=0):
    return gl.asarray(normal(*shape, seed=seed), "bfloat16")


def softmax_of(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_gemm(xp):
    a, b = bf16(300, 136), bf16(136, 520, seed=1)
    assert_clean(gemm.bind(a, b, bf16(300, 520)), out=wide(a) @ wide(b))


def test_twist(xp):
    a, b = gl.asarray(normal(300, 144), "float8_e4m3fn"), bf16(144, 520, seed=1)
    x = wide(a) @ wide(b)
    gelu = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert_clean(twist.bind(a, b, bf16(300, 520)), out=gelu)


def test_softmax(xp):
    x = gl.asarray(30 * normal(7, 1000))
    assert_clean(softmax.bind(x, 0 * x), out=softmax_of(wide(x)))


def test_layer_norm(xp):
    x, (weight, bias) = gl.asarray(5 + normal(7, 1000)), gl.asarray(normal(2, 1000))
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * wide(weight) + wide(bias)
    assert_clean(layer_norm.bind(x, weight, bias, 0 * x), out=expected)


def test_attention_refuses_fewer_keys_than_queries():
    q, k = np.zeros((1, 40, 16), "f2"), np.zeros((1, 20, 16), "f2")
    with pytest.raises(gl.LaunchError, match="40 queries and only 20 keys"):
        attention.bind(q, k, k, q.copy())


@pytest.mark.parametrize("tiles", [{}, {"TQ": 64, "TK": 32}, {"TQ": 64, "TK": 128}])
def test_attention(xp, tiles):
    q, k, v, out = (bf16(3, 200, 48, seed=seed) for seed in range(4))
    scores = np.where(np.tri(200), wide(q) @ wide(k).swapaxes(1, 2) / 48**0.5, -np.inf)
    assert_clean(attention.bind(q, k, v, out).replace(**tiles), out=softmax_of(scores) @ wide(v))


def test_stencil(xp):
    x = normal(21, 300)
    around = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    call = stencil.bind(gl.asarray(x), xp.zeros((19, 298), "f4"))
    assert_clean(call, out=0.2 * (x[1:-1, 1:-1] + wide(around)))


@pytest.mark.parametrize(
    ("dtype", "bins"),
    [("i4", 16), ("i4", 256), ("i8", 200), ("u1", 256), ("i1", 256)]
    + [(dtype, 300) for dtype in ("i4", "u1", "u2", "u8")],
)
def test_histogram(xp, dtype, bins):
    x = np.random.default_rng(0).integers(-30, 320, 70_001)
    x[::7] += 2**32  # whose low bits are those of a bin
    x, counts = x.astype(dtype), xp.zeros((3, bins), "i4")
    call = histogram.bind(gl.asarray(x), counts)
    assert_clean(call)
    call()
    assert counts.sum(0).tolist() == [(x.astype("i8") == value).sum() for value in range(bins)]
