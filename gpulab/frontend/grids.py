"""The forms that a grid may take."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from gpulab.errors import LaunchError

Grid = tuple[int, int, int]
GridLike = int | Sequence[int] | Callable[[dict[str, Any]], int | Sequence[int]]

_LIMITS = (2**24 - 1, 65535, 65535)


def sizes_of(grid: Any) -> tuple[int, ...]:
    """One to three sizes, from an int or a sequence. As in cuTile, no axes mean one block."""
    if type(grid) is int and 0 <= grid <= _LIMITS[0]:
        return (grid,)
    try:
        axes = grid if isinstance(grid, tuple | list) else (grid,)
        sizes = tuple(map(operator.index, axes)) or (1,)
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3:
        raise LaunchError(f"The grid is {grid!r}. Give one to three integers; ct.cdiv rounds up.")
    if min(sizes) < 0:
        raise LaunchError(f"The grid {sizes} has a negative size.")
    if any(map(operator.gt, sizes, _LIMITS)):
        raise LaunchError(
            f"The grid {sizes} is too large: the limits are {_LIMITS}. Use larger tiles."
        )
    return sizes


def padded(sizes: tuple[int, ...]) -> Grid:
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z
