"""Integer formulas: polynomials in symbols, and in a few functions of other formulas.

A form's numbers never wrap, and a kernel's do. Its `provisos` say when the two agree.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Bounds = tuple[int, int]  # the least and the greatest


@dataclass(frozen=True)
class Atom:
    """A function of `arguments`, or a symbol such as block 0, which lies within `bounds`."""

    name: str
    number: int = 0
    arguments: tuple["Form", ...] = ()
    bounds: Bounds = (0, 0)

    @property
    def form(self) -> "Form":
        return _form([((self,), 1)], *self.arguments)

    def __str__(self) -> str:
        if self.name in _FUNCTIONS:
            return f"{self.name}({', '.join(map(str, self.arguments))})"
        return f"{self.name}{self.number}"


class Proviso(NamedTuple):
    """The condition that `form` lies within `bounds`."""

    form: "Form"
    bounds: Bounds

    def holds(self) -> bool:
        return self.bounds[0] <= self.form.bounds[0] and self.form.bounds[1] <= self.bounds[1]


@dataclass(frozen=True)
class Form:
    """A sum of `terms`, each a product of atoms and its coefficient. Equal sums compare equal."""

    terms: tuple[tuple[tuple[Atom, ...], int], ...] = ()
    provisos: frozenset[Proviso] = field(default=frozenset(), compare=False)

    def __add__(self, other: "Form | int") -> "Form":
        other = constant(other)
        return _form(self.terms + other.terms, self, other)

    def __mul__(self, other: "Form | int") -> "Form":
        other = constant(other)
        return _form(((a + b, m * n) for a, m in self.terms for b, n in other.terms), self, other)

    def __sub__(self, other: "Form | int") -> "Form":
        return self + other * -1

    def __floordiv__(self, other: "Form | int") -> "Form":
        return call("div", self, constant(other))

    def __mod__(self, other: "Form | int") -> "Form":
        return call("mod", self, constant(other))

    def __str__(self) -> str:
        products = (
            " * ".join(map(str, atoms if n == 1 and atoms else (n, *atoms)))
            for atoms, n in self.terms
        )
        return " + ".join(products).replace("+ -1 * ", "- ").replace("+ -", "- ") or "0"

    __repr__ = __str__

    @property
    def number(self) -> int | None:
        """Its value, if it is a constant."""
        return None if any(atoms for atoms, _ in self.terms) else sum(n for _, n in self.terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is just one."""
        match self.terms:
            case [[[atom], 1]]:
                return atom
        return None

    def atoms(self) -> Iterator[Atom]:
        """At any depth, with repeats."""
        for atom in (atom for atoms, _ in self.terms for atom in atoms):
            yield atom
            for argument in atom.arguments:
                yield from argument.atoms()

    @cached_property
    def bounds(self) -> Bounds:
        """Its least and its greatest value. They may be too wide, but never too narrow."""
        low = high = 0
        for atoms, n in self.terms:
            ends = n, n
            for atom in atoms:
                ends = _spanned(x * y for x in ends for y in _bounds(atom))
            low, high = low + ends[0], high + ends[1]
        return low, high

    def span(self, bounds_of: Callable[[Atom], Bounds]) -> Bounds:
        """Its bounds, given those of each symbol. This is quicker than `replaced` and `bounds`.

        `bounds_of` isn't asked for a loop's counter, whose bounds follow from the loop's.
        """
        low = high = 0
        for atoms, n in self.terms:
            ends = n, n
            for atom in atoms:
                other = _span(atom, bounds_of)
                ends = _spanned([x * y for x in ends for y in other])
            low, high = low + ends[0], high + ends[1]
        return low, high

    def provided(self, *others: "Form") -> "Form":
        """With the provisos of `others` too."""
        return Form(self.terms, self.provisos.union(*(other.provisos for other in others)))

    def within(self, low: int, high: int) -> "Form":
        """With the proviso that it lies within these bounds."""
        proviso = Proviso(Form(self.terms), (low, high))
        return self if proviso.holds() else Form(self.terms, self.provisos | {proviso})

    def replaced(self, new: Callable[[Atom], "Form | None"]) -> "Form":
        """With `new(atom)` for each atom for which that isn't None. The provisos stay as they are."""

        def replace(atom: Atom) -> Form:
            if (found := new(atom)) is not None:
                return found
            arguments = tuple(argument.replaced(new) for argument in atom.arguments)
            if atom.name in _FUNCTIONS:
                return call(atom.name, *arguments)
            return Atom(atom.name, atom.number, arguments, atom.bounds).form

        products = (math.prod(map(replace, atoms), start=constant(n)) for atoms, n in self.terms)
        return sum(products, Form((), self.provisos))

    def evaluate(self, value_of: Callable[[Atom], Any]) -> Any:
        """`value_of` gives each symbol's value, as an integer or an array of them."""

        def value(atom: Atom) -> Any:
            if atom.name not in _FUNCTIONS:
                return value_of(atom)
            return _FUNCTIONS[atom.name].value(*(x.evaluate(value_of) for x in atom.arguments))

        return sum(math.prod(map(value, atoms), start=n) for atoms, n in self.terms)


