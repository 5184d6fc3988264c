"""Writes the schedule of a backward pass: its new arrays, and the launches that fill them."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, partial
from operator import getitem, methodcaller
from typing import Any, NamedTuple

import cuda.tile as ct
import numpy as np

from gpulab.backends.cuda.architectures import DEFAULT, architecture
from gpulab.derive.gradients import kernels
from gpulab.derive.gradients.deriving import Derived
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.parameters import DerivedParameter, product_type, tape_type
from gpulab.derive.gradients.products import Product
from gpulab.derive.gradients.recipes import Decision, result_type
from gpulab.derive.gradients.rules import factor_type
from gpulab.derive.gradients.schedules import PassSchedule, ValueSlot
from gpulab.derive.gradients.seeds import SeedKind
from gpulab.derive.gradients.slots import ArgumentSlots
from gpulab.derive.gradients.terms import wide
from gpulab.derive.ownership import Sharing
from gpulab.runtime.arrays import Array, named_dtype
from gpulab.runtime.backend import Device
from gpulab.runtime.tensors import is_tensor
from gpulab.tileir.ir import BITS
from gpulab.tileir.printer.literals import dtype_name


def sms_of(device: Device) -> int:
    """The CPU backend runs what a typical card of the default architecture would."""
    return getattr(device, "sms", architecture(DEFAULT).sms)


class BackwardLayout(NamedTuple):
    """All of a backward pass that holds for any arrays of the same shapes and strides."""

    decision: Decision
    derived: Derived | None
    grid: tuple[int, ...]
    blocks: int  # the length of the forward's grid, along the recipe's `axis`
    saved_bytes: int


class _Room(NamedTuple):
    """A new array, the `size` of all its memory, and that memory as one axis if it is at hand."""

    array: ValueSlot
    size: int
    flat: ValueSlot | None


def each_of(given: Any, function: Callable[..., Any], *others: Any) -> Any:
    """For an array, or for the items of a list."""
    return (
        list(map(function, given, *others)) if isinstance(given, list) else function(given, *others)
    )


class ScheduleWriter:
    """Writes `schedule`, for one layout and one kind of seeds. It allocates and launches nothing.

    `arguments` and `seeds` are by place. The arrays here have no memory: each has a `ValueSlot` as
    its owner. Unless all of the call's arrays are tensors, the schedule calls `device.empty`, so it
    must be filled inside `device.working_on`.
    """

    def __init__(
        self,
        forward: Forward,
        layout: BackwardLayout,
        slots: ArgumentSlots,
        arguments: Mapping[int, Any],
        seeds: Mapping[int, SeedKind],
    ) -> None:
        self.forward, self.layout, self.arguments = forward, layout, arguments
        self.device, self.all_tensors = slots.device, slots.all_tensors
        self.schedule = PassSchedule(slots.first_seed + len(seeds))
        self.recipe = layout.decision.recipe
        self.twins = {twin.place: twin for twin in self.recipe.twins}
        self.arrays = {
            place: self._seed(place, ValueSlot(index), seeds[place])
            for index, place in enumerate(seeds, slots.first_seed)
        }
        factors = (
            each for product in self.recipe.products for each in (product.left, product.right)
        )
        self.factors = Counter(factor.place for factor in factors)
        self.filled = set(self.twins)
        rooms = {place: self._gradient(place) for place in forward.wrt}
        self.arrays |= {place: each_of(room, lambda x: x.array) for place, room in rooms.items()}
        self.handed: dict[Product, Any] = {}
        if derived := layout.derived:
            self.schedule.launch(derived.kernel[layout.grid], *map(self._given, derived.parameters))
        for product in self.recipe.products:
            self._factors(product)
        for place, room in rooms.items():
            self.schedule.give(self._result(place, room))

    def _empty(self, shape: tuple[int, ...], element: str) -> ValueSlot:
        return self._new(shape, _dtype_of(element))

    def _new(self, shape: tuple[int, ...], dtype: np.dtype) -> ValueSlot:
        """A slot for a new array, of the same library as the call's first array."""
        if self.all_tensors:
            return self.schedule.made(_empty_tensor, ValueSlot(0), shape, _torch_dtype(dtype))
        return self.schedule.made(self.device.empty, ValueSlot(0), shape, dtype)

    def _room(self, like: Any, element: str, fill: ValueSlot | float | None = None) -> _Room:
        """A new twin for the array or the number `like`, filled with `fill` if that is given."""
        shape = like.shape if isinstance(like, Array) else (1,)
        if isinstance(like, Array) and self.forward.by_offsets:
            flat = self._empty((like.span,), element)
            room = _Room(self.schedule.made(partial(_strided, like), flat), like.span, flat)
        else:
            array = self._empty(shape, element)
            room = _Room(array, math.prod(shape), array if len(shape) == 1 else None)
        if isinstance(fill, ValueSlot) and element == "f64":
            bits = self.schedule.made(kernels.bits_of, fill)
            self._over(room.size, kernels.fill_float64, self._flat(room), bits)
        elif fill is not None:
            self._over(room.size, kernels.fill, self._flat(room), fill)
        return room

    def _flat(self, room: _Room) -> ValueSlot:
        return room.flat or self.schedule.made(methodcaller("reshape", -1), room.array)

    def _over(self, size: int, kernel: Any, *values: Any) -> None:
        if size:
            self.schedule.launch(kernel[-(-size // kernels.LANES)], *values)

    def _seed(self, place: int, given: ValueSlot, kind: SeedKind) -> Any:
        """The seed as the kernel takes it. A number becomes a filled array.

        The user's array is copied only if the kernel would change it, or needs other strides.
        """
        (_, element, sharing), out = self.twins[place], self.arguments[place]

        def prepared(like: Array, seed: ValueSlot, alike: bool) -> ValueSlot:
            if (alike or not self.forward.by_offsets) and sharing is Sharing.ONCE:
                return seed
            room = self._room(like, element, 0.0 if self.forward.by_offsets else None)
            self._over(like.size, kernels.copy, seed, room.array)
            return room.array

        if kind.alike is None:
            return each_of(out, lambda like: self._room(like, element, given).array)
        if not isinstance(out, list):
            return prepared(out, given, *kind.alike)
        items = (self.schedule.made(getitem, given, i) for i in range(len(out)))
        return list(map(prepared, out, items, kind.alike))

    def _type(self, place: int) -> str:
        """The type in which this input's gradient is summed."""
        element = self.forward.inputs[place].element
        if place in self.twins:
            return self.twins[place].element
        return wide(element) if self.factors[place] > 1 else result_type(element)

    def _gradient(self, place: int) -> Any:
        whole = (
            place in self.layout.decision.covered if place in self.twins else self.factors[place]
        )
        room = lambda like: self._room(like, self._type(place), None if whole else 0.0)
        return each_of(self.arguments[place], room)

    def _result(self, place: int, room: Any) -> Any:
        element = result_type(self.forward.inputs[place].element)

        def finished(like: Any, summed: _Room) -> Any:
            if element != self._type(place):
                narrow = self._room(like, element)
                self._over(summed.size, kernels.copy, self._flat(summed), self._flat(narrow))
                summed = narrow
            if isinstance(like, Array):
                return summed.array
            return self.schedule.made(methodcaller("reshape", ()), summed.array)

        return each_of(self.arguments[place], finished, room)

    def _given(self, parameter: DerivedParameter) -> Any:
        key = parameter.key
        match parameter.role:
            case "argument":
                return each_of(self.arguments[key], lambda x: getattr(x, "owner", x))
            case "twin":
                return self.arrays[key]
            case "tape":
                type, turns = tape_type(*key), max(self.layout.decision.turns[key[0]], 1)
                return self._empty((math.prod(self.layout.grid), turns, *type.shape), type.element)
            case "product":
                self.handed[key] = self._empty(key.shape(self.arguments), product_type(key))
                return self.handed[key]
        return self.layout.blocks

    def _factor(self, array: Any, masked: bool) -> Any:
        if not masked:
            return array.owner
        clean = self._new(array.shape, array.dtype)
        self._over(array.size, kernels.finite, array.owner, clean)
        return clean

    def _factors(self, product: Product) -> None:
        """Launches the factors' gradients. For `left @ right`: `d @ right.T` and `left.T @ d`."""
        left, right, store = product.left, product.right, product.store
        d = self.arrays[store.place] if store else self.handed[product]
        element = product.op.inputs[0].type.element
        if not (store and self.twins[store.place].element == element):
            element = factor_type(element)
        for factor, other in ((left, right), (right, left)):
            if factor.place in self.forward.wrt:
                known = self._factor(self.arguments[other.place], product.masked), not other.flipped
                pair = [(d, False), known] if factor is left else [known, (d, False)]
                if factor.flipped:
                    pair = [(array, not flipped) for array, flipped in reversed(pair)]
                out, ((x, flip_x), (y, flip_y)) = self.arrays[factor.place], pair
                shape = self.arguments[factor.place].shape
                kernel, tiles = kernels.product_tiles(shape, BITS[element], sms_of(self.device))
                adds, dtype = factor.place in self.filled, getattr(ct, dtype_name(element))
                values = x, y, out, flip_x, flip_y, adds, dtype, *tiles
                self.schedule.launch(kernel[kernels.product_grid], *values)
                self.filled.add(factor.place)


@cache
def _dtype_of(element: str) -> np.dtype:
    return named_dtype(dtype_name(element).rstrip("_"))


@cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def _empty_tensor(like: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Work on tensors alone goes to PyTorch's stream, which its allocator follows by itself."""
    return sys.modules["torch"].empty(shape, dtype=dtype, device=like.device)


def _strided(like: Array, flat: Any) -> Any:
    if is_tensor(flat):
        return flat.as_strided(like.shape, like.strides)
    layout = Array("", 0, like.shape, like.strides, flat.dtype, like.device, False, None)
    return like.device.view(flat.view(np.uint8), layout, flat.dtype)
