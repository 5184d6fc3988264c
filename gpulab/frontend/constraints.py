"""What the compiler may assume of an argument. runtime/forms.py must tell all of it apart."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import cuda.tile as ct
import numpy as np
from cuda.tile import compilation

from gpulab.errors import LaunchError
from gpulab.frontend.cutile import Annotation

ALIGNMENT = 16
_MAX_SPECIALIZED_RANK = 5


class Laid(Protocol):
    """An array's layout. Strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


def cutile_dtype(name: str) -> Any:
    return getattr(ct, "bool_" if name == "bool" else name, None)


def of_arrays(
    name: str, annotation: Annotation, arrays: Sequence[Laid], groups: Sequence[str]
) -> Any:
    """One constraint that holds for all of `arrays`.

    `groups` names the sets of overlapping arrays that they are in.
    """
    given, dtype, rank = annotation.array, arrays[0].dtype, len(arrays[0].shape)
    if given.index_dtype != ct.int64 and any(
        n >= 2**31 for a in arrays for n in a.shape + a.strides
    ):
        raise LaunchError(
            f"`{name}` has a length or a stride past 2**31 - 1. Annotate it with ct.IndexedWithInt64."
        )
    unit = ALIGNMENT // dtype.itemsize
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
        cutile_dtype(dtype.name),
        rank,
        index_dtype=given.index_dtype,
        stride_lower_bound_incl=0,
        alias_groups=groups,
        may_alias_internally=any(may_overlap_itself(a.shape, a.strides) for a in arrays),
        stride_constant=strides,
        shape_constant=shape,
        stride_divisible_by=on_each_axis(lambda _, stride: stride % unit == 0, unit, 1),
        shape_divisible_by=on_each_axis(lambda n, _: n % ALIGNMENT == 0, ALIGNMENT, 1),
        base_addr_divisible_by=1 if any(a.address % ALIGNMENT for a in arrays) else ALIGNMENT,
    )


def of_list(
    name: str, annotation: Annotation, arrays: Sequence[Laid], groups: Sequence[str]
) -> Any:
    if len({(array.dtype, len(array.shape)) for array in arrays}) > 1:
        raise LaunchError(f"The arrays in `{name}` must have one dtype and one number of axes.")
    each = of_arrays(name, annotation, arrays, groups)
    return compilation.ListConstraint(each, alias_groups=(), elements_may_alias=True)


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """What the compiler is told. Unlike `Extent`'s test, it also suspects an axis of length 1."""
    axes = sorted(zip(strides, shape, strict=True))
    nested = all(outer >= inner * n for (inner, n), (outer, _) in itertools.pairwise(axes))
    return 0 in strides or not nested


def of_constant(name: str, value: Any) -> Any:
    try:
        return compilation.ConstantConstraint(value)
    except TypeError:
        cure = "Pass an array, a number, or a list, tuple or frozen dataclass of them."
        if type(value).__module__.partition(".")[0] in ("dask", "xarray", "pandas"):
            cure = "Convert it with gl.asarray."
        raise LaunchError(
            f"`{name}` is a {type(value).__name__}, which a kernel can't take. {cure}"
        ) from None


def of_scalar(name: str, annotation: Annotation, value: float) -> Any:
    if isinstance(value, bool | float):
        return compilation.ScalarConstraint(ct.bool_ if isinstance(value, bool) else ct.float32)
    bits = 64 if annotation.wide else 32
    if not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
        cure = "" if annotation.wide else " Annotate it with ct.ScalarInt64."
        raise LaunchError(f"`{name}` is {value}, which doesn't fit in {bits} bits.{cure}")
    return compilation.ScalarConstraint(ct.int64 if annotation.wide else ct.int32)
