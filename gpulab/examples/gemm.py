"""out = a @ b, accumulated in float32."""

import cuda.tile as ct

import gpulab as gl
from gpulab.runtime.describing import device_of

ZERO = ct.PaddingMode.ZERO


def swizzled(tile: int, rows: int, columns: int, group: int) -> tuple[int, int]:
    """Walks the tiles in bands of `group` rows, so that blocks which run together share inputs."""
    first = tile // (group * columns) * group
    height = min(group, rows - first)
    place = tile % (group * columns)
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
    STAY: ct.Constant[bool] = True,
) -> None:
    rows, columns = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN)

    def compute(tile: int) -> None:
        i, j = swizzled(tile, rows, columns, GROUP)
        acc = ct.zeros((TM, TN), ct.float32)
        for k in range(ct.cdiv(a.shape[1], TK)):
            x = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO)
            y = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO)
            acc = ct.mma(x, y, acc)
        ct.store(out, (i, j), acc.astype(out.dtype))

    if STAY:  # A block takes many tiles, so it loads the next while it stores the last.
        for tile in range(ct.bid(0), rows * columns, ct.num_blocks(0)):
            compute(tile)
    else:  # That loop costs a small product more than it saves.
        compute(ct.bid(0))


def tile_count(args: dict) -> int:
    rows, columns = args["out"].shape
    return ct.cdiv(rows, args["TM"]) * ct.cdiv(columns, args["TN"])


def grid(args: dict) -> int:
    """As many blocks as the GPU holds at once: an SM has room for a 128 × 256 accumulator."""
    sms = getattr(device_of(args["out"]), "sms", None)
    if not (sms and args.get("STAY", True)):
        return tile_count(args)
    return min(tile_count(args), sms * 128 * 256 // (args["TM"] * args["TN"]))


def bind(a: ct.Array, b: ct.Array, out: ct.Array) -> gl.Call:
    # Two SMs share each tile, and load its inputs once.
    call = gemm[grid].bind(a, b, out, TM=256, TN=256, TK=64, GROUP=8)
    return call.replace(num_ctas=2, num_worker_warps=8)
