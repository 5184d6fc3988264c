"""One backward pass: its new arrays, and the launches that fill them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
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
from gpulab.derive.gradients.terms import wide
from gpulab.derive.ownership import Sharing
from gpulab.runtime.arrays import Argument, Array, named_dtype
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import describe
from gpulab.runtime.kernel import Launcher
from gpulab.runtime.tensors import is_tensor
from gpulab.tileir.ir import BITS
from gpulab.tileir.printer.literals import dtype_name


def sms_of(device: Device) -> int:
    """The CPU backend runs what a typical card of the default architecture would."""
    return getattr(device, "sms", architecture(DEFAULT).sms)


class Layout(NamedTuple):
    """All of a backward pass that holds for any arrays of the same shapes and strides."""

    decision: Decision
    derived: Derived | None
    grid: tuple[int, ...]
    blocks: int  # of the forward, along the axis on which a block takes many
    saved_bytes: int


class _Room(NamedTuple):
    """A new array, and all of its memory as one axis."""

    array: Any
    flat: Any


def each_of(given: Any, function: Callable[..., Any], *others: Any) -> Any:
    """For an array, or for the items of a list."""
    return (
        list(map(function, given, *others)) if isinstance(given, list) else function(given, *others)
    )


class Pass:
    """To be made where `device.empty` may be called. Inputs are known by their places."""

    def __init__(
        self,
        forward: Forward,
        layout: Layout,
        arguments: Mapping[int, Argument],
        seeds: Mapping[int, Any],
        first: Array,
    ) -> None:
        self.forward, self.layout, self.arguments = forward, layout, arguments
        self.device, self.like = first.device, first.owner
        self.launches: list[tuple[Launcher, tuple]] = []
        self.recipe = layout.decision.recipe
        self.twins = {twin.place: twin for twin in self.recipe.twins}
        self.arrays = {place: self._seed(place, seed) for place, seed in seeds.items()}
        factors = (
            each for product in self.recipe.products for each in (product.left, product.right)
        )
        self.factors = Counter(factor.place for factor in factors)
        self.filled = set(self.twins)
        rooms = {place: self._gradient(place) for place in forward.wrt}
        self.arrays |= {place: each_of(room, lambda x: x.array) for place, room in rooms.items()}
        self.handed: dict[Product, Any] = {}
        if derived := layout.derived:
            values = tuple(map(self._given, derived.parameters))
            self.launches.append((derived.kernel[layout.grid], values))
        for product in self.recipe.products:
            self._factors(product)
        self.gradients = {place: self._result(place, room) for place, room in rooms.items()}

    def _empty(self, shape: tuple[int, ...], element: str) -> Any:
        return self.device.empty(self.like, shape, named_dtype(dtype_name(element).rstrip("_")))

    def _room(self, like: Any, element: str, fill: float | None = None) -> _Room:
        """For the twin of an array or a number."""
        shape = like.shape if isinstance(like, Array) else (1,)
        if isinstance(like, Array) and self.forward.by_offsets:
            flat = self._empty((like.span,), element)
            room = _Room(self._strided(flat, like), flat)
        else:
            room = _Room(array := self._empty(shape, element), array.reshape(-1))
        if fill is not None:
            self._over(room.flat.shape, kernels.fill, room.flat, float(fill))
        return room

    def _strided(self, flat: Any, like: Array) -> Any:
        if is_tensor(flat):
            return flat.as_strided(like.shape, like.strides)
        layout = Array("", 0, like.shape, like.strides, flat.dtype, self.device, False, None)
        return self.device.view(flat.view(np.uint8), layout, flat.dtype)

    def _over(self, shape: tuple[int, ...], kernel: Any, *values: Any) -> None:
        if size := math.prod(shape):
            self.launches.append((kernel[ct.cdiv(size, kernels.LANES)], values))

    def _seed(self, place: int, given: Any) -> Any:
        """The user's own, unless the kernel would change it or can't read it as it is."""
        _, element, sharing = self.twins[place]

        def prepared(like: Array, seed: Any) -> Any:
            if isinstance(seed, int | float):
                return self._room(like, element, seed).array
            fits = not self.forward.by_offsets or describe("seed", seed).strides == like.strides
            if fits and sharing is Sharing.ONCE:
                return seed
            room = self._room(like, element, 0 if self.forward.by_offsets else None)
            self._over(like.shape, kernels.copy, seed, room.array)
            return room.array

        return each_of(self.arguments[place], prepared, given)

    def _type(self, place: int) -> str:
        """That in which a gradient is summed."""
        element = self.forward.inputs[place].element
        if place in self.twins:
            return self.twins[place].element
        return wide(element) if self.factors[place] > 1 else result_type(element)

    def _gradient(self, place: int) -> Any:
        whole = (
            place in self.layout.decision.covered if place in self.twins else self.factors[place]
        )
        room = lambda like: self._room(like, self._type(place), None if whole else 0)
        return each_of(self.arguments[place], room)

    def _result(self, place: int, room: Any) -> Any:
        element = result_type(self.forward.inputs[place].element)

        def finished(like: Any, summed: _Room) -> Any:
            if element != self._type(place):
                narrow = self._room(like, element)
                self._over(summed.flat.shape, kernels.copy, summed.flat, narrow.flat)
                summed = narrow
            return summed.array if isinstance(like, Array) else summed.array.reshape(())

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
        clean = self.device.empty(self.like, array.shape, array.dtype)
        self._over(array.shape, kernels.finite, array.owner, clean)
        return clean

    def _factors(self, product: Product) -> None:
        """Of `left @ right`, they are `d @ right.T` and `left.T @ d`."""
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
                kernel, tiles = kernels.product_tiles(out.shape, BITS[element], sms_of(self.device))
                adds, dtype = factor.place in self.filled, getattr(ct, dtype_name(element))
                values = x, y, out, flip_x, flip_y, adds, dtype, *tiles
                self.launches.append((kernel[kernels.product_grid], values))
                self.filled.add(factor.place)
