"""Lays a backward pass out for one launch, and keeps that for the next of the same shapes."""

import math
from functools import cache
from typing import Any

import psutil

from gpulab.derive.gradients.deriving import Derived, derive
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.overlaps import require_own_elements
from gpulab.derive.gradients.parameters import product_bytes, tape_bytes
from gpulab.derive.gradients.passes import BackwardLayout, ScheduleWriter, sms_of
from gpulab.derive.gradients.recipes import Recipe, choose, result_type
from gpulab.derive.gradients.schedules import PassSchedule
from gpulab.derive.gradients.seeds import SeedKind
from gpulab.derive.gradients.slots import ArgumentSlots
from gpulab.errors import LaunchError
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device
from gpulab.runtime.tile_call import TileCall

# When each block does the work of many of the forward's, so many are launched for each SM. The
# number falls from the first towards the second, to keep all the tapes within _SMALL_TAPES bytes.
BLOCKS_PER_SM, FEWEST_PER_SM = 12, 2
_SMALL_TAPES = 2**28
_KEPT = 256

Hints = tuple[tuple[str, Any], ...]


class Planner:
    """Keeps one forward program's derived kernels and plans. `seeded` has its outputs' places."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.seeded = sorted({forward.places[op] for op in forward.writes})
        self.usual_types = tuple(result_type(forward.inputs[p].element) for p in self.seeded)
        self._derived: dict[tuple[Recipe, Hints], Derived | None] = {}
        self._plans: dict[tuple, SizedPlan] = {}

    def derived(self, recipe: Recipe, hints: Hints = ()) -> Derived | None:
        if (recipe, hints) not in self._derived:
            plain = self.derived(recipe) if hints else derive(self.forward, recipe)
            self._derived[recipe, hints] = plain.hinted(dict(hints)) if plain and hints else plain
        return self._derived[recipe, hints]

    def plan(self, slots: ArgumentSlots, call: TileCall) -> "SizedPlan":
        key = slots, call.grid, slots.sizes(call.words)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _KEPT:
                self._plans.clear()
            plan = self._plans[key] = SizedPlan(self, slots, call)
        return plan


class SizedPlan:
    """For the calls of one variant that have the same grid and `sizes`. It holds no array.

    Its launches are plain ones, so each is compiled for the addresses that a step gives it.
    """

    def __init__(self, planner: Planner, slots: ArgumentSlots, call: TileCall) -> None:
        self._planner, self._slots, self._numbers = planner, slots, slots.numbers(call)
        self.arguments = slots.arguments(call.words)
        if slots.self_overlap:
            require_own_elements(planner.forward, self.arguments)
        self._schedules: dict[tuple, PassSchedule] = {}
        self.usual = self._layout(planner.usual_types)

    def schedule(self, seeds: tuple[SeedKind, ...], hints: Hints) -> PassSchedule:
        """`seeds` has one for each of the planner's `seeded`."""
        if (schedule := self._schedules.get((seeds, hints))) is None:
            planner, types = self._planner, tuple(seed.element for seed in seeds)
            layout = self.usual if types == planner.usual_types else self._layout(types)
            derived = planner.derived(layout.decision.recipe, hints) if hints else layout.derived
            given = self._slots, self.arguments, dict(zip(planner.seeded, seeds, strict=True))
            writer = ScheduleWriter(planner.forward, layout._replace(derived=derived), *given)
            schedule = self._schedules[seeds, hints] = writer.schedule
        return schedule

    def _layout(self, types: tuple[str, ...]) -> BackwardLayout:
        planner, device, grid = self._planner, self._slots.device, self._numbers.grid
        arrays = {place: x for place, x in self.arguments.items() if isinstance(x, Array)}
        seeds = dict(zip(planner.seeded, types, strict=True))
        decision = choose(planner.forward, arrays, self._numbers, seeds)
        derived, axis = planner.derived(decision.recipe), decision.recipe.axis
        products = decision.recipe.products
        handed = sum(product_bytes(each, arrays, planner.forward.wrt) for each in products)
        if derived is None or axis is None or 0 in grid:
            return BackwardLayout(decision, derived, grid, 0, handed)
        tapes = [parameter.key for parameter in derived.parameters if parameter.role == "tape"]
        sizes = {tape: tape_bytes(*tape) * max(decision.turns[tape[0]], 1) for tape in tapes}
        each, sms = sum(sizes.values()), sms_of(device)
        wanted = min(max(_SMALL_TAPES // max(each, 1), FEWEST_PER_SM * sms), BLOCKS_PER_SM * sms)
        along = min(grid[axis], max(wanted * grid[axis] // math.prod(grid), 1))
        launched = (*grid[:axis], along, *grid[axis + 1 :])
        total = each * math.prod(launched)
        room = _memory_bytes(device)
        if total > room:
            loop, _ = max(sizes, key=sizes.__getitem__)
            raise LaunchError(
                f"The gradient must save this loop's variables for {decision.turns[loop]:,} turns in "
                f"each of {math.prod(launched):,} blocks. That takes {total / 2**30:,.1f} GiB, and "
                f"{device.place} has {room / 2**30:,.1f}. Split the loop over several launches, or "
                "use smaller tiles.",
                loop.location,
            )
        return BackwardLayout(decision, derived, launched, grid[axis], total + handed)


@cache
def _memory_bytes(device: Device) -> int:
    return device.memory_bytes() or psutil.virtual_memory().total
