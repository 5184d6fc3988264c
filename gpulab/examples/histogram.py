"""Counts integers. Values outside the bins are left out."""

import cuda.tile as ct

import gpulab as gl

RELAXED = ct.MemoryOrder.RELAXED
EACH_BYTE = 0x01010101
PARTS = 4  # of a tile, counted side by side, since the tensor cores want 64 rows
TURNS = 64  # tiles for each block


@gl.kernel
def histogram(x: ct.Array, counts: ct.Array, T: ct.Constant[int]) -> None:
    """For any number of bins, with one atomic for each value."""
    # Blocks add to different rows of `counts`, so that fewer of them wait on one address.
    row = ct.bid(0) % counts.shape[0]
    places = ct.bid(0) * T + ct.arange(T, dtype=ct.int32)
    wide = ct.int64 if ct.static_eval(x.dtype.bitwidth > 32) else ct.int32
    values = ct.where(places < x.shape[0], ct.gather(x, places).astype(wide), -1)
    ct.atomic_add(counts, (row, values), 1, memory_order=RELAXED)


def one_hot(digits: ct.Tile) -> ct.Tile:
    """Row PARTS * k + p has 32 where part p of the digits is k, and else 0. They are 0 to 16."""
    words = ct.unpack_from_bytes(digits.astype(ct.uint8), ct.int32)  # four are compared at once
    differences = words[None, :] ^ ct.arange(16, dtype=ct.int32)[:, None] * EACH_BYTE
    equal = (32 * EACH_BYTE - differences) & 32 * EACH_BYTE
    return ct.bitcast(ct.pack_to_bytes(equal), ct.int8).reshape((16 * PARTS, -1))


@gl.kernel(occupancy=4)
def byte_histogram(x: ct.Array, counts: ct.Array, T: ct.Constant[int]) -> None:
    """For up to 256 bins. The product of the one-hot high and low digits is a table of counts."""
    unsigned = ct.uint64 if ct.static_eval(x.dtype.bitwidth > 32) else ct.uint32
    table = ct.zeros((16 * PARTS, 16 * PARTS), ct.int32)
    for tile in range(ct.bid(0), ct.cdiv(x.shape[0], T), ct.num_blocks(0)):
        values = ct.load(x, (tile,), (T,), padding_mode=ct.PaddingMode.ZERO, allow_tma=False)
        high = ct.minimum(values.astype(unsigned) >> 4, 16)  # a negative value is then large too
        left = x.shape[0] - tile * T
        if left < T:
            high = ct.where(ct.arange(T, dtype=ct.int32) < left, high, 16)
        table = ct.mma(one_hot(high), one_hot(values & 15).transpose(), table)
    part = ct.arange(PARTS, dtype=ct.int32)
    pairs = (table // 32**2).reshape((16, PARTS, 16, PARTS))
    found = ct.sum(ct.where(part[:, None, None] == part, pairs, 0), (1, 3)).reshape((256,))
    place = ct.bid(0) % counts.shape[0], ct.arange(256, dtype=ct.int32)
    ct.atomic_add(counts, place, found.astype(counts.dtype), memory_order=RELAXED)


def bind(x: ct.Array, counts: ct.Array) -> gl.Call:
    """`counts` is (copies, bins) and starts at zero. The histogram is `counts.sum(0)`."""
    if counts.shape[1] > 256:
        return histogram[lambda args: ct.cdiv(x.shape[0], args["T"])].bind(x, counts, T=1024)
    grid = lambda args: ct.cdiv(x.shape[0], args["T"] * TURNS)
    return byte_histogram[grid].bind(x, counts, T=1024)
