"""Ops that move elements or bits, and compute nothing."""

import numpy as np

from gpulab.backends.cpu.dtypes import dtype_of, unsigned
from gpulab.backends.cpu.ops.table import Function, batch_shape, pure, whole
from gpulab.tileir import Op
from gpulab.tileir.ir import BITS


@pure("broadcast", "int_to_ptr")
def unchanged(op: Op) -> Function:
    return lambda x: x


@pure("iota")
def iota(op: Op) -> Function:
    numbers = np.arange(op.type.size).astype(dtype_of(op.type.element)).reshape(1, 1, 1, -1)
    return lambda: numbers


@pure("select")
def select(op: Op) -> Function:
    return np.where


@pure("reshape")
def reshape(op: Op) -> Function:
    source, target = op.inputs[0].type.shape, op.type.shape
    long_axes = [n for n in source if n > 1]
    only_ones_move = long_axes == [n for n in target if n > 1]

    def apply(x: np.ndarray) -> np.ndarray:
        if not only_ones_move:
            return whole(x, source).reshape(x.shape[:3] + target)
        held = (n for n, full in zip(x.shape[3:], source, strict=True) if full > 1)
        return x.reshape(x.shape[:3] + tuple(next(held) if n > 1 else 1 for n in target))

    return apply


@pure("permute")
def permute(op: Op) -> Function:
    axes = (0, 1, 2, *(3 + axis for axis in op.attrs["permutation"]))
    return lambda x: x.transpose(axes)


@pure("cat")
def concatenate(op: Op) -> Function:
    def apply(*xs: np.ndarray) -> np.ndarray:
        batch = batch_shape(*xs)
        parts = zip(xs, op.inputs, strict=True)
        tiles = [np.broadcast_to(x, batch + value.type.shape) for x, value in parts]
        return np.concatenate(tiles, 3 + op.attrs["axis"])

    return apply


def _subtile(
    x: np.ndarray, index: tuple[np.ndarray, ...], part: tuple[int, ...]
) -> tuple[np.ndarray, tuple]:
    """A view of `x` and the key that picks each block's subtile from it. Indices wrap."""
    counts = [n // size for n, size in zip(x.shape[3:], part, strict=True)]
    split = x.reshape(x.shape[:3] + sum(zip(counts, part, strict=True), ()))
    parts = split.transpose(0, 1, 2, *range(3, split.ndim, 2), *range(4, split.ndim, 2))
    if all(i.size == 1 for i in index):
        key = (i.item() % count for i, count in zip(index, counts, strict=True))
        return parts, (slice(None),) * 3 + tuple(key)
    blocks = np.indices(x.shape[:3], sparse=True)
    return parts, (*blocks, *(i % count for i, count in zip(index, counts, strict=True)))


@pure("extract")
def extract(op: Op) -> Function:
    def apply(x: np.ndarray, *index: np.ndarray) -> np.ndarray:
        parts, key = _subtile(whole(x, op.inputs[0].type.shape), index, op.type.shape)
        return parts[key]

    return apply


@pure("insert")
def insert(op: Op) -> Function:
    def apply(part: np.ndarray, x: np.ndarray, *index: np.ndarray) -> np.ndarray:
        result = np.broadcast_to(x, batch_shape(part, x, *index) + op.type.shape).copy()
        parts, key = _subtile(result, index, op.inputs[0].type.shape)
        parts[key] = part
        return result

    return apply


@pure("bitcast")
def bitcast(op: Op) -> Function:
    dtype = dtype_of(op.type.element)
    return lambda x: x.view(dtype)


@pure("pack")
def pack(op: Op) -> Function:
    source = op.inputs[0].type

    def apply(x: np.ndarray) -> np.ndarray:
        data = np.ascontiguousarray(whole(x, source.shape)).view(np.int8)
        return data[..., 0::2] & 15 | data[..., 1::2] << 4 if BITS[source.element] == 4 else data

    return apply


@pure("unpack")
def unpack(op: Op) -> Function:
    def apply(x: np.ndarray) -> np.ndarray:
        data = unsigned(np.ascontiguousarray(whole(x, op.inputs[0].type.shape)))
        if BITS[op.type.element] == 4:
            data = np.stack([data & 15, data >> 4], -1).reshape(*x.shape[:3], -1)
        return data.view(dtype_of(op.type.element))

    return apply
