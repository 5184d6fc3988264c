"""Which elements of the memory that an array spans are its own."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpulab.runtime.arrays import Array

_members_of: WeakKeyDictionary[Array, np.ndarray] = WeakKeyDictionary()


def shaped(array: Array, flat: np.ndarray) -> np.ndarray:
    """The array's elements of `flat`, which stands for its span."""
    return strided(flat, 0, array.shape, array.strides)


def _members(array: Array) -> np.ndarray:
    if (members := _members_of.get(array)) is None:
        members = zeros_for([array], array.span, bool)
        shaped(array, members)[...] = True
        _members_of[array] = members
    return members


def overlaps_itself(array: Array) -> bool:
    """Whether two of its elements are one in memory, as with a stride of 0."""
    if array.size > array.span:
        return True
    nested = all(outer >= inner * n for (inner, n), (outer, _) in pairwise(array.axes))
    moving = math.prod(n for _, n in array.axes)
    return moving < array.size or (not nested and int(_members(array).sum()) < array.size)


def contains(array: Array, offsets: np.ndarray) -> np.ndarray:
    inside = offsets.view(np.uint64) < array.span
    if array.dense or not array.size:
        return inside
    return inside & _members(array).take(offsets, mode="clip")


def holds(array: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether that view is a box inside the array."""
    if strides != array.strides or (offset == 0 and shape == array.shape):
        return strides == array.strides
    corner = array.coordinates(offset)
    return offset == sum(map(int.__mul__, corner, strides)) and all(
        start >= 0 and 0 <= n <= limit - start
        for start, n, limit in zip(corner, shape, array.shape, strict=True)
    )


def host_bytes(address: int, count: int, owner: Any) -> np.ndarray:
    memory: Any = (ctypes.c_char * count).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, "u1")


def is_sparse(group: Sequence[Array]) -> bool:
    """Whether these overlapping arrays are mostly gaps, as a column of a wide matrix is."""
    spanned = max(array.end for array in group) - min(array.address for array in group)
    return spanned > 2**20 + 8 * sum(array.size * array.dtype.itemsize for array in group)


def zeros_for(group: Sequence[Array], count: int, dtype: Any) -> np.ndarray:
    """Zeros that stand for the arrays' span. Wide gaps in it take no memory."""
    if not is_sparse(group):
        return np.zeros(count, dtype)
    # NumPy asks for huge pages, of which one element would claim 2 MiB.
    pages = mmap.mmap(-1, count * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # a system without huge pages doesn't know the advice
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype)


def strided(
    flat: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    """A view of a one-dimensional array. NumPy refuses one that leaves a contiguous `flat`."""
    unit = flat.strides[0]
    steps = [stride * unit for stride in strides]
    if 0 in shape:
        return np.empty(shape, flat.dtype)
    if unit != flat.itemsize:
        return np.lib.stride_tricks.as_strided(flat[offset:], shape, steps)
    return np.ndarray(shape, flat.dtype, flat, offset * unit, steps)
