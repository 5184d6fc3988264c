"""The kernels of a backward pass that are written, not derived."""

import inspect
import math
import struct

import cuda.tile as ct

from gpulab.runtime.kernel import Kernel

LANES = 4096


@Kernel
def fill(out: ct.IndexedWithInt64, value: float) -> None:
    tile = ct.full((LANES,), value, ct.float32).astype(out.dtype)
    ct.store(out, (ct.bid(0),), tile, allow_tma=False)


@Kernel
def fill_float64(out: ct.IndexedWithInt64, bits: ct.ScalarInt64) -> None:
    """A float argument has only 32 bits, so the value comes as the integer from `bits_of`."""
    tile = ct.bitcast(ct.full((LANES,), bits, ct.int64), ct.float64)
    ct.store(out, (ct.bid(0),), tile, allow_tma=False)


def bits_of(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def elements(x: ct.Array) -> tuple:
    """The indices of this block's."""
    rest = ct.astype(ct.bid(0), ct.int64) * LANES + ct.arange(LANES, dtype=ct.int64)
    index: tuple = ()
    for axis in ct.static_iter(range(x.ndim - 1, -1, -1)):
        index = (rest % x.shape[axis] if axis else rest, *index)
        rest = rest // x.shape[axis]
    return index


@Kernel
def copy(x: ct.IndexedWithInt64, out: ct.IndexedWithInt64) -> None:
    if x.ndim == 1:
        tile = ct.load(x, (ct.bid(0),), (LANES,), allow_tma=False)
        ct.store(out, (ct.bid(0),), tile.astype(out.dtype), allow_tma=False)
    else:
        index = elements(x)
        ct.scatter(out, index, ct.gather(x, index).astype(out.dtype))


@Kernel
def finite(x: ct.IndexedWithInt64, out: ct.IndexedWithInt64) -> None:
    index = elements(x)
    tile = ct.gather(x, index)
    tile = tile if x.dtype == ct.float64 else tile.astype(ct.float32)
    ct.scatter(out, index, ct.where(ct.abs(tile) < math.inf, tile, 0).astype(out.dtype))


def matrix_tile(x: ct.Array, place: int, index: tuple, shape: tuple, flipped: bool) -> ct.Tile:
    """Of the matrix at `place` in a batch, or of the only one, or of its transpose."""
    zero = ct.PaddingMode.ZERO
    if x.ndim == 2:
        tile = ct.load(x, index, shape, order=(1, 0) if flipped else (0, 1), padding_mode=zero)
    else:
        order = (0, 2, 1) if flipped else (0, 1, 2)
        tile = ct.load(x, (place, *index), (1, *shape), order=order, padding_mode=zero)
    return tile.reshape(shape)


@ct.kernel
def product(
    a: ct.Array,
    b: ct.Array,
    out: ct.Array,
    FLIP_A: ct.Constant[bool],
    FLIP_B: ct.Constant[bool],
    ADD: ct.Constant[bool],
    FACTORS: ct.Constant,
    TM: ct.Constant[int],
    TN: ct.Constant[int],
    TK: ct.Constant[int],
) -> None:
    # Blocks go down bands of 8 rows, so that those which run together share their inputs.
    rows, columns = ct.cdiv(out.shape[-2], TM), ct.cdiv(out.shape[-1], TN)
    band, within = ct.bid(0) // (8 * columns), ct.bid(0) % (8 * columns)
    height = min(8, rows - 8 * band)
    i, j = 8 * band + within % height, within // height
    acc = ct.zeros((TM, TN), ct.float64 if ct.float64 == FACTORS else ct.float32)
    # A batch of products with one result is summed.
    steps, summed = ct.cdiv(a.shape[-2 if FLIP_A else -1], TK), a.ndim > out.ndim
    for step in range(steps * a.shape[0] if summed else steps):
        place, k = (step // steps, step % steps) if summed else (ct.bid(1), step)
        x = matrix_tile(a, place, (i, k), (TM, TK), FLIP_A).astype(FACTORS)
        y = matrix_tile(b, place, (k, j), (TK, TN), FLIP_B).astype(FACTORS)
        acc = ct.mma(x, y, acc)
    if ADD:
        acc += matrix_tile(out, ct.bid(1), (i, j), (TM, TN), False)
    if out.ndim == 2:
        ct.store(out, (i, j), acc.astype(out.dtype))
    else:
        ct.store(out, (ct.bid(1), i, j), acc[None].astype(out.dtype))


_SMALL, _LARGE = Kernel(product), Kernel(product, num_worker_warps=8)


def product_source() -> str:
    return f"{inspect.getsource(matrix_tile)}\n\n{inspect.getsource(_SMALL.function)}"


def product_grid(args: dict) -> tuple[int, ...]:
    *batch, rows, columns = args["out"].shape
    return ct.cdiv(rows, args["TM"]) * ct.cdiv(columns, args["TN"]), *batch


def product_tiles(shape: tuple[int, ...], bits: int, sms: int) -> tuple[Kernel, tuple[int, ...]]:
    """The kernel and its (TM, TN, TK), for a result of this shape and factors of so many bits."""
    if bits == 16 and min(shape[-2:]) > 128 and math.prod(shape) >= sms * 128 * 128:
        return _LARGE, (128, 256, 64)
    return _SMALL, {16: (128, 64, 64), 19: (128, 64, 32)}.get(bits, (64, 64, 16))
