"""Checks a launch's arguments, and finds what the compiler may assume of them."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.tile import compilation

from gpulab.errors import LaunchError
from gpulab.frontend import constraints
from gpulab.frontend.cutile import Annotation
from gpulab.runtime.arrays import Argument, Array, overlapping_groups
from gpulab.runtime.describing import describe, is_array, library_of
from gpulab.runtime.devices import common_device

Part = tuple[str, Annotation, Any]  # a value, with its name and its annotation
_TORCHS = "torch", "dtype"


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass instance by name, or None for any other value, or for an array."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Array) or is_array(value):
        return None
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def map_leaves(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """Applies `function(name, leaf)` inside lists, tuples and dataclasses."""
    if isinstance(value, list | tuple):
        items = [map_leaves(function, f"{name}[{i}]", item) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if (fields := fields_of(value)) is not None:
        copy = object.__new__(type(value))
        for key, item in fields.items():
            object.__setattr__(copy, key, map_leaves(function, f"{name}.{key}", item))
        return copy
    return function(name, value)


def parts_of(name: str, annotation: Annotation, value: Any) -> list[Part] | None:
    """The items of a tuple or a dataclass, which a kernel gets one by one. None for all else."""
    if isinstance(value, tuple):
        return [(f"{name}[{i}]", annotation.item(i), item) for i, item in enumerate(value)]
    fields = fields_of(value)
    return None if fields is None else [(f"{name}.{k}", annotation, x) for k, x in fields.items()]


def is_run_time_number(annotation: Annotation, value: Any) -> bool:
    return isinstance(value, int | float) and not (
        annotation.constant or isinstance(value, enum.Enum)
    )


def plain_scalar(name: str, value: Any) -> Any:
    """Python's numbers and cuTile's dtypes, in place of NumPy's and PyTorch's."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, type) and issubclass(value, np.generic):
        value = np.dtype(value)
    if isinstance(value, np.dtype) or (library_of(value), type(value).__name__) == _TORCHS:
        return constraints.cutile_dtype(str(value).removeprefix("torch.")) or value
    return value


class Assumptions(NamedTuple):
    """cuTile's constraints, which also say which arrays overlap, and a hashable `key` for them."""

    constraints: list[Any]
    key: tuple


class Binding:
    """The checked arguments of one launch. `arguments` are those that are passed at run time."""

    def __init__(self, parts: Sequence[Part], known: Assumptions | None = None) -> None:
        self.arrays: list[Array] = []
        parts = [(name, kind, map_leaves(self._describe, name, x)) for name, kind, x in parts]
        self.device = common_device(self.arrays)
        self.constraints, self.key = self.assumptions = known or _assumptions(parts, self.arrays)
        self.arguments: list[Argument] = list(_arguments(parts))
        self.scalars = tuple(x for x in self.arguments if isinstance(x, int | float))

    def _describe(self, name: str, value: Any) -> Any:
        if not is_array(value) and not isinstance(value, Array):
            return value
        self.arrays.append(describe(name, value))
        return self.arrays[-1]


def _arguments(parts: Sequence[Part]) -> Iterator[Argument]:
    for name, annotation, value in parts:
        if isinstance(value, Array | list) or is_run_time_number(annotation, value):
            yield value
        else:
            yield from _arguments(parts_of(name, annotation, value) or ())


def _assumptions(parts: Sequence[Part], arrays: list[Array]) -> Assumptions:
    shared = (group for group in overlapping_groups(arrays) if len(group) > 1)
    by_first_use = sorted(shared, key=lambda group: min(map(arrays.index, group)))
    groups = {a: f"g{number}" for number, group in enumerate(by_first_use) for a in group}
    key: list[Any] = []

    def constraint(name: str, annotation: Annotation, value: Any) -> Any:
        if (inner := parts_of(name, annotation, value)) is not None:
            key.append(len(inner) if isinstance(value, tuple) else type(value))
            items = [constraint(*part) for part in inner]
            if isinstance(value, tuple):
                return compilation.TupleConstraint(items)
            return compilation.DataclassConstraint(type(value), items)
        if isinstance(value, Array | list):
            if annotation.constant:
                raise LaunchError(f"`{name}` is a ct.Constant, so it can't be an array or a list.")
            items = value if isinstance(value, list) else [value]
            if not items or not all(isinstance(item, Array) for item in items):
                raise LaunchError(
                    f"`{name}` must be a list of one or more arrays. For numbers, use a tuple."
                )
            make = constraints.of_list if items is value else constraints.of_arrays
            among = sorted({groups[item] for item in items if item in groups})
            key.append(make(name, annotation, items, among))
        elif is_run_time_number(annotation, value):
            key.append(constraints.of_scalar(name, annotation, value))
        else:
            same = value if isinstance(value, Hashable) else None
            key.append((type(value), value.hex() if isinstance(value, float) else same))
            return constraints.of_constant(name, value)
        return key[-1]

    return Assumptions([constraint(*part) for part in parts], tuple(key))
