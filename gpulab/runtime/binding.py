"""Checks a launch's arguments, and finds what the compiler may assume of them."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cuda.tile as ct
import numpy as np
from cuda.tile import compilation

from gpulab.backends.cpu import Argument
from gpulab.backends.cpu.buffers import overlapping_groups
from gpulab.backends.cuda import devices
from gpulab.errors import LaunchError
from gpulab.frontend.cutile import Annotation
from gpulab.runtime.arrays import Array, describe, is_array, library_of

_ALIGNMENT = 16
_MAX_SPECIALIZED_RANK = 5


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def map_leaves(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """Applies `function(name, leaf)` inside lists, tuples and dataclasses."""
    if isinstance(value, list | tuple):
        items = [map_leaves(function, f"{name}[{i}]", item) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if _is_dataclass(value) and not isinstance(value, Array) and not is_array(value):
        copy = object.__new__(type(value))
        for key, item in _fields(value).items():
            object.__setattr__(copy, key, map_leaves(function, f"{name}.{key}", item))
        return copy
    return function(name, value)


def plain_scalar(name: str, value: Any) -> Any:
    """Python's numbers and cuTile's dtypes, in place of NumPy's and PyTorch's."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, type) and issubclass(value, np.generic):
        value = np.dtype(value)
    if isinstance(value, np.dtype) or (library_of(value), type(value).__name__) == (
        "torch",
        "dtype",
    ):
        return _cutile_dtype(str(value).removeprefix("torch.")) or value
    return value


def _cutile_dtype(name: str) -> Any:
    return getattr(ct, "bool_" if name == "bool" else name, None)


class Binding:
    """The arguments of one launch.

    `constraints` are what cuTile itself would assume, and beyond that they declare which arrays
    overlap. `key` is equal for bindings with equal constraints. `arguments` are the run-time ones.
    """

    def __init__(
        self, names: Sequence[str], annotations: Sequence[Annotation], values: Sequence[Any]
    ):
        self.arrays: list[Array] = []
        described = [map_leaves(self._describe, *pair) for pair in zip(names, values, strict=True)]
        self.device = _common_device(self.arrays)
        shared = (group for group in overlapping_groups(self.arrays) if len(group) > 1)
        by_first_use = sorted(shared, key=lambda group: min(map(self.arrays.index, group)))
        self._groups = {a: f"g{number}" for number, group in enumerate(by_first_use) for a in group}
        self.arguments: list[Argument] = []
        self._key: list[Any] = []
        self.constraints = list(map(self._constraint, names, annotations, described))
        self.key = tuple(self._key)
        self.scalars = tuple(x for x in self.arguments if isinstance(x, int | float))

    def _describe(self, name: str, value: Any) -> Any:
        if not is_array(value) and not isinstance(value, Array):
            return value
        self.arrays.append(value if isinstance(value, Array) else describe(name, value))
        return self.arrays[-1]

    def _constraint(self, name: str, annotation: Annotation, value: Any) -> Any:
        if isinstance(value, tuple):
            self._key.append(len(value))
            items = [
                self._constraint(f"{name}[{i}]", annotation.item(i), x) for i, x in enumerate(value)
            ]
            return compilation.TupleConstraint(items)
        if _is_dataclass(value) and not isinstance(value, Array):
            self._key.append(type(value))
            fields = [
                self._constraint(f"{name}.{k}", annotation, x) for k, x in _fields(value).items()
            ]
            return compilation.DataclassConstraint(type(value), fields)
        if isinstance(value, Array | list):
            if annotation.constant:
                raise LaunchError(f"`{name}` is a ct.Constant, so it can't be an array or a list.")
            if isinstance(value, list):
                constraint = self._list(name, annotation, value)
            else:
                constraint = self._array(name, annotation, value)
        elif (
            annotation.constant
            or not isinstance(value, int | float)
            or isinstance(value, enum.Enum)
        ):
            self._key.append(
                (type(value), value.hex() if isinstance(value, float) else _hashable(value))
            )
            return _constant(name, value)
        else:
            constraint = _scalar(name, annotation, value)
        self._key.append(constraint)
        self.arguments.append(value)
        return constraint

    def _list(self, name: str, annotation: Annotation, items: list[Any]) -> Any:
        if not items or not all(isinstance(item, Array) for item in items):
            raise LaunchError(
                f"`{name}` must be a list of one or more arrays. For numbers, use a tuple."
            )
        if len({(item.dtype, len(item.shape)) for item in items}) > 1:
            raise LaunchError(f"The arrays in `{name}` must have one dtype and one number of axes.")
        return compilation.ListConstraint(
            self._array(name, annotation, *items),
            alias_groups=(),
            elements_may_alias=True,
        )

    def _array(self, name: str, annotation: Annotation, *arrays: Array) -> Any:
        """What holds for all of `arrays`."""
        given, dtype, rank = annotation.array, arrays[0].dtype, len(arrays[0].shape)
        if given.index_dtype != ct.int64 and any(
            n >= 2**31 for a in arrays for n in a.shape + a.strides
        ):
            raise LaunchError(
                f"`{name}` has a length or a stride past 2**31 - 1. Annotate it with ct.IndexedWithInt64."
            )
        unit = _ALIGNMENT // dtype.itemsize
        infers_ones = not given.static_stride_dims

        def on_each_axis(test: Callable[[int, int], bool], yes: Any, no: Any) -> list[Any]:
            holds = (all(test(a.shape[i], a.strides[i]) for a in arrays) for i in range(rank))
            return [yes if each and rank <= _MAX_SPECIALIZED_RANK else no for each in holds]

        strides = on_each_axis(lambda _, stride: infers_ones and stride == 1, 1, None)
        shape = on_each_axis(lambda n, _: n == 1, 1, None)
        for axes, known, field in (
            (given.static_shape_dims, shape, "shape"),
            (given.static_stride_dims, strides, "strides"),
        ):
            for axis in axes:
                found = {getattr(a, field)[axis] for a in arrays} if -rank <= axis < rank else set()
                if len(found) != 1:
                    raise LaunchError(f"`{name}` has no single {field}[{axis}] to make static.")
                known[axis] = found.pop()
        return compilation.ArrayConstraint(
            _cutile_dtype(dtype.name),
            rank,
            index_dtype=given.index_dtype,
            stride_lower_bound_incl=0,
            alias_groups=sorted({self._groups[a] for a in arrays if a in self._groups}),
            may_alias_internally=any(map(_may_overlap_itself, arrays)),
            stride_constant=strides,
            shape_constant=shape,
            stride_divisible_by=on_each_axis(lambda _, stride: stride % unit == 0, unit, 1),
            shape_divisible_by=on_each_axis(lambda n, _: n % _ALIGNMENT == 0, _ALIGNMENT, 1),
            base_addr_divisible_by=1 if any(a.address % _ALIGNMENT for a in arrays) else _ALIGNMENT,
        )


