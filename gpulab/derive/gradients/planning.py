"""Lays a backward pass out for one launch, and keeps that for the next of the same shapes."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import psutil

from gpulab.derive.gradients.deriving import derive
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.parameters import product_bytes, tape_bytes
from gpulab.derive.gradients.passes import Layout, sms_of
from gpulab.derive.gradients.recipes import choose
from gpulab.derive.ownership import LaunchNumbers
from gpulab.errors import LaunchError
from gpulab.runtime.arrays import Argument, Array
from gpulab.runtime.backend import Device

# A block that takes many of the forward's is one of so many for each SM: the most, and with large
# tapes the fewest.
BLOCKS_PER_SM, FEWEST_PER_SM = 12, 2
_SMALL_TAPES = 2**28
_KEPT = 256


class Planner:
    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self._derived = lru_cache(None)(lambda recipe, hints: derive(forward, recipe, dict(hints)))
        self._layouts: dict[tuple, Layout] = {}

    def layout(
        self,
        device: Device,
        grid: tuple[int, ...],
        arguments: Mapping[int, Argument],
        seeds: Mapping[int, str],
        hints: tuple[tuple[str, Any], ...],
    ) -> Layout:
        """`seeds` has each one's type."""
        numbers = LaunchNumbers(grid, [n for each in arguments.values() for n in _numbers(each)])
        arrays = {place: x for place, x in arguments.items() if isinstance(x, Array)}
        steering = (numbers.parameters[place] for place in self.forward.steering)
        key = device, grid, hints, *seeds.items(), *steering, *(x.shape for x in arrays.values())
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _KEPT:
                self._layouts.clear()
            layout = self._layouts[key] = self._made(device, numbers, arrays, seeds, hints)
        return layout

    def _made(
        self,
        device: Device,
        numbers: LaunchNumbers,
        arrays: Mapping[int, Array],
        seeds: Mapping[int, str],
        hints: tuple[tuple[str, Any], ...],
    ) -> Layout:
        decision = choose(self.forward, arrays, numbers, seeds)
        derived, grid, axis = (
            self._derived(decision.recipe, hints),
            numbers.grid,
            decision.recipe.axis,
        )
        products = decision.recipe.products
        handed = sum(product_bytes(each, arrays, self.forward.wrt) for each in products)
        if derived is None or axis is None or 0 in grid:
            return Layout(decision, derived, grid, 0, handed)
        tapes = [parameter.key for parameter in derived.parameters if parameter.role == "tape"]
        sizes = {tape: tape_bytes(*tape) * max(decision.turns[tape[0]], 1) for tape in tapes}
        each, sms = sum(sizes.values()), sms_of(device)
        wanted = min(max(_SMALL_TAPES // max(each, 1), FEWEST_PER_SM * sms), BLOCKS_PER_SM * sms)
        along = min(grid[axis], max(wanted * grid[axis] // math.prod(grid), 1))
        launched = (*grid[:axis], along, *grid[axis + 1 :])
        total = each * math.prod(launched)
        room = device.memory_bytes() or psutil.virtual_memory().total
        if total > room:
            loop, _ = max(sizes, key=sizes.__getitem__)
            raise LaunchError(
                f"The gradient must save this loop's variables for {decision.turns[loop]:,} turns in "
                f"each of {math.prod(launched):,} blocks. That takes {total / 2**30:,.1f} GiB, and "
                f"{device.place} has {room / 2**30:,.1f}. Split the loop over several launches, or "
                "use smaller tiles.",
                loop.location,
            )
        return Layout(decision, derived, launched, grid[axis], total + handed)


def _numbers(argument: Argument) -> Iterator[Any]:
    """One for each of its parameters. Addresses play no part."""
    if isinstance(argument, Array):
        yield from (0, *argument.shape, *argument.strides)
    else:
        yield from [argument] if isinstance(argument, int | float) else (0, len(argument))
