"""Tiles with operators, which add their ops to a builder and broadcast as late as they can."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpulab.tileir.builder import Builder
from gpulab.tileir.ir import FLOAT_BITS, Value

Shape = tuple[int, ...]


def wide(element: str) -> str:
    """The type in which a gradient is computed."""
    return "f64" if element == "f64" else "f32"


def is_float(value: Value) -> bool:
    return value.type.element in FLOAT_BITS


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the program being built. It stands for any tile that it can be broadcast to.

    A constant has its `number`. A negation has its operand as `opposite`, so that `a + -b` can be
    written as `a - b`.
    """

    b: Builder
    value: Value
    number: float | None = None
    opposite: "Term | None" = None

    @property
    def shape(self) -> Shape:
        return self.value.type.shape

    @property
    def element(self) -> str:
        return self.value.type.element

    def _made(self, name: str, *others: Value, **named: Any) -> "Term":
        return Term(self.b, self.b.op(name, self.value, *others, **named))

    def reshaped(self, shape: Shape) -> "Term":
        return self if shape == self.shape else self._made("reshape", shape=shape)

    def ranked(self, rank: int) -> "Term":
        return self.reshaped((1,) * (rank - len(self.shape)) + self.shape)

    def spread(self, shape: Shape) -> "Term":
        """With exactly this shape."""
        if self.number is not None:
            return Term(self.b, self.b.constant(self.number, self.element, shape), self.number)
        ranked = self.ranked(len(shape))
        return ranked if ranked.shape == shape else ranked._made("broadcast", shape=shape)

    def permuted(self, order: Shape) -> "Term":
        ranked = self.ranked(len(order))
        return (
            ranked if order == tuple(sorted(order)) else ranked._made("permute", permutation=order)
        )

    def cast(self, element: str) -> "Term":
        """To a float type, or from one integer type to another."""
        if element == self.element:
            return self
        if element in FLOAT_BITS:
            return self._made("ftof" if is_float(self.value) else "itof", element=element)
        return self._made("exti" if element == "i64" else "trunci", element=element)

    def part(self, index: tuple[Value | int, ...], shape: Shape) -> "Term":
        places = (self.b.constant(i, "i32") if isinstance(i, int) else i for i in index)
        return self._made("extract", *places, shape=shape)

    def summed(self, axis: int) -> "Term":
        """The axis is kept."""
        total = Term(self.b, self.b.fold("reduce", self.value, axis, "addf", 0.0))
        return total.reshaped((*self.shape[:axis], 1, *self.shape[axis + 1 :]))

    def apply(self, name: str, *operands: "Term | float", **named: Any) -> "Term":
        """An elementwise op of `operands`, or if there are none, of this term."""
        operands = operands or (self,)
        shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Term)))
        values = (x.spread(shape).value if isinstance(x, Term) else x for x in operands)
        return Term(self.b, self.b.op(name, *values, **named))

    def compared(self, predicate: str, other: "Term | float") -> "Term":
        if is_float(self.value):
            return self.apply("cmpf", self, other, predicate=predicate, ordered=True)
        return self.apply("cmpi", self, other, predicate=predicate)

    def where(self, then: "Term | float", otherwise: "Term | float") -> "Term":
        return self.apply("select", self, then, otherwise)

    def times(self, factor: "Term") -> "Term":
        """A product that is 0 if either side is, even if the other is NaN or infinite."""
        if factor.number and math.isfinite(factor.number):
            return self * factor
        product = self * factor
        self.b.last.attrs["absorbing"] = True
        return product

    def _arithmetic(self, verb: str, x: "Term | float", y: "Term | float") -> "Term":
        return self.apply(verb + ("f" if is_float(self.value) else "i"), x, y)

    def __add__(self, other: "Term | float") -> "Term":
        if isinstance(other, Term) and other.opposite:
            return self - other.opposite
        return self._arithmetic("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self._arithmetic("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return self._arithmetic("mul", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("divf", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.apply("divf", other, self)

    def __neg__(self) -> "Term":
        return replace(self.apply("negf"), opposite=self)


def constant(b: Builder, number: float, element: str) -> Term:
    return Term(b, b.constant(number, element), number)


def lanes(b: Builder, shape: Shape, axis: int, element: str = "i32") -> Term:
    """Each element's place along an axis of such a tile."""
    places = Term(b, b.op("iota", element=element, shape=(shape[axis],)))
    return places.reshaped((shape[axis],) + (1,) * (len(shape) - 1 - axis))
