"""The arrays that `map` and `iterate` take, as words, and those that they give back."""

import math
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpulab.errors import GraphError
from gpulab.graphs.dag import brief
from gpulab.graphs.functions import values
from gpulab.runtime import devices, masks, tensors
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import describe, device_of, is_array, library_of
from gpulab.runtime.transfer import to_numpy


class Column(NamedTuple):
    """An array of values for one input, from any library.

    A `listed` one was given as a list, so it doesn't choose the device. A stream has `steps`, the
    length of its first axis that is used.
    """

    array: Any
    kind: str
    device: Device
    listed: bool = False
    steps: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one step."""
        return tuple(self.array.shape)[self.steps is not None :]


def is_column(given: Any) -> bool:
    return is_array(given) or isinstance(given, list | range)


def checked(given: Any, kind: str) -> Column:
    if isinstance(given, list | range):
        return Column(_numbers(given, kind), kind, devices.host(), True)
    if tensors.needs_gradient(given):
        raise GraphError("the tensor requires a gradient, which a graph can't give. Detach it")
    given = masks.resolved(masks.unmasked(given, "the array"))
    if isinstance(given, np.ndarray) or library_of(given) == "cupy":
        dtype, device = given.dtype, device_of(given)
    elif tensors.is_tensor(given) and given.is_complex():
        raise GraphError(f"it is of type {kind} in the graph, and can't take a complex tensor")
    else:
        dtype, device = (described := describe("array", given)).dtype, described.device
        device.require_xp("A graph of functions")
    values.require_kind(values.kind_of(np.empty(0, dtype)), kind, f"an array of {dtype}")
    if kind == values.INT and dtype == "u8":
        device.refuse_capture("Checking a uint64 array", "Give an int64 array.")
        if to_numpy(given).max(initial=0) >= 2**63:
            raise GraphError("the array holds ints that don't fit in 64 bits with a sign")
    return Column(given, kind, device)


def _numbers(given: list | range, kind: str) -> np.ndarray:
    dtype, samples = (
        "f8" if kind == values.FLOAT else "i8",
        dict(zip(map(type, given), given, strict=True)),
    )
    # Checking one number of each type is then enough. NumPy finds an int that is too large.
    if samples.keys() <= {float, int, bool}:
        for each in samples.values():
            values.word(each, kind)
        with suppress(OverflowError):
            return np.array(given, dtype)
    return np.array([values.word(each, kind) for each in given], "i8").view(dtype)


def stream(given: Any, kind: str, steps: int) -> Column:
    if not is_column(given) or getattr(given, "ndim", None) == 0:
        values.require_plain(given)
        raise GraphError(
            f"it is {brief(given)}. Give an array or a list, with a value for each step"
        )
    column = checked(given, kind)
    if (length := column.array.shape[0]) < steps:
        raise GraphError(
            f"it has values for {length:,} step{'s' * (length != 1)}, and the run takes {steps:,}"
        )
    if length > steps and column.array.shape[-1] == steps > 1:
        warnings.warn(
            f"A stream has the shape {tuple(column.array.shape)}, and is cut to its first {steps:,} "
            "rows. Its first axis is for the steps: if that is its last, transpose it.",
            stacklevel=5,
        )
    return column._replace(steps=steps)


class Columns:
    """`device` is the one that the arrays choose, and `shape` the one that they broadcast to."""

    def __init__(self, columns: Mapping[int, Column], default_device: Device, method: str) -> None:
        self._columns = columns
        self._arrays = [column.array for column in columns.values() if not column.listed]
        self._first = next(iter(self._arrays), None)
        places = {column.device for column in columns.values() if not column.listed}
        if len(places) > 1:
            raise GraphError(
                f"{method}'s arrays are on different devices. Move them with gl.asarray."
            )
        self.device = places.pop() if places else default_device
        shapes = [column.shape for column in columns.values()]
        try:
            self.shape = np.broadcast_shapes(*shapes)
        except ValueError:
            listed = ", ".join(map(str, dict.fromkeys(shapes)))
            note = " A stream's shape counts from its second axis."
            note *= any(column.steps is not None for column in columns.values())
            raise GraphError(
                f"{method}'s arrays have shapes that don't broadcast: {listed}.{note}"
            ) from None
        self.size = math.prod(self.shape)

    def mapped(
        self, kinds: list[str], fill: Callable[[dict[int, Any], Any], None], rows: int | None = None
    ) -> list[Any]:
        """An array of each kind, from the library of the first array. `rows` adds a first axis.

        `fill` gets the columns' words, and writes words by kind, then by row, then by element.
        """
        shape = self.shape if rows is None else (rows, *self.shape)
        with (device := self.device).working_on(self._arrays):
            owner = device.empty(self._first, (len(kinds), *shape), "i8")
            words = device.borrow(owner)
            if math.prod(shape):
                flat = {place: self._flat(column) for place, column in self._columns.items()}
                fill(flat, words.reshape(len(kinds), rows or 1, self.size))
            return [self._typed(owner[n], words[n], kind) for n, kind in enumerate(kinds)]

    def _flat(self, column: Column) -> Any:
        """The column's words, one for each element.

        A stream has a row of them for each step, or a row of one word if all elements share it.
        """
        xp, array, shape = self.device.xp, self.device.borrow(column.array), self.shape
        if column.steps is not None:
            added = (None,) * (len(shape) - len(column.shape))
            array = array[(slice(column.steps), *added)]
            shape = array.shape if math.prod(column.shape) == 1 else (column.steps, *shape)
        words = array.astype("f8" if column.kind == values.FLOAT else "i8", copy=False).view("i8")
        spread = words if words.shape == shape else xp.broadcast_to(words, shape)
        flat = xp.ascontiguousarray(spread).ravel()
        return flat if column.steps is None else flat.reshape(column.steps, -1)

    def _typed(self, owner: Any, words: Any, kind: str) -> Any:
        if kind == values.BOOL:
            owner = self.device.empty(self._first, words.shape, "?")
            self.device.xp.not_equal(words, 0, out=self.device.borrow(owner))
        elif kind == values.FLOAT:
            return owner.view(sys.modules["torch"].float64 if tensors.is_tensor(owner) else "f8")
        return owner
