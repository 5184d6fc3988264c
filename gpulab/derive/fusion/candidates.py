"""The launches that may be merged, each read once however often it is repeated."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from gpulab.derive.fusion.elementwise import formula_of
from gpulab.derive.fusion.extents import Extent
from gpulab.derive.fusion.forwarding import forwarded
from gpulab.derive.fusion.places import Survey
from gpulab.derive.fusion.raising import raised
from gpulab.derive.fusion.refusals import require_mergeable
from gpulab.derive.fusion.stages import LaunchStage, Unfusable, stage_of
from gpulab.runtime.call import Call
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import Rewriter, rewrite


class MergeCandidate:
    """A call, with its survey if it can be merged.

    For a merged call, `timed` says in words how long it took, and how long its parts did.
    """

    def __init__(self, call: Call, survey: Survey | None = None, timed: str = "") -> None:
        self.call, self._given, self.timed = call, survey, timed

    @cached_property
    def _found(self) -> Survey | str:
        if self._given:
            return self._given
        try:
            stage = stage_of(self.call)
            require_mergeable(stage)
            return Survey(forwarded(_zero_padded(raised(stage))))
        except Unfusable as why:
            return str(why)

    @property
    def survey(self) -> Survey | None:
        return None if isinstance(self._found, str) else self._found

    def required(self) -> Survey:
        if isinstance(self._found, str):
            raise Unfusable(self._found)
        return self._found

    @cached_property
    def read(self) -> set[Extent]:
        return {Extent.of(array) for array in self.call.effects().read if array.size}

    @cached_property
    def written(self) -> set[Extent]:
        arrays = () if 0 in self.call.grid else self.call.effects().written
        return {Extent.of(array) for array in arrays if array.size}


def _zero_padded(stage: LaunchStage) -> LaunchStage:
    """Gives zero padding to each load with undefined padding that may overhang its array.

    Undefined padding reads as zero in practice, and a sum may rely on that without knowing.
    """
    survey = Survey(stage)
    loads = [op for op in stage.targets if op.kind is Kind.LOAD and survey.place(op)]
    loose = [
        op for op in loads if op.attrs["view"].padding is None and not any(op.attrs["inbounds"])
    ]
    if not loose or formula_of(survey):
        return stage

    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if op not in loose or not any(map(any, survey.overhangs(op))):
            return None
        return b.copy(
            replace(op, attrs=op.attrs | {"view": replace(op.attrs["view"], padding=0.0)})
        )

    return stage.with_program(rewrite(stage.program, rule))


def candidates_of(calls: Sequence[Call]) -> list[MergeCandidate]:
    known: dict[Hashable, MergeCandidate] = {}
    return [known.setdefault(_signature(call), MergeCandidate(call)) for call in calls]


def _signature(call: Call) -> Hashable:
    if (tiled := call.tiled) is None:
        return call
    arrays = tuple((Extent.of(array), id(array.owner)) for array in call.arrays)
    return tiled.kernel.build(), tiled.binding.key, call.grid, arrays, repr(tiled.binding.scalars)
