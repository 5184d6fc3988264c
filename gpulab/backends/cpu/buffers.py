"""Where an array's elements lie in memory."""

import ctypes
import math
import mmap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np


@dataclass(eq=False)
class Buffer:
    """An array argument. Strides and offsets count elements, and strides are never negative.

    The address may be a GPU's, if nothing asks for `flat`. `owner` keeps the memory alive.
    """

    name: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    owner: Any

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        return self.size and 1 + sum((n - 1) * stride for stride, n in self._axes)

    @cached_property
    def end(self) -> int:
        return self.address + self.span * self.dtype.itemsize

    @cached_property
    def _axes(self) -> list[tuple[int, int]]:
        """The (stride, length) of each axis that moves through memory, innermost first."""
        pairs = zip(self.strides, self.shape, strict=True)
        return sorted((stride, n) for stride, n in pairs if n > 1 and stride)

    @cached_property
    def dense(self) -> bool:
        """Whether the span has no gaps."""
        reach = 1
        for stride, n in self._axes:
            if stride > reach:
                return False
            reach += (n - 1) * stride
        return True

    @cached_property
    def overlaps_itself(self) -> bool:
        """Whether two of its elements are one in memory, as with a stride of 0."""
        if self.size > self.span:
            return True
        nested = all(outer >= inner * n for (inner, n), (outer, _) in pairwise(self._axes))
        moving = math.prod(n for _, n in self._axes)
        return moving < self.size or (not nested and int(self._members.sum()) < self.size)

    @cached_property
    def flat(self) -> np.ndarray:
        """The span, as integers of the element's size."""
        memory = host_bytes(self.address, self.end - self.address, self.owner)
        return memory.view(f"i{self.dtype.itemsize}")

    def shaped(self, flat: np.ndarray) -> np.ndarray:
        """This array's elements of `flat`, which stands for the span."""
        return strided(flat, 0, self.shape, self.strides)

    @cached_property
    def _members(self) -> np.ndarray:
        members = zeros_for([self], self.span, bool)
        self.shaped(members)[...] = True
        return members

    def contains(self, offsets: np.ndarray) -> np.ndarray:
        inside = offsets.view(np.uint64) < self.span
        if self.dense or not self.size:
            return inside
        return inside & self._members.take(offsets, mode="clip")

    def coordinates(self, offset: int) -> tuple[int, ...]:
        """The index of the element at `offset`. Past the end, the outermost axis takes the rest."""
        index = [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda a: (self.shape[a] < 2, -self.strides[a])):
            if self.strides[axis]:
                index[axis], offset = divmod(offset, self.strides[axis])
        return tuple(index)

    def holds(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        """Whether that view is a box inside this array."""
        if strides != self.strides or (offset == 0 and shape == self.shape):
            return strides == self.strides
        corner = self.coordinates(offset)
        return offset == sum(map(int.__mul__, corner, strides)) and all(
            start >= 0 and 0 <= n <= limit - start
            for start, n, limit in zip(corner, shape, self.shape, strict=True)
        )


# A kernel's run-time arguments, with tuples and dataclasses taken apart.
Argument = Buffer | Sequence[Buffer] | int | float

B = TypeVar("B", bound=Buffer)


def host_bytes(address: int, count: int, owner: Any) -> np.ndarray:
    memory: Any = (ctypes.c_char * count).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, "u1")


def is_sparse(group: Sequence[Buffer]) -> bool:
    """Whether these overlapping arrays are mostly gaps, as a column of a wide matrix is."""
    spanned = max(buffer.end for buffer in group) - min(buffer.address for buffer in group)
    return spanned > 2**20 + 8 * sum(buffer.size * buffer.dtype.itemsize for buffer in group)


def zeros_for(group: Sequence[Buffer], count: int, dtype: Any) -> np.ndarray:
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


def overlapping_groups(buffers: Iterable[B]) -> list[list[B]]:
    """The buffers in order of address, grouped where their spans overlap."""
    groups: list[list[B]] = []
    end = -1
    for buffer in sorted(buffers, key=lambda buffer: buffer.address):
        if not buffer.size:
            groups.insert(0, [buffer])
            continue
        if buffer.address >= end:
            groups.append([])
        groups[-1].append(buffer)
        end = max(end, buffer.end)
    return groups
