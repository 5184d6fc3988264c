"""out = a @ b, accumulated in float32."""

import cuda.tile as ct

import gpulab as gl

ZERO = ct.PaddingMode.ZERO


def swizzled(rows: int, columns: int, group: int) -> tuple[int, int]:
    """Walks the tiles in bands of `group` rows, so that blocks which run together share inputs."""
    first = ct.bid(0) // (group * columns) * group
    height = min(group, rows - first)
    place = ct.bid(0) % (group * columns)
    return first + place % height, place // height


@gl.kernel
def gemm(
    a: ct.Array,
    b: ct.Array,
    out: ct.Array,
    TM: ct.Constant[int],
    TN: ct.Constant[int],
    TK: ct.Constant[int],
    GROUP: ct.Constant[int],
) -> None:
    i, j = swizzled(ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN), GROUP)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO)
        y = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO)
        acc = ct.mma(x, y, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def grid(args: dict) -> int:
    rows, columns = args["out"].shape
    return ct.cdiv(rows, args["TM"]) * ct.cdiv(columns, args["TN"])


def bind(a: ct.Array, b: ct.Array, out: ct.Array) -> gl.Call:
    return gemm[grid].bind(a, b, out, TM=128, TN=256, TK=64, GROUP=8).replace(num_worker_warps=8)
