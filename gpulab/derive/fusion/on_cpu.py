"""The CPU keeps every fusion that is proved, since its times say nothing of a GPU's."""

from collections.abc import Sequence

from gpulab.derive.fusion.stages import Stage
from gpulab.runtime.call import Call


def variants(stage: Stage) -> list[Stage]:
    return [stage]


def fastest(
    parts: Sequence[Stage], merged: Sequence[Call], apart: Sequence[Call]
) -> tuple[int, str]:
    return 0, ""
