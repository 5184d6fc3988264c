"""The arrays that `plan.map` takes, as rows of words, and those that it gives back."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.cuda import devices, lifetimes, results, streams
from gpulab.errors import GraphError
from gpulab.graphs.functions import values
from gpulab.graphs.gpu_runs import uploaded
from gpulab.runtime import masks, tensors
from gpulab.runtime.arrays import describe, is_array, library_of
from gpulab.runtime.transfer import to_numpy


class Column(NamedTuple):
    """`array` is any library's. That of a `listed` column may go to any device."""

    array: Any
    kind: str
    device: int | None
    listed: bool = False


def is_column(given: Any) -> bool:
    return is_array(given) or isinstance(given, list | range)


def checked(given: Any, kind: str) -> Column:
    if isinstance(given, list | range):
        words = np.array([values.word(each, kind) for each in given], "i8")
        return Column(words.view("f8") if kind == values.FLOAT else words, kind, None, True)
    if tensors.needs_gradient(given):
        raise GraphError("the tensor requires a gradient, which a graph can't give. Detach it")
    given = masks.resolved(masks.unmasked(given, "the array"))
    if isinstance(given, np.ndarray):
        dtype, device = given.dtype, None
    elif library_of(given) == "cupy":
        dtype, device = given.dtype, given.data.device_id
    elif tensors.is_tensor(given) and given.is_complex():
        raise GraphError(f"it is of type {kind} in the graph, and can't take a complex tensor")
    else:
        dtype, device = (described := describe("array", given)).dtype, described.device
    values.require_kind(values.kind_of(np.empty(0, dtype)), kind, f"an array of {dtype}")
    if kind == values.INT and dtype == "u8":
        streams.refuse_capture("Checking a uint64 array", device, "Give an int64 array.")
        if to_numpy(given).max(initial=0) >= 2**63:
            raise GraphError("the array holds ints that don't fit in 64 bits with a sign")
    return Column(given, kind, device)


class Columns:
    """`device` is the one that the arrays choose, and `shape` the one that they broadcast to."""

    def __init__(self, columns: Mapping[int, Column], default_device: int | None) -> None:
        if not columns:
            raise GraphError("map needs an array for at least one input.")
        self._columns = columns
        self._arrays = [column.array for column in columns.values() if not column.listed]
        self._first = next(iter(self._arrays), None)
        places = {column.device for column in columns.values() if not column.listed}
        if len(places) > 1:
            raise GraphError("map's arrays are on different devices. Move them with gl.asarray.")
        self.device = places.pop() if places else default_device
        shapes = [tuple(column.array.shape) for column in columns.values()]
        try:
            self.shape = np.broadcast_shapes(*shapes)
        except ValueError:
            listed = ", ".join(map(str, dict.fromkeys(shapes)))
            raise GraphError(f"map's arrays have shapes that don't broadcast: {listed}.") from None
        self.size = math.prod(self.shape)

    def mapped(self, kinds: list[str], fill: Callable[[dict[int, Any], Any], None]) -> list[Any]:
        """An array of each kind, from the library of the first array.

        `fill` gets the columns' words, and writes a row of words for each kind.
        """
        shape = len(kinds), *self.shape
        if self.device is None:
            rows = np.empty(shape, "i8")
            if self.size:
                flat = {n: self._flat(np, to_numpy(c.array), c) for n, c in self._columns.items()}
                fill(flat, rows.reshape(len(kinds), self.size))
            found = list(map(values.typed, rows, kinds))
            if tensors.is_tensor(self._first):
                return [sys.modules["torch"].from_numpy(np.asarray(each)) for each in found]
            return found
        with results.working_on(self._arrays, self.device) as stream:
            owner, rows = self._empty(shape, "i8", stream)
            if self.size:
                fill(self._on_gpu(stream), rows.reshape(len(kinds), self.size))
            return [self._typed(owner[n], rows[n], kind, stream) for n, kind in enumerate(kinds)]

    def _on_gpu(self, stream: int) -> dict[int, Any]:
        flat = {}
        for place, column in self._columns.items():
            given = column.array
            array = uploaded(given, stream) if column.listed else results.as_cupy("array", given)
            flat[place] = self._flat(devices.cupy(), array, column)
        return flat

    def _flat(self, xp: Any, array: Any, column: Column) -> Any:
        words = array.astype("f8" if column.kind == values.FLOAT else "i8", copy=False).view("i8")
        spread = words if words.shape == self.shape else xp.broadcast_to(words, self.shape)
        return xp.ascontiguousarray(spread).ravel()

    def _empty(self, shape: tuple[int, ...], dtype: str, stream: int) -> tuple[Any, Any]:
        assert self.device is not None
        owner, view = results.empty(self._first, shape, dtype, self.device)
        # PyTorch looks after its tensors only in its own streams and graphs.
        if owner is not view and streams.current_stream("torch", self.device)() != stream:
            lifetimes.keep(stream, owner)
        return owner, view

    def _typed(self, owner: Any, words: Any, kind: str, stream: int) -> Any:
        if kind == values.BOOL:
            owner, view = self._empty(self.shape, "?", stream)
            devices.cupy().not_equal(words, 0, out=view)
        elif kind == values.FLOAT:
            return owner.view(sys.modules["torch"].float64 if tensors.is_tensor(owner) else "f8")
        return owner
