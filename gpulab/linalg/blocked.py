"""The right-looking blocked algorithm, as recorded launches on views of one matrix."""

from typing import TYPE_CHECKING, Any

import cuda.tile as ct

from gpulab.errors import LaunchError
from gpulab.frontend.integers import is_integer
from gpulab.graphs.launches.recording import MAX_LAUNCHES
from gpulab.linalg.batched import refuse_gradient, require_matrices
from gpulab.linalg.tiles import tile_cholesky
from gpulab.runtime.describing import describe, is_array
from gpulab.runtime.kernel import kernel

if TYPE_CHECKING:
    from gpulab.graphs.graph import Graph

ZERO = ct.PaddingMode.ZERO
MAX_BLOCK = 256
_STRIP, _PATCH = 32, 64  # what one thread block takes of a solve's rows, and of an update


@kernel
def factor(diagonal: ct.Array, T: ct.Constant[int]) -> None:
    rows = ct.arange(T, dtype=ct.int32).reshape((T, 1))
    beyond = (rows == rows.transpose()) & (rows >= diagonal.shape[0])
    padded = ct.where(beyond, 1, ct.load(diagonal, (0, 0), (T, T), padding_mode=ZERO))
    ct.store(diagonal, (0, 0), tile_cholesky(padded))


@kernel
def solve(diagonal: ct.Array, below: ct.Array, mirror: ct.Array, T: ct.Constant[int]) -> None:
    strip = ct.load(below, (ct.bid(0), 0), (_STRIP, T), padding_mode=ZERO)
    columns = ct.arange(T, dtype=ct.int32)
    for j in range(diagonal.shape[0]):
        known = ct.sum(ct.where(columns == j, strip, 0), 1, keepdims=True)
        known = known / ct.gather(diagonal, (j, j))
        rest = strip - known * ct.gather(diagonal, (columns, j))
        strip = ct.where(columns > j, rest, ct.where(columns == j, known, strip))
    ct.store(below, (ct.bid(0), 0), strip)
    ct.store(mirror, (0, ct.bid(0)), ct.zeros((T, _STRIP), mirror.dtype))


@kernel
def update(left: ct.Array, right: ct.Array, target: ct.Array) -> None:
    i, j = ct.bid(0), ct.bid(1)
    product = ct.zeros((_PATCH, _PATCH), target.dtype)
    for k in range(ct.cdiv(left.shape[1], _STRIP)):
        x = ct.load(left, (i, k), (_PATCH, _STRIP), padding_mode=ZERO)
        y = ct.load(right, (j, k), (_PATCH, _STRIP), padding_mode=ZERO)
        product = ct.mma(x, y.transpose(), product)
    old = ct.load(target, (i, j), (_PATCH, _PATCH), padding_mode=ZERO)
    ct.store(target, (i, j), old - product)


def cholesky_graph(a: Any, *, block: int = 128) -> "Graph":
    """Launches that overwrite a matrix with its lower factor, once they are compiled and run.

    Args:
        a: One float32 or float64 matrix. If it isn't positive definite, the factor holds NaN from
            that pivot on.
        block: The side of the blocks that it is cut into, from 1 to 256. It needn't divide `a`'s.

    Returns:
        A `gl.Graph` of recorded launches.

    Example:
        >>> from gpulab import linalg
        >>> a = gl.asarray([[4.0, 2.0], [2.0, 10.0]])
        >>> linalg.cholesky_graph(a).compile().run()
        >>> a.round(6).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    from gpulab.graphs.graph import Graph

    if not is_array(a):
        raise LaunchError(f"`a` is factored in place, so it can't be a {type(a).__name__}.")
    refuse_gradient("a", a)
    array = describe("a", a)
    array.device.require_xp("gpulab.linalg")
    require_matrices("a", array.shape, array.dtype)
    if len(array.shape) != 2:
        raise LaunchError(f"`a` has shape {array.shape}. For a batch, use linalg.cholesky.")
    if array.read_only or array.span < array.size:
        raise LaunchError("`a` is read-only or repeats its elements. Pass a copy.")
    if not is_integer(block) or not 1 <= block <= MAX_BLOCK:
        raise LaunchError(f"`block` is {block!r}. Give a whole number from 1 to {MAX_BLOCK}.")
    n = array.shape[0]
    steps = ct.cdiv(n, block := int(block))
    if (launches := steps * (steps + 1) * (steps + 2) // 6) > MAX_LAUNCHES:
        raise LaunchError(
            f"Blocks of {block} make {launches:,} launches, and a graph may hold {MAX_LAUNCHES:,}. "
            "Use larger blocks, or linalg.cholesky."
        )
    cuts = [slice(start, start + block) for start in range(0, n, block)]
    views = [[a[rows, columns] for columns in cuts] for rows in cuts]
    size = 1 << (min(block, n) - 1).bit_length()
    with Graph.record() as graph:
        for k in range(steps):
            factor[1](views[k][k], size)
            for i in range(k + 1, steps):
                strips = ct.cdiv(len(views[i][k]), _STRIP)
                solve[strips](views[k][k], views[i][k], views[k][i], size)
            for j in range(k + 1, steps):
                for i in range(j, steps):
                    patches = tuple(ct.cdiv(length, _PATCH) for length in views[i][j].shape)
                    update[patches](views[i][k], views[j][k], views[i][j])
    return graph
