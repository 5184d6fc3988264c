"""Puts the loads that cuTile has hoisted back into their loops.

cuTile orders accesses by tokens before it hoists. So a load that is written before its loop is
ordered otherwise than one that was hoisted there, and the kernel can need more registers.
"""

from dataclasses import replace

from gpulab.tileir.ir import Op, Program, Region
from gpulab.tileir.kinds import Kind


def with_loads_in_their_loops(program: Program) -> Program:
    if not any(op.hoisted for op in program.body.walk()):
        return program
    return replace(program, body=_region(program.body))


def _region(region: Region) -> Region:
    ops = list(region.ops)
    for load in [op for op in reversed(ops) if op.hoisted]:
        ops = _sunk(ops, ops.index(load))
    inner = (replace(op, regions=tuple(map(_region, op.regions))) for op in ops)
    return Region(region.parameters, list(inner))


def _sunk(ops: list[Op], start: int) -> list[Op]:
    """Moves that load, and what is computed from it, into the loop that has their last use.

    A rewrite may have added effects, jumps or other users since, and then the load stays.
    """
    moved = [replace(ops[start], hoisted=ops[start].hoisted - 1)]
    values, staying = set(moved[0].results), ops[:start]

    def uses(op: Op) -> bool:
        return any(not values.isdisjoint(each.inputs) for each in op.walk())

    for place, op in enumerate(ops[start + 1 :], start + 1):
        later = ops[place + 1 :]
        if any(each.orders_accesses for each in op.walk()):
            break
        if not uses(op):
            staying.append(op)
        elif op.kind in Kind.LOOP and values.isdisjoint(op.inputs) and not any(map(uses, later)):
            [body] = op.regions
            first = next(i for i, each in enumerate(body.ops) if uses(each))
            inside = Region(body.parameters, [*body.ops[:first], *moved, *body.ops[first:]])
            return [*staying, replace(op, regions=(inside,)), *later]
        elif _jumps_out(op):
            break
        else:
            moved.append(op)
            values.update(op.results)
    return ops


def _jumps_out(op: Op) -> bool:
    jumps = Kind.RETURN if op.kind in Kind.LOOP else Kind.RETURN | Kind.BREAK | Kind.CONTINUE
    return any(each.kind in jumps for each in op.walk())
