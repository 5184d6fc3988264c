"""Contracts products and sums into fmas, as cuTile would have done without a debugger's probes.

cuTile contracts a product only if it has one user, so a probe on it would change the rounding.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import Rewriter, live_parts, rewrite

_SUBTRACTS = {"addf": False, "subf": True}


def contracted(program: Program, onlookers: Collection[Op]) -> Program:
    """A sum and the first product among its operands become an fma, if nothing else uses that.

    `onlookers` are the ops that only look at values. Their uses don't count.
    """
    flow = Dataflow(program)
    live, needed = live_parts(program, flow, onlookers)
    uses = Counter(source for value in needed for source in flow.sources[value])
    uses.update(value for op in live if op.kind in Kind.EFFECT for value in op.inputs)

    def rule(new: Rewriter, op: Op) -> Sequence[Value] | None:
        if (subtracts := _SUBTRACTS.get(op.name)) is None or op not in live:
            return None
        sides = [side for side in (0, 1) if flow.operands_of(op.inputs[side], "mulf")]
        if not sides or uses[product := op.inputs[sides[0]]] > 1:
            return None
        if not (factors := flow.operands_of(product, "mulf", **op.attrs)):
            return None
        operands = [new.new[value] for value in (*factors, op.inputs[1 - sides[0]])]
        if subtracts:
            negated = 0 if sides[0] else 2
            operands[negated] = new.op("negf", operands[negated])
        return [new.op("fma", *operands, **op.attrs)]

    return rewrite(program, rule)
