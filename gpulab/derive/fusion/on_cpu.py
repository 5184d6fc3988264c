"""The CPU keeps every fusion that is proved, since its times say nothing of a GPU's."""

from collections.abc import Sequence

from gpulab.derive.fusion.stages import LaunchStage
from gpulab.runtime.call import Call


def variants(stage: LaunchStage) -> list[LaunchStage]:
    return [stage]


def fastest(
    parts: Sequence[LaunchStage], merged: Sequence[Call], apart: Sequence[Call]
) -> tuple[int, str]:
    return 0, ""
