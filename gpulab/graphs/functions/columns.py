"""The arrays that `plan.map` takes, as rows of words, and those that it gives back."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpulab.errors import GraphError
from gpulab.graphs.functions import values
from gpulab.runtime import devices, masks, tensors
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import describe, device_of, is_array, library_of
from gpulab.runtime.transfer import to_numpy


class Column(NamedTuple):
    """`array` is any library's. That of a `listed` column may go to any device."""

    array: Any
    kind: str
    device: Device
    listed: bool = False


def is_column(given: Any) -> bool:
    return is_array(given) or isinstance(given, list | range)


def checked(given: Any, kind: str) -> Column:
    if isinstance(given, list | range):
        words = np.array([values.word(each, kind) for each in given], "i8")
        return Column(
            words.view("f8") if kind == values.FLOAT else words, kind, devices.host(), True
        )
    if tensors.needs_gradient(given):
        raise GraphError("the tensor requires a gradient, which a graph can't give. Detach it")
    given = masks.resolved(masks.unmasked(given, "the array"))
    if isinstance(given, np.ndarray) or library_of(given) == "cupy":
        dtype, device = given.dtype, device_of(given)
    elif tensors.is_tensor(given) and given.is_complex():
        raise GraphError(f"it is of type {kind} in the graph, and can't take a complex tensor")
    else:
        dtype, device = (described := describe("array", given)).dtype, described.device
    values.require_kind(values.kind_of(np.empty(0, dtype)), kind, f"an array of {dtype}")
    if kind == values.INT and dtype == "u8":
        device.refuse_capture("Checking a uint64 array", "Give an int64 array.")
        if to_numpy(given).max(initial=0) >= 2**63:
            raise GraphError("the array holds ints that don't fit in 64 bits with a sign")
    return Column(given, kind, device)


class Columns:
    """`device` is the one that the arrays choose, and `shape` the one that they broadcast to."""

    def __init__(self, columns: Mapping[int, Column], default_device: Device) -> None:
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
        with (device := self.device).working_on(self._arrays):
            owner = device.empty(self._first, (len(kinds), *self.shape), "i8")
            rows = device.borrow(owner)
            if self.size:
                flat = {place: self._flat(column) for place, column in self._columns.items()}
                fill(flat, rows.reshape(len(kinds), self.size))
            return [self._typed(owner[n], rows[n], kind) for n, kind in enumerate(kinds)]

    def _flat(self, column: Column) -> Any:
        xp, array = self.device.xp, self.device.borrow(column.array)
        words = array.astype("f8" if column.kind == values.FLOAT else "i8", copy=False).view("i8")
        spread = words if words.shape == self.shape else xp.broadcast_to(words, self.shape)
        return xp.ascontiguousarray(spread).ravel()

    def _typed(self, owner: Any, words: Any, kind: str) -> Any:
        if kind == values.BOOL:
            owner = self.device.empty(self._first, self.shape, "?")
            self.device.xp.not_equal(words, 0, out=self.device.borrow(owner))
        elif kind == values.FLOAT:
            return owner.view(sys.modules["torch"].float64 if tensors.is_tensor(owner) else "f8")
        return owner
