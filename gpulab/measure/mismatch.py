"""Describes where an answer differs from the right one."""

import numpy as np

from gpulab.cpu.checker.findings import Finding, subscript
from gpulab.errors import Location
from gpulab.measure.closeness import Expected, Precision, numbers, wrong_elements
from gpulab.runtime.arrays import Array
from gpulab.runtime.transfer import to_numpy

_HEAT_CELLS = 64


def find_mismatch(
    array: Array,
    expected: Expected,
    precision: Precision,
    location: Location | None,
    source: str,
    cure: str,
    only: np.ndarray | None = None,
) -> Finding | None:
    """`source` names where `expected` comes from. `only` marks the elements to compare."""
    got = numbers(to_numpy(array.bits()), array.dtype)
    scale = expected.values if only is None else expected.values[only]
    rtol, atol = precision.tolerance(array.dtype, scale, expected.dtype)
    wrong = wrong_elements(got, expected.values, rtol, atol)
    if only is not None:
        wrong &= only
    count = int(np.count_nonzero(wrong))
    if not count:
        return None
    with np.errstate(all="ignore"):
        errors = abs(got[wrong].astype(np.float64) - expected.values[wrong])
    worst = np.flatnonzero(wrong)[np.nan_to_num(errors, nan=np.inf).argmax()]
    element = tuple(map(int, np.unravel_index(worst, wrong.shape)))
    message = (
        f"{count:,} of the {wrong.size:,} elements of `{array.name}` differ from {source} "
        f"(rtol {rtol:.2g}, atol {atol:.2g}). The worst is {subscript(array.name, element)}: "
        f"{got[element]!s}, not {expected.values[element]!s}. {cure}"
    )
    return Finding(
        "mismatch", location, array.name, message, element, count=count, heat=_heat(wrong)
    )


def _heat(wrong: np.ndarray) -> np.ndarray:
    """The share of wrong elements in each cell. Leading axes are stacked as rows."""
    heat = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    for axis, length in enumerate(heat.shape):
        starts = np.arange(0, length, -(-length // _HEAT_CELLS))
        sizes = np.expand_dims(np.diff(starts, append=length), 1 - axis)
        heat = np.add.reduceat(heat, starts, axis, np.float32) / sizes
    heat.flags.writeable = False
    return heat
