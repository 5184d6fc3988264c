"""The shapes and strides of views, by NumPy's rules. Strides count bytes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

Axes = tuple[int, ...]


def packed(shape: Sequence[int], itemsize: int) -> Axes:
    """The strides of C's order."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Axes, strides: Axes, itemsize: int) -> tuple[int, int]:
    """Where the lowest byte lies, from the first element, and the count of bytes to the highest."""
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(min(each, 0) for each in reaches), sum(map(abs, reaches)) + itemsize


def indexed(shape: Axes, strides: Axes, key: Any) -> tuple[int, Axes, Axes]:
    """The offset, shape and strides of `x[key]`."""
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        whole = isinstance(item, int | np.integer) and not isinstance(item, bool)
        if not (whole or item is None or item is ... or isinstance(item, slice)):
            raise IndexError(
                "A WebGPU array takes integers, slices, None and ... as indices, not "
                f"{type(item).__name__}. Use ct.gather in a kernel, or index gl.to_numpy(x)."
            )
    _stand_in(shape)[key]  # for NumPy's errors
    rest = len(shape) - sum(item is not None and item is not ... for item in items)
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = [slice(None)] * rest
    offset, axes, old = 0, [], zip(shape, strides, strict=True)
    for item in items:
        length, stride = (1, 0) if item is None else next(old)
        if item is None or isinstance(item, slice):
            taken = range(length)[item or slice(None)]
            axes.append((len(taken), stride * (taken.step if len(taken) > 1 else 1)))
            offset += stride * taken.start
        else:
            offset += stride * range(length)[operator.index(item)]
    lengths = tuple(n for n, _ in axes)
    return 0 if 0 in lengths else offset, lengths, tuple(stride for _, stride in axes)


def reshaped(shape: Axes, strides: Axes, itemsize: int, wanted: Any) -> tuple[Axes, Axes]:
    """The shape, with any -1 worked out, and the strides of a view."""
    new = _stand_in(shape).reshape(wanted).shape
    if math.prod(new) <= 1:
        return new, packed(new, itemsize)
    # The length and stride of each run of evenly spaced elements, innermost first.
    runs: list[list[int]] = []
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if runs and stride == math.prod(runs[-1]):
            runs[-1][0] *= length
        elif length > 1:
            runs.append([length, stride])
    found, (left, stride) = [], runs.pop(0)
    for length in new[::-1]:
        if left == 1 and length > 1:
            left, stride = runs.pop(0)
        if left % length:
            raise ValueError(
                f"This WebGPU array of shape {shape} has no view of shape {new}, since its elements "
                "aren't evenly spaced. Reshape its .copy()."
            )
        found.append(stride)
        left, stride = left // length, stride * length
    return new, tuple(found[::-1])


def _stand_in(shape: Axes) -> np.ndarray:
    """An array that takes one byte, whatever its shape."""
    return np.broadcast_to(np.uint8(0), shape)
