"""The arrays that a task may take: constants of the graph, and lists too long to pass as tuples.

A task gets one as words: its address, then its lengths.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.errors import GraphError, LaunchError
from gpulab.graphs.functions import values
from gpulab.runtime import tensors
from gpulab.runtime.transfer import to_numpy

# Gives that many bytes from an address on the device that ran the task.
Fetch = Callable[[int, int], bytes]

_PLAIN_ARRAYS = np.ndarray, np.memmap, np.ma.MaskedArray
_DTYPES = {
    "bool",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class ArrayKind:
    """All that a task's code depends on. A `listed` array stands for a list."""

    dtype: str
    ndim: int
    listed: bool

    def python_value(self, words: Sequence[int], fetch: Fetch) -> Any:
        """What Python would be given in its place."""
        size = math.prod(words[1:]) * np.dtype(self.dtype).itemsize
        array = np.frombuffer(fetch(words[0], size) if size else b"", self.dtype).reshape(words[1:])
        return values.as_tuples(array.tolist()) if self.listed else array

    def __str__(self) -> str:
        return f"a long list of {self.dtype}" if self.listed else f"an array of {self.dtype}"


@dataclass(frozen=True)
class ArraySlots:
    """An array among a graph's values. The slots hold its words."""

    kind: ArrayKind
    slots: tuple[int, ...]


def frozen(array: Any) -> np.ndarray:
    """A copy of any library's array, in C's order."""
    if tensors.needs_gradient(array):
        raise GraphError("the tensor requires a gradient, which a graph can't give. Detach it")
    if isinstance(array, np.ndarray) and type(array) not in _PLAIN_ARRAYS:
        raise GraphError(
            f"a task would take the {type(array).__name__} for a plain array. Use np.asarray on it"
        )
    try:
        host = to_numpy(array)
    except LaunchError as error:
        raise GraphError(error.message.removesuffix(".")) from None
    if host.dtype.name not in _DTYPES:
        raise GraphError(
            f"a task can't take an array of {host.dtype}. Use bools, ints, float32 or float64"
        )
    return np.array(host, host.dtype.name, order="C")


def shape_of(items: Any) -> tuple[int, ...] | None:
    """Of a list of slots, or of equal lists of them. None for any other value."""
    if not values.is_nested(items):
        return () if type(items) is int else None
    shapes = set(map(shape_of, items))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(items), *inner)


def regular_lists(value: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The outermost parts of a value that could be arrays, each with its shape."""
    if shape := shape_of(value):
        yield value, shape
    elif values.is_nested(value):
        for item in value:
            yield from regular_lists(item)


def whole_words(size: int) -> int:
    """That many bytes, rounded up to whole words. Even an empty array has an address of its own."""
    return max(-(-size // 8), 1) * 8
