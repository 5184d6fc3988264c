"""Keeps cuTile from hoisting a loop or a branch out of a loop whose values it needs.

Its analysis overlooks a `for` loop's bounds, and may overlook what a nested region uses. It then
fails with an internal error. A branch on the outer loop's counter holds such an op in place.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from gpulab.derive.gradients.structuring import zeros
from gpulab.tileir.dataflow import initial
from gpulab.tileir.ir import Op, Program, Region, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import Rewriter, rewrite

HELPER = '''\
def in_place(counter):
    """Always true. cuTile would otherwise move the code below out of its loop, and then fail."""
    return counter == counter
'''


def pinned(program: Program) -> Program:
    """Wraps each op that cuTile might hoist wrongly in a branch that is always taken.

    Each loop of the program must have a counter as its first variable.
    """
    counters = {
        op: loop.regions[0].parameters[0]
        for loop in program.body.find(Kind.LOOP)
        for op in _loose(loop.regions[0])
    }

    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if op not in counters:
            return None
        test = b.op("cmpi", b.new[counters[op]], b.new[counters[op]], predicate="eq")
        b.last.attrs["pins"] = True
        return b.if_(test, partial(b.copy, op), partial(zeros, b, op.results))

    return rewrite(program, rule) if counters else program


def _changing(body: Region) -> set[Value]:
    """The values at the top of a loop's body that depend on its variables."""
    found = set(body.parameters)
    for op in body.ops:
        if any(not found.isdisjoint(each.inputs) for each in op.walk()):
            found.update(op.results)
    return found


def _loose(body: Region) -> Iterable[Op]:
    outer = _changing(body)
    for op in body.ops:
        if op.kind in Kind.CONTROL and not _is_held(op, outer):
            yield op


def _is_held(op: Op, outer: set[Value]) -> bool:
    """Whether cuTile is sure to leave it where it is, or to move it only if it may."""
    if any(region.find(Kind.EFFECT) for region in op.regions):
        return True
    direct = [each for region in op.regions for each in region.ops if each.kind not in Kind.CONTROL]
    if op.kind is Kind.IF:
        flat = not any(side.find(Kind.CONTROL) for side in op.regions)
        jumps = any(each.kind in Kind.EXIT and each.kind is not Kind.YIELD for each in op.walk())
        return flat or jumps or any(not outer.isdisjoint(each.inputs) for each in (op, *direct))
    inner, outer = _changing(op.regions[0]), set(outer)
    for each in direct:
        if not outer.isdisjoint(each.inputs):
            if not inner.isdisjoint(each.inputs):
                return True
            outer.update(each.results)
    return not outer.isdisjoint(initial(op))
