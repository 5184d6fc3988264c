"""Kernels as a newcomer first writes them: small tiles, no hints, and a grid of plain numbers."""

import cuda.tile as ct

import gpulab as gl

ZERO = ct.PaddingMode.ZERO
ROWS, COLUMNS = 16384, 4096


def normal(*shape, dtype="float32"):
    return gl.asarray(gl.xp.random.default_rng(sum(shape)).standard_normal(shape, "f4"), dtype)


@gl.kernel
def gemm(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO)
        y = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO)
        acc = ct.mma(x, y, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def gemm_call(m, n, k):
    a, b, out = (normal(*shape, dtype="bfloat16") for shape in [(m, k), (k, n), (m, n)])
    return gemm[ct.cdiv(m, 32), ct.cdiv(n, 32)].bind(a, b, out, TM=32, TN=32, TK=32)


@gl.kernel
def softmax(x, out, TM: ct.Constant[int], N: ct.Constant[int]):
    rows = ct.load(x, (ct.bid(0), 0), (TM, N), padding_mode=ct.PaddingMode.NEG_INF)
    e = ct.exp(rows - ct.max(rows, 1, keepdims=True))
    ct.store(out, (ct.bid(0), 0), e / ct.sum(e, 1, keepdims=True))


def softmax_call():
    x, out = normal(ROWS, COLUMNS), normal(ROWS, COLUMNS)
    return softmax[ROWS // 4].bind(x, out, TM=4, N=COLUMNS)


@gl.kernel
def layer_norm(x, weight, bias, out, eps, T: ct.Constant[int]):
    row, n = ct.bid(0), x.shape[1]
    total, squares = ct.zeros((1, T), ct.float32), ct.zeros((1, T), ct.float32)
    for j in range(ct.cdiv(n, T)):
        t = ct.load(x, (row, j), (1, T), padding_mode=ZERO)
        total, squares = total + t, squares + t * t
    mean = ct.sum(total) / n
    scale = ct.rsqrt(ct.sum(squares) / n - mean * mean + eps)
    for j in range(ct.cdiv(n, T)):
        t = (ct.load(x, (row, j), (1, T)) - mean) * scale
        ct.store(out, (row, j), t * ct.load(weight, (j,), (T,)) + ct.load(bias, (j,), (T,)))


def layer_norm_call():
    x, out = normal(ROWS, COLUMNS), normal(ROWS, COLUMNS)
    return layer_norm[ROWS].bind(x, normal(COLUMNS), normal(COLUMNS), out, 1e-5, T=32)


@gl.kernel
def transpose(x, out, TM: ct.Constant[int], TN: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    ct.store(out, (j, i), ct.transpose(ct.load(x, (i, j), (TM, TN))))


def transpose_call():
    x, out = normal(ROWS, COLUMNS), normal(COLUMNS, ROWS)
    return transpose[ROWS // 32, COLUMNS // 32].bind(x, out, TM=32, TN=32)


@gl.kernel
def stencil(x, out, rate, TM: ct.Constant[int], TN: ct.Constant[int]):
    i = ct.bid(0) * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    j = ct.bid(1) * TN + ct.arange(TN, dtype=ct.int32)[None, :]
    centre = ct.gather(x, (i, j))
    around = ct.gather(x, (i - 1, j)) + ct.gather(x, (i + 1, j))
    around += ct.gather(x, (i, j - 1)) + ct.gather(x, (i, j + 1))
    ct.scatter(out, (i, j), centre + rate * (around - 4 * centre))


def stencil_call():
    x, out = normal(ROWS, COLUMNS), normal(ROWS, COLUMNS)
    return stencil[ROWS // 32, COLUMNS // 32].bind(x, out, 0.2, TM=32, TN=32)


@gl.kernel
def sliced_stencil(x, out, rate, TM: ct.Constant[int], TN: ct.Constant[int]):
    index, (m, n) = (ct.bid(0), ct.bid(1)), out.shape

    def shifted(down, right):
        return ct.load(x.slice(0, down, down + m).slice(1, right, right + n), index, (TM, TN))

    centre = shifted(1, 1)
    around = shifted(0, 1) + shifted(2, 1) + shifted(1, 0) + shifted(1, 2)
    ct.store(out, index, centre + rate * (around - 4 * centre))


def sliced_stencil_call():
    x, out = normal(ROWS + 2, COLUMNS + 2), normal(ROWS, COLUMNS)
    return sliced_stencil[ROWS // 32, COLUMNS // 32].bind(x, out, 0.2, TM=32, TN=32)
