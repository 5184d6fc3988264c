"""Reductions and scans."""

from collections.abc import Callable

import numpy as np

from gpulab.backends.cpu.ops.table import Function, whole
from gpulab.tileir import Kind, Op
from gpulab.tileir.kinds import MAX, MIN, PRODUCT, SUM, Fold

Tiles = list[np.ndarray]
Combine = Callable[[Tiles, Tiles], Tiles]

_UFUNCS: dict[Fold, np.ufunc] = {
    SUM: np.add, PRODUCT: np.multiply, MAX: np.maximum, MIN: np.minimum,
}  # fmt: skip


def builtin_fold(op: Op) -> Function | None:
    """NumPy's own version of a fold whose body is one plain op, if it rounds alike."""
    body, type = op.regions[0], op.inputs[0].type
    step = body.ops[0]
    if not (
        len(body.ops) == 2
        and step.info.fold
        and set(step.inputs) == set(body.parameters)
        and body.ops[1].inputs == step.results
        and type.element in ("f32", "f64", "i8", "i16", "i32", "i64")
        and step.attrs.get("rounding", "even") == "even"
        and step.attrs.get("signed", True)
        and not step.attrs.get("ftz")
    ):
        return None
    axis, reverse = 3 + op.attrs["axis"], op.attrs.get("reverse")
    ufunc, skips_nan = _UFUNCS[step.info.fold], step.attrs.get("propagate_nan") is False
    largest, has_signed_zeros = step.info.fold is MAX, "propagate_nan" in step.attrs

    def fold(ufunc: np.ufunc, x: np.ndarray) -> np.ndarray:
        if op.kind is Kind.REDUCE:
            return ufunc.reduce(x, axis, x.dtype)
        if reverse:
            return np.flip(ufunc.accumulate(np.flip(x, axis), axis, x.dtype), axis)
        return ufunc.accumulate(x, axis, x.dtype)

    def apply(x: np.ndarray) -> np.ndarray:
        x = whole(x, type.shape)
        result = fold(ufunc, x)
        if skips_nan and np.isnan(result).any():  # fmax is much slower than maximum
            result = fold(np.fmax if largest else np.fmin, x)
        if has_signed_zeros and not result.all():  # -0 is less than 0
            winner = x.dtype.type(0.0 if largest else -0.0)
            present = fold(np.logical_or, (x == 0) & (np.signbit(x) == np.signbit(winner)))
            return np.where((result == 0) & present, winner, result)
        return result

    return apply


def reduce_last_axis(tiles: Tiles, combine: Combine) -> Tiles:
    """Combines neighbours, in order, until one is left."""
    while tiles[0].shape[-1] > 1:
        tiles = combine([x[..., 0::2] for x in tiles], [x[..., 1::2] for x in tiles])
    return tiles


def scan_last_axis(tiles: Tiles, combine: Combine, reverse: bool) -> Tiles:
    direction = -1 if reverse else 1
    tiles = [x[..., ::direction] for x in tiles]
    gap = 1
    while gap < tiles[0].shape[-1]:
        tails = combine([x[..., :-gap] for x in tiles], [x[..., gap:] for x in tiles])
        tiles = [np.concatenate([x[..., :gap], t], -1) for x, t in zip(tiles, tails, strict=True)]
        gap *= 2
    return [x[..., ::direction] for x in tiles]
