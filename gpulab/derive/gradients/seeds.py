"""Checks a seed against its output."""

from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpulab.derive.gradients.recipes import result_type
from gpulab.derive.inputs import Input
from gpulab.errors import LaunchError
from gpulab.runtime.arrays import Array
from gpulab.runtime.describing import describe, is_array
from gpulab.runtime.devices import common_device
from gpulab.tileir.printer.literals import element_of


class SeedKind(NamedTuple):
    """All that a schedule depends on. `alike` is None for a number.

    Otherwise it tells, for each array, whether it has the strides of its output.
    """

    element: str
    alike: tuple[bool, ...] | None


def checked_seed(output: Input, out: Any, seed: Any) -> tuple[Any, SeedKind]:
    """The seed as a schedule takes it, and its kind. `out` is the output's array, or its list."""
    if seed is None:
        raise LaunchError(
            f"`{output.name}` needs a seed: an array of its shape, or a number. To leave it out, "
            "name the other outputs in gl.grad's `of`."
        )
    if isinstance(seed, Real):
        try:
            return float(seed), SeedKind(result_type(output.element), None)
        except OverflowError:
            raise LaunchError(f"The seed for `{output.name}` is too large for a float.") from None
    if not isinstance(out, list):
        element, alike = _kind(out, seed)
        return seed, SeedKind(element, (alike,))
    if not (isinstance(seed, list | tuple) and len(seed) == len(out)):
        raise LaunchError(f"The seed for `{output.name}` must be a list of {len(out)} arrays.")
    elements, each_alike = zip(*map(_kind, out, seed), strict=True)
    if len(set(elements)) > 1:
        raise LaunchError(f"The seeds for `{output.name}` must have one dtype.")
    return seed, SeedKind(elements[0], each_alike)


def _kind(out: Array, seed: Any) -> tuple[str, bool]:
    if not is_array(seed):
        raise LaunchError(
            f"The seed for `{out.name}` must be an array or a number, not a {type(seed).__name__}."
        )
    array = describe(f"seeds[{out.name!r}]", seed)
    if array.device is not out.device:
        common_device([out, array])
    if array.shape != out.shape:
        raise LaunchError(f"`{out.name}` has shape {out.shape}, but its seed has {array.shape}.")
    if (element := _float_element(array.dtype)) is None:
        raise LaunchError(f"The seed for `{out.name}` must hold floats, not {array.dtype.name}.")
    return element, array.strides == out.strides


@cache
def _float_element(dtype: np.dtype) -> str | None:
    return element_of(dtype.name) if "float" in dtype.name else None
