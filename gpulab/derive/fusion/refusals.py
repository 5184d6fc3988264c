"""Launches that are never merged, and those that can't be timed on whatever their arrays hold."""

from itertools import permutations

from gpulab.derive.fusion.stages import LaunchStage, Unfusable
from gpulab.tileir.counts import DataDependence, address_inputs
from gpulab.tileir.dataflow import exits_of
from gpulab.tileir.effects import accesses
from gpulab.tileir.ir import Op
from gpulab.tileir.kinds import Kind

_EFFECTS = {
    Kind.PRINT: "prints",
    Kind.ASSERT: "has an assertion",
    Kind.DEPENDENCY: "signals to other launches",
}


def require_mergeable(stage: LaunchStage) -> None:
    body = stage.program.body
    for kind, does in _EFFECTS.items():
        if body.find(kind):
            raise Unfusable(f"{stage.name} {does}")
    for op, access in accesses(stage.program).items():
        if access.result_used if op.kind is Kind.UPDATE else op.attrs["order"] != "weak":
            raise Unfusable(f"the blocks of {stage.name} may signal to each other")
    # The barriers that come with another kernel's loads can hang the GPU beside these.
    if any(loop.regions[0].find(Kind.UPDATE) for loop in body.find(Kind.LOOP)):
        raise Unfusable(f"{stage.name} has atomics in a loop")
    for extent in stage.written:
        if extent.may_overlap_itself:
            raise Unfusable(f"the elements of {stage.called(extent)} may overlap each other")
    require_apart(stage)


def require_apart(stage: LaunchStage) -> None:
    for one, other in permutations(dict.fromkeys(stage.targets.values()), 2):
        if one in stage.written and one.overlaps(other):
            raise Unfusable(f"{stage.called(one)} overlaps `{stage.arrays[other].name}`")


def require_timeable(stage: LaunchStage) -> None:
    """Refuses a launch that could hang or fault on arbitrary data.

    It is timed before the plan has run, when an array of indices or of counts may hold anything.
    """
    data = DataDependence(stage.program, lambda op: False)
    for loop in stage.program.body.find(Kind.LOOP):
        if loop in data.ops and _may_run_long(loop, data):
            raise Unfusable(
                f"{stage.name} can't be timed safely: its data decides how long it loops"
            )
    for op, extent in stage.targets.items():
        if data.values.isdisjoint(address_inputs(op)):
            continue
        if "view" in op.attrs:
            whole = (value for key in ("pointer", "shape", "strides") for value in op.operands[key])
            checked = data.values.isdisjoint(whole) and not any(op.attrs["inbounds"])
        else:
            lengths = stage.parameters[stage.arrays[extent]][1 : 1 + len(extent.shape)]
            checked = data.flow.ancestors(op.operands.get("mask", ())).issuperset(lengths)
        if not checked:
            raise Unfusable(
                f"{stage.name} can't be timed safely: its data gives it unchecked addresses"
            )


def _may_run_long(loop: Op, data: DataDependence) -> bool:
    if loop.kind is Kind.FOR:
        return not data.values.isdisjoint(loop.inputs[:3])
    return any(exit.kind is Kind.CONTINUE for exit in exits_of(loop))
