"""Where in memory an array's elements are, and which arrays share some."""

import math
from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from gpulab.runtime.arrays import Array

_MAX_OVERLAP_WORK = 100_000


class Extent(NamedTuple):
    """Arrays with equal extents are one array to a kernel, whichever objects they are."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def of(array: Array) -> "Extent":
        return Extent(array.address, tuple(array.shape), tuple(array.strides), array.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.address + (last + 1) * self.dtype.itemsize * bool(self.size)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The stride and the length of each axis that is longer than 1, in the array's order."""
        return [(stride, n) for stride, n in zip(self.strides, self.shape, strict=True) if n > 1]

    @property
    def in_row_order(self) -> bool:
        """Whether it is contiguous, with its last axis innermost."""
        return _packed(self.axes[::-1])

    @property
    def may_overlap_itself(self) -> bool:
        reach = 0
        for stride, n in sorted(self.axes):
            if stride <= reach:
                return True
            reach += (n - 1) * stride
        return False

    def holds(self, other: "Extent") -> bool:
        """Whether it is sure to have every element of the other."""
        if _packed(sorted(self.axes)):
            return self.address <= other.address and other.end <= self.end
        alike = (self.address, self.dtype) == (other.address, other.dtype)
        return alike and sorted(self.axes) == sorted(other.axes)

    def overlaps(self, other: "Extent") -> bool:
        """Exact for strided views, unless that would take too long. Then it says that they do."""
        return self.address < other.end and other.address < self.end and _share(self, other)


def _packed(axes: list[tuple[int, int]]) -> bool:
    return all(stride == math.prod(n for _, n in axes[:i]) for i, (stride, _) in enumerate(axes))


@lru_cache(4096)
def _share(a: Extent, b: Extent) -> bool:
    try:
        return np.shares_memory(_layout(a), _layout(b), max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _layout(extent: Extent) -> np.ndarray:
    """For NumPy's test of overlap. The address may be a GPU's: nothing reads through it."""
    size = extent.dtype.itemsize
    interface = {
        "data": (extent.address, True),
        "shape": extent.shape,
        "strides": tuple(stride * size for stride in extent.strides),
        "typestr": f"<u{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
