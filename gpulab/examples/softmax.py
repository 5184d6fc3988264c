"""The softmax of each row. A block holds a whole row, so the row is read once."""

import cuda.tile as ct

import gpulab as gl


@gl.kernel
def softmax(x: ct.Array, out: ct.Array, N: ct.Constant[int]) -> None:
    index = (ct.bid(0), 0)
    # Plain loads go straight to registers. TMA would stage the row in shared memory.
    row = ct.load(x, index, (1, N), padding_mode=ct.PaddingMode.NEG_INF, allow_tma=False)
    row = row.astype(ct.float32)
    e = ct.exp(row - ct.max(row))
    ct.store(out, index, (e * (1 / ct.sum(e))).astype(out.dtype), allow_tma=False)


def row_tile(length: int) -> int:
    """The smallest power of two that holds a row."""
    return 1 << max(length - 1, 0).bit_length()


def bind(x: ct.Array, out: ct.Array) -> gl.Call:
    return softmax[x.shape[0]].bind(x, out, N=row_tile(x.shape[1]))
