"""The forms that a grid may take."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from gpulab.errors import LaunchError

Grid = tuple[int, int, int]
GridLike = int | Sequence[int] | Callable[[dict[str, Any]], int | Sequence[int]]

MAX_BLOCKS = 2**24 - 1  # along the first axis
_LIMITS = (MAX_BLOCKS, 65535, 65535)
PADDING: tuple[Any, ...] = (1, 1, 1), (1, 1), (1,), ()  # for each number of axes


def sizes_of(grid: Any) -> tuple[int, ...]:
    """One to three sizes, from an int or a sequence. As in cuTile, no axes mean one block."""
    if type(grid) is tuple and 0 < len(grid) <= 3:
        most = MAX_BLOCKS
        for size in grid:
            if type(size) is not int or not 0 <= size <= most:
                break
            most = _LIMITS[1]
        else:
            return grid
    if type(grid) is int and 0 <= grid <= MAX_BLOCKS:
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
    return sizes + PADDING[len(sizes)]
