"""What a load's padding does to the sums, maxima and products that it reaches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from gpulab.tileir.edges import EdgeFlow, Overhang, Table, along, fold_of, folded_axes, long_axes
from gpulab.tileir.ir import FLOAT_BITS, Op
from gpulab.tileir.kinds import Fold, Kind

MODES = {"ZERO": 0.0, "NEG_INF": -math.inf, "POS_INF": math.inf}


@dataclass(frozen=True)
class Spoiled:
    """A fold whose result the padding may change. `what` is its name in plain words.

    It is `certain` if the value that reaches the fold is known.
    """

    op: Op
    what: str
    certain: bool


def first_spoiled(edges: EdgeFlow, overhangs: Iterable[Overhang]) -> Spoiled | None:
    """The first fold that their padding reaches and may change."""
    table = edges.after(overhangs)
    return next(filter(None, (_spoiled(op, table) for op in edges.flow.ops)), None)


def spoiled_along(edges: EdgeFlow, load: Op, padding: float) -> dict[int | None, Spoiled]:
    """That fold for each axis of the load's tile that has one. The key is None for a single element."""
    axes: list[int | None] = [*long_axes(load.results[0])] or [None]
    found = {axis: first_spoiled(edges, [Overhang(load, axis, padding)]) for axis in axes}
    return {axis: spoiled for axis, spoiled in found.items() if spoiled}


def spoiled_by(edges: EdgeFlow, load: Op, padding: float) -> Spoiled | None:
    """A fold that the load's padding may change, along any axis. One that it surely does is first."""
    found = spoiled_along(edges, load, padding).values()
    return max(found, key=attrgetter("certain"), default=None)


def _spoiled(op: Op, table: Table) -> Spoiled | None:
    for value, axis in zip(op.inputs, folded_axes(op), strict=False):
        if edge := along(table.get(value, {}), axis):
            what, neutral = Fold("matmul", 0.0) if op.kind is Kind.MATMUL else fold_of(op)
            if edge.number != neutral and not (
                what == "max" and edge.magnitude and not edge.number
            ):
                return Spoiled(op, what, not (math.isnan(edge.number) or math.isnan(neutral)))
            if op.kind is not Kind.MATMUL:
                break  # an argmax's indices don't matter
    return None


def neutral_mode(edges: EdgeFlow, load: Op) -> str | None:
    """The name of the padding mode that changes none of the folds after `load`, if there is one."""
    element = load.type.element
    has_infinity = element in FLOAT_BITS and not element.endswith(("fn", "fnu"))
    modes = (name for name, value in MODES.items() if has_infinity or not value)
    return next((name for name in modes if not spoiled_by(edges, load, MODES[name])), None)


def cure_for(edges: EdgeFlow, load: Op) -> str:
    mode = neutral_mode(edges, load)
    if mode is None:
        return "No padding leaves the result as it is: mask those elements with ct.where."
    given = f"padding_mode=ct.PaddingMode.{mode}" if "view" in load.attrs else None
    given = given or f"padding_value={_spelled(MODES[mode])}"
    return f"Give the load {given}, or mask those elements with ct.where."


def _spelled(value: float) -> str:
    return f'float("{value}")' if value else "0"
