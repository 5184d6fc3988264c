"""Causal attention with a running softmax. The arrays are (heads, positions, features)."""

import math

import cuda.tile as ct

import gpulab as gl
from gpulab.examples.gemm import swizzled
from gpulab.examples.softmax import row_tile

ZERO = ct.PaddingMode.ZERO
HEADS_AT_ONCE = 4


@gl.kernel
def attention(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    out: ct.Array,
    scale: float,
    D: ct.Constant[int],
    TQ: ct.Constant[int],
    TK: ct.Constant[int],
) -> None:
    # The last queries have the most keys to see, so they start first, for a few heads at a time.
    # Then no long block is left for the end, and those heads' keys stay in the cache.
    count = ct.cdiv(q.shape[1], TQ)
    head, place = swizzled(ct.bid(0), q.shape[0], count, HEADS_AT_ONCE)
    i = count - 1 - place
    queries = ct.load(q, (head, i, 0), (1, TQ, D), padding_mode=ZERO).reshape((TQ, D))
    rows = i * TQ + ct.arange(TQ, dtype=ct.int32)[:, None]
    peak = ct.full((TQ, 1), -math.inf, ct.float32)
    total = ct.zeros((TQ, 1), ct.float32)
    acc = ct.zeros((TQ, D), ct.float32)
    unmasked = i * TQ // TK
    for j in range(ct.cdiv(min((i + 1) * TQ, k.shape[1]), TK)):
        keys = ct.load(k, (head, 0, j), (1, D, TK), order=(0, 2, 1), padding_mode=ZERO)
        scores = ct.mma(queries, keys.reshape((D, TK)), ct.zeros((TQ, TK), ct.float32))
        if j >= unmasked:
            scores = ct.where(j * TK + ct.arange(TK, dtype=ct.int32) <= rows, scores, -math.inf)
        new_peak = ct.maximum(peak, ct.max(scores, 1, keepdims=True) * scale)
        weights = ct.exp2(scores * scale - new_peak, flush_to_zero=True)
        decay = ct.exp2(peak - new_peak, flush_to_zero=True)
        total = total * decay + ct.sum(weights, 1, keepdims=True)
        values = ct.load(v, (head, j, 0), (1, TK, D), padding_mode=ZERO).reshape((TK, D))
        acc = ct.mma(weights.astype(v.dtype), values, acc * decay)
        peak = new_peak
    share = ct.truediv(1.0, total, flush_to_zero=True, rounding_mode=ct.RoundingMode.APPROX)
    ct.store(out, (head, i, 0), (acc * share).reshape((1, TQ, D)).astype(out.dtype))


def grid(args: dict) -> int:
    heads, positions, _ = args["q"].shape
    return ct.cdiv(positions, args["TQ"]) * heads


def bind(q: ct.Array, k: ct.Array, v: ct.Array, out: ct.Array) -> gl.Call:
    if k.shape[1] < q.shape[1]:  # only the causal mask keeps the keys' padding out of the softmax
        raise gl.LaunchError(
            f"There are {q.shape[1]} queries and only {k.shape[1]} keys. Each query needs its own key."
        )
    scale = math.log2(math.e) / math.sqrt(q.shape[2])  # for exp2
    call = attention[grid].bind(q, k, v, out, scale, D=row_tile(q.shape[2]), TQ=128, TK=128)
    return call.replace(num_worker_warps=8)
