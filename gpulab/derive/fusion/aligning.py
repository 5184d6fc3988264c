"""Restates a formula on a neighbour's views of the same memory: transposed, or reshaped."""

from collections.abc import Callable
from dataclasses import replace
from itertools import permutations

from gpulab.derive.fusion.elementwise import ElementAccess, ElementFormula, ElementIndex
from gpulab.derive.fusion.extents import Extent
from gpulab.derive.fusion.stages import LaunchStage, StageArgument, array_argument
from gpulab.runtime.describing import describe
from gpulab.tileir.printer.specs import ArraySpec


def aligned(formula: ElementFormula, host: LaunchStage) -> ElementFormula:
    """The formula on the host's views of the memory that they share, or as it is if that fails."""
    for theirs in (host.arrays[extent] for extent in dict.fromkeys(host.targets.values())):
        for ours in dict.fromkeys(access.extent for access in formula.accesses):
            other = theirs.extent
            same = (ours.address, ours.size, ours.dtype) == (other.address, other.size, other.dtype)
            written = ours in formula.written or other in host.written
            if same and written and ours not in host.touched:
                new = _transposed(formula, ours, theirs) or _reshaped(formula, ours, other)
                formula = new or formula
    return formula


def _changed(
    formula: ElementFormula, change: Callable[[ElementAccess], ElementAccess]
) -> ElementFormula:
    steps = [change(step) if isinstance(step, ElementAccess) else step for step in formula.steps]
    return replace(formula, steps=steps, writes=[(change(to), n) for to, n in formula.writes])


def _transposed(
    formula: ElementFormula, ours: Extent, theirs: StageArgument
) -> ElementFormula | None:
    def axes(extent: Extent) -> list[tuple[int, int]]:
        return [(n, stride * (n > 1)) for n, stride in zip(*extent[1:3], strict=True)]

    old, new = axes(ours), axes(theirs.extent)
    if sorted(old) != sorted(new):
        return None
    order = next(p for p in permutations(range(len(old))) if [old[i] for i in p] == new)

    def change(access: ElementAccess) -> ElementAccess:
        if access.extent != ours:
            return access
        along, fixed = tuple(access.axes[i] for i in order), tuple(access.fixed[i] for i in order)
        return ElementAccess(access.op, _on(access.argument, theirs.value), along, fixed)

    return _changed(formula, change)


def _reshaped(formula: ElementFormula, ours: Extent, theirs: Extent) -> ElementFormula | None:
    """The formula in the shape of `theirs`, or None if it can't take that.

    Contiguous arrays take the new shape. An array that follows only the last axis, as a bias does,
    stays as it is, so that axis must keep its length.
    """
    old, new = formula.shape, theirs.shape
    if ours.shape != old or not (new and ours.in_row_order and theirs.in_row_order):
        return None
    if any(isinstance(step, ElementIndex) for step in formula.steps):
        return None
    changes: dict[ElementAccess, ElementAccess] = {}
    for access in formula.accesses:
        followed = [axis for axis in access.axes if axis is not None]
        if access.spans(old) and followed == sorted(followed) and access.extent.in_row_order:
            owner, name = access.argument.value.owner, access.argument.name
            if not hasattr(owner, "reshape"):
                return None
            array = describe(name, owner.reshape(new))
            if array.address != access.extent.address or not Extent.of(array).in_row_order:
                return None
            axes = tuple(range(len(new)))
            changes[access] = ElementAccess(
                access.op, _on(access.argument, array), axes, (0,) * len(new)
            )
        elif not followed or (followed == [len(old) - 1] and old[-1] == new[-1]):
            along = tuple(None if axis is None else len(new) - 1 for axis in access.axes)
            changes[access] = access._replace(axes=along)
        else:
            return None
    return replace(_changed(formula, changes.__getitem__), shape=new)


def _on(argument: StageArgument, array: object) -> StageArgument:
    assert isinstance(argument.spec, ArraySpec)
    return array_argument(argument.name, argument.spec, array)  # type: ignore[arg-type]