def _may_overlap_itself(array: Array) -> bool:
    axes = sorted(zip(array.strides, array.shape, strict=True))
    nested = all(outer >= inner * n for (inner, n), (outer, _) in itertools.pairwise(axes))
    return 0 in array.strides or not nested


def _hashable(value: Any) -> Any:
    return value if isinstance(value, Hashable) else None


def _constant(name: str, value: Any) -> Any:
    try:
        return compilation.ConstantConstraint(value)
    except TypeError:
        cure = "Pass an array, a number, or a list, tuple or frozen dataclass of them."
        if library_of(value) in ("dask", "xarray", "pandas"):
            cure = "Convert it with gl.asarray."
        raise LaunchError(
            f"`{name}` is a {type(value).__name__}, which a kernel can't take. {cure}"
        ) from None


def _scalar(name: str, annotation: Annotation, value: float) -> Any:
    if isinstance(value, bool | float):
        return compilation.ScalarConstraint(ct.bool_ if isinstance(value, bool) else ct.float32)
    bits = 64 if annotation.wide else 32
    if not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
        cure = "" if annotation.wide else " Annotate it with ct.ScalarInt64."
        raise LaunchError(f"`{name}` is {value}, which doesn't fit in {bits} bits.{cure}")
    return compilation.ScalarConstraint(ct.int64 if annotation.wide else ct.int32)


def _common_device(arrays: list[Array]) -> int | None:
    places = {array.device: array.name for array in reversed(arrays)}
    if len(places) > 1:
        where = (
            f"`{name}` is on {'the host' if d is None else f'GPU {d}'}"
            for d, name in places.items()
        )
        raise LaunchError(f"{' but '.join(where)}. Put the arrays on one device, with gl.asarray.")
    return next(iter(places)) if places else devices.default_device()
