"""Normalises each row, then scales and shifts it."""

import cuda.tile as ct

import gpulab as gl
from gpulab.examples.softmax import row_tile


def load_row(array: ct.Array, index: tuple, shape: tuple) -> ct.Tile:
    row = ct.load(array, index, shape, padding_mode=ct.PaddingMode.ZERO, allow_tma=False)
    return row.astype(ct.float32)


@gl.kernel
def layer_norm(
    x: ct.Array, weight: ct.Array, bias: ct.Array, out: ct.Array, eps: float, N: ct.Constant[int]
) -> None:
    index, length = (ct.bid(0), 0), x.shape[1]
    row = load_row(x, index, (1, N))
    centred = ct.where(ct.arange(N, dtype=ct.int32) < length, row - ct.sum(row) / length, 0.0)
    scaled = centred * ct.rsqrt(ct.sum(centred * centred) / length + eps)
    result = scaled * load_row(weight, (0,), (N,)) + load_row(bias, (0,), (N,))
    ct.store(out, index, result.astype(out.dtype), allow_tma=False)


def bind(
    x: ct.Array, weight: ct.Array, bias: ct.Array, out: ct.Array, eps: float = 1e-5
) -> gl.Call:
    return layer_norm[x.shape[0]].bind(x, weight, bias, out, eps, N=row_tile(x.shape[1]))
