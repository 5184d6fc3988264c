"""Refuses the calls whose arrays share memory in a way that would make the gradient wrong."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from gpulab.derive.fusion.extents import Extent
from gpulab.derive.gradients.forward import Forward
from gpulab.errors import LaunchError
from gpulab.runtime.arrays import Array, overlapping_groups
from gpulab.runtime.tile_call import TileCall


def require_apart(
    forward: Forward, call: TileCall, only_read: Collection[int], written: Collection[int]
) -> None:
    """No array that the kernel writes may overlap an input, or another that has a seed.

    The backward pass would read the input's new values, or give one element's seed to two writes.
    `only_read` and `written` have the places of arrays.
    """
    arguments = dict(zip(forward.inputs, call.binding.arguments, strict=True))
    inputs, outputs = {*_arrays(arguments, only_read)}, {*_arrays(arguments, forward.of)}
    writers = {*_arrays(arguments, written)}
    for group in overlapping_groups(call.arrays):
        for out, x in product(filter(writers.__contains__, group), group):
            if x is out or not (x in inputs or x in outputs):
                continue
            if Extent.of(out).overlaps(Extent.of(x)):
                raise LaunchError(
                    f"The call has no gradient: `{out.name}` shares memory with `{x.name}`, which "
                    "it may overwrite. Give it an array of its own, or a view with other elements."
                )
            if forward.by_offsets and x in inputs and x.address < out.end and out.address < x.end:
                raise LaunchError(
                    f"The call has no gradient: `{out.name}` lies between the elements of "
                    f"`{x.name}`, and a kernel that uses strides or raw memory may read there. "
                    f"Give `{out.name}` an array of its own."
                )


def require_own_elements(forward: Forward, arguments: Mapping[int, Any]) -> None:
    """No two indices of an output may be one element, nor of an input whose twin has its strides."""
    for out in _arrays(arguments, forward.of):
        if Extent.of(out).may_overlap_itself:
            raise LaunchError(
                f"The call has no gradient: with shape {out.shape} and strides {out.strides}, "
                f"elements of the output `{out.name}` may share memory. Pass a contiguous array."
            )
    for x in _arrays(arguments, forward.wrt if forward.by_offsets else ()):
        if Extent.of(x).may_overlap_itself:
            raise LaunchError(
                f"The kernel reckons with strides, so a gradient needs those of `{x.name}`, "
                "whose elements share memory. Pass a contiguous copy."
            )


def _arrays(arguments: Mapping[int, Any], places: Iterable[int]) -> Iterator[Array]:
    """Those at these places that aren't empty, with the items of lists."""
    for given in map(arguments.__getitem__, places):
        items = given if isinstance(given, list) else [given]
        yield from (x for x in items if isinstance(x, Array) and x.size)
