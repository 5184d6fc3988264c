"""Where an array's elements lie in memory."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np

from gpulab.runtime.backend import Device


@dataclass(eq=False)
class Array:
    """The memory of a user's array, `owner`. Strides count elements, and are never negative.

    With no owner it is only a layout, which can be compiled for but not launched on.
    """

    name: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    device: Device
    read_only: bool
    owner: Any

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def axes(self) -> list[tuple[int, int]]:
        """The (stride, length) of each axis that moves through memory, innermost first."""
        pairs = zip(self.strides, self.shape, strict=True)
        return sorted((stride, n) for stride, n in pairs if n > 1 and stride)

    @cached_property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        return self.size and 1 + sum((n - 1) * stride for stride, n in self.axes)

    @cached_property
    def end(self) -> int:
        return self.address + self.span * self.dtype.itemsize

    @cached_property
    def dense(self) -> bool:
        """Whether the span has no gaps."""
        reach = 1
        for stride, n in self.axes:
            if stride > reach:
                return False
            reach += (n - 1) * stride
        return True

    @cached_property
    def flat(self) -> Any:
        """The whole span, gaps included, as the device's vector of element-sized integers."""
        return self._bytes().view(f"i{self.dtype.itemsize}")

    def _bytes(self) -> Any:
        return self.device.bytes_at(self.address, self.end - self.address, self.owner)

    def coordinates(self, offset: int) -> tuple[int, ...]:
        """The index of the element at `offset`. Past the end, the outermost axis takes the rest."""
        index = [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda a: (self.shape[a] < 2, -self.strides[a])):
            if self.strides[axis]:
                index[axis], offset = divmod(offset, self.strides[axis])
        return tuple(index)

    def bits(self) -> Any:
        """The device's view of the array, as integers of the element's size."""
        return self.device.view(self._bytes(), self, f"i{self.dtype.itemsize}")


class OwnArray:
    """A user's array on a device that no array library serves. Its strides count bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    device: Device


# A kernel's run-time arguments, with tuples and dataclasses taken apart.
Argument = Array | Sequence[Array] | int | float


@cache
def named_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def overlapping_groups(arrays: Iterable[Array]) -> list[list[Array]]:
    """The arrays in order of address, grouped where their spans overlap."""
    groups: list[list[Array]] = []
    end = -1
    for array in sorted(arrays, key=lambda array: array.address):
        if not array.size:
            groups.insert(0, [array])
            continue
        if array.address >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, array.end)
    return groups
