"""Counts integers. Values outside the bins are left out."""

import cuda.tile as ct

import gpulab as gl


@gl.kernel
def histogram(x: ct.Array, counts: ct.Array, T: ct.Constant[int]) -> None:
    # Blocks add to different rows of `counts`, so that fewer of them wait on one address.
    row = ct.bid(0) % counts.shape[0]
    values = ct.gather(x, ct.bid(0) * T + ct.arange(T, dtype=ct.int32), padding_value=-1)
    ct.atomic_add(counts, (row, values), 1, memory_order=ct.MemoryOrder.RELAXED)


def bind(x: ct.Array, counts: ct.Array) -> gl.Call:
    """`counts` is (copies, bins) and starts at zero. The histogram is `counts.sum(0)`."""
    return histogram[lambda args: ct.cdiv(x.shape[0], args["T"])].bind(x, counts, T=1024)
