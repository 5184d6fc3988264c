"""A GEMM with a twist: out = gelu(a @ b), with a in fp8 e4m3, b in bf16 and out in bf16."""

import cuda.tile as ct

import gpulab as gl
from gpulab.examples.gemm import ZERO, swizzled, tile_count


def gelu(x: ct.Tile) -> ct.Tile:
    inner = x * (0.79788456 + 0.03567741 * x * x)
    return 0.5 * x * (1 + ct.tanh(inner, rounding_mode=ct.RoundingMode.APPROX))


@gl.kernel(num_worker_warps=8)
def twist(
    a: ct.Array,
    b: ct.Array,
    out: ct.Array,
    TM: ct.Constant[int],
    TN: ct.Constant[int],
    TK: ct.Constant[int],
    GROUP: ct.Constant[int],
) -> None:
    i, j = swizzled(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN), GROUP)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO).astype(ct.bfloat16)
        y = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO)
        acc = ct.mma(x, y, acc)
    ct.store(out, (i, j), gelu(acc).astype(ct.bfloat16))


def bind(a: ct.Array, b: ct.Array, out: ct.Array) -> gl.Call:
    return twist[tile_count].bind(a, b, out, TM=128, TN=256, TK=64, GROUP=8)