def _form(terms: Iterable[tuple[tuple[Atom, ...], int]], *sources: Form) -> Form:
    sums: Counter[tuple[Atom, ...]] = Counter()
    for atoms, n in terms:
        sums[tuple(sorted(atoms, key=repr)) if len(atoms) > 1 else atoms] += n
    ordered = sorted(sums.items(), key=lambda term: (not term[0], repr(term[0])))
    return Form(tuple(term for term in ordered if term[1])).provided(*sources)


def constant(number: Form | int) -> Form:
    return number if isinstance(number, Form) else Form((((), number),) if number else ())


def symbol(name: str, number: int, low: int, high: int) -> Form:
    return constant(low) if low == high else Atom(name, number, (), (low, high)).form


def lane(axis: int, length: int) -> Form:
    """An element's place along an axis of its tile."""
    return symbol("lane", axis, 0, length - 1)


def call(name: str, *arguments: Form) -> Form:
    """One of the functions below, simplified. A divisor counts as positive: that is a proviso."""
    function = _FUNCTIONS[name]
    if function.divides:
        arguments = arguments[0], arguments[1].within(1, 2**64)
    simple = function.simplified(*arguments)
    if simple is None:
        atom = Atom(name, 0, arguments)
        low, high = _bounds(atom)
        simple = constant(low) if low == high else atom.form
    return simple.provided(*arguments)


def _spanned(numbers: Iterable[int]) -> Bounds:
    ordered = sorted(numbers)
    return ordered[0], ordered[-1]


def _bounds(atom: Atom) -> Bounds:
    given = [argument.bounds for argument in atom.arguments]
    if atom.name == "counter":  # its arguments are the loop's start, stop and step
        return given[0][0], max(given[0][0], given[1][1] - 1)
    if atom.name not in _FUNCTIONS:
        return atom.bounds
    if _FUNCTIONS[atom.name].divides:
        given[1] = max(given[1][0], 1), max(given[1][1], 1)
    return _FUNCTIONS[atom.name].bounds(*given)


def _span(atom: Atom, bounds_of: Callable[[Atom], Bounds]) -> Bounds:
    if atom.name != "counter" and atom.name not in _FUNCTIONS:
        return bounds_of(atom)
    given = [argument.span(bounds_of) for argument in atom.arguments]
    if atom.name == "counter":
        (start, latest), (_, stop), (step, longest) = given
        steady = start == latest and step == longest > 0
        return start, max(start, stop - 1 - ((stop - 1 - start) % step if steady else 0))
    function = _FUNCTIONS[atom.name]
    if function.divides:
        given[1] = max(given[1][0], 1), max(given[1][1], 1)
    if all(low == high for low, high in given):
        return (value := int(function.value(*(low for low, _ in given)))), value
    return function.bounds(*given)


def _divided(x: Form, y: Form) -> tuple[Form, Form] | tuple[None, None]:
    """The quotient and the remainder by a constant, if they need no `div` or `mod`.

    That is so if the terms that `y` doesn't divide always have one quotient, as in `(64 * block0 +
    lane0) // 64`.
    """
    if (divisor := y.number or 0) > 0:
        multiples = _form((atoms, n // divisor) for atoms, n in x.terms if n % divisor == 0)
        low, high = (end // divisor for end in (x - multiples * divisor).bounds)
        if low == high:
            return multiples + low, x - (multiples + low) * divisor
    return None, None


def _chosen(condition: Form, x: Form, y: Form) -> Form | None:
    if condition.number is not None or x == y:
        return x if condition.number else y
    return condition if (x.number, y.number) == (1, 0) else None


def _ordered(x: Form, y: Form) -> tuple[Form, Form] | tuple[None, None]:
    """The smaller and the larger, if their bounds decide that."""
    low, high = (x - y).bounds
    return (x, y) if high <= 0 else (y, x) if low >= 0 else (None, None)


class _Operator(NamedTuple):
    value: Callable[..., Any]
    bounds: Callable[..., Bounds]
    simplified: Callable[..., Form | None] = lambda *_: None
    divides: bool = False


# `div` and `mod` round down, as Python does, and `rem` takes its sign from `x`. A truth is 0 or 1.
_FUNCTIONS = {
    "div": _Operator(
        np.floor_divide,
        lambda x, y: _spanned(a // b for a in x for b in y),
        lambda x, y: _divided(x, y)[0],
        divides=True,
    ),
    "mod": _Operator(
        np.mod,
        lambda x, y: (0, y[1] - 1 if x[0] < 0 else min(x[1], y[1] - 1)),
        lambda x, y: _divided(x, y)[1],
        divides=True,
    ),
    "rem": _Operator(
        np.fmod,
        lambda x, y: (1 - y[1], y[1] - 1),
        lambda x, y: x % y if x.bounds[0] >= 0 else None,
        divides=True,
    ),
    "min": _Operator(
        np.minimum, lambda x, y: (min(x[0], y[0]), min(x[1], y[1])), lambda x, y: _ordered(x, y)[0]
    ),
    "max": _Operator(
        np.maximum, lambda x, y: (max(x[0], y[0]), max(x[1], y[1])), lambda x, y: _ordered(x, y)[1]
    ),
    "negative": _Operator(lambda x: (x < 0) * 1, lambda x: (int(x[1] < 0), int(x[0] < 0))),
    "zero": _Operator(lambda x: (x == 0) * 1, lambda x: (int(x == (0, 0)), int(x[0] <= 0 <= x[1]))),
    "where": _Operator(np.where, lambda condition, x, y: _spanned(x + y), _chosen),
}
